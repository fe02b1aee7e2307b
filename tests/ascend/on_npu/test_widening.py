"""Dtypes and overloads that the NPU has and the CPU lacks."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

BOTH, HALF = (torch.float16, torch.bfloat16), (torch.float16,)


def ctc(x):
    return F.ctc_loss(x, torch.tensor([[1, 2]] * x.shape[1], device=x.device), [x.shape[0]] * 2, [2, 2])


def margin(x):
    return F.multilabel_margin_loss(x, torch.tensor([[2, 0, -1, 0]] * len(x), device=x.device))


CASES = {
    "cdist": (lambda x: torch.cdist(x, x.detach().flip(1), 3), (3, 4), BOTH, True),
    "avg_pool3d": (partial(F.avg_pool3d, kernel_size=2), (1, 4, 4, 4), BOTH, True),
    "bilinear": (partial(F.interpolate, size=3, mode="bilinear", antialias=True), (1, 2, 7, 7), BOTH, True),
    "bicubic": (partial(F.interpolate, size=3, mode="bicubic", antialias=True), (1, 2, 7, 7), BOTH, True),
    "ctc_loss": (ctc, (30, 2, 4), BOTH, True),
    "cholesky": (lambda x: torch.linalg.cholesky(x.abs().sum(0).diag()), (3, 3), BOTH, False),
    "multilabel_margin_loss": (margin, (3, 4), BOTH, False),
    "pdist": (F.pdist, (3, 4), HALF, False),
    "qr": (lambda x: torch.linalg.qr(x, out=(x.new_empty(0), x.new_empty(0)))[1], (4, 3), HALF, False),
    "inverse": (torch.inverse, (3, 3), HALF, False),
    "rrelu": (partial(F.rrelu, lower=0.25, upper=0.25, training=True), (9,), HALF, True),
    "rrelu_": (lambda x: F.rrelu_(x.clone(), 0.25, 0.25, True), (9,), HALF, True),
}


@pytest.mark.parametrize("name", CASES)
def test_a_narrow_float_gives_float32s_result_rounded(name):
    function, shape, dtypes, has_gradient = CASES[name]
    for dtype in (*dtypes, torch.float32):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        results = []
        for x in (values.npu(), values.float()):
            y = function(x.requires_grad_(has_gradient))
            results.append([y, *(torch.autograd.grad(y.sum(), x) if has_gradient else ())])
        found, expected = [y.cpu() for y in results[0]], [y.to(dtype) for y in results[1]]
        torch.testing.assert_close(found, expected, atol=4 * torch.finfo(dtype).eps, rtol=4 * torch.finfo(dtype).eps)


def test_what_the_npu_lacks_too_still_fails():
    with pytest.raises(RuntimeError, match="not implemented for 'BFloat16'"):
        F.pdist(torch.ones(2, 2).npu().bfloat16())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_histc_counts_integers(dtype):
    x = torch.randint(0, 60, (500,), dtype=dtype)
    counts, out = torch.histc(x.npu(), 64, 0, 63), torch.empty(0, dtype=dtype).npu()
    assert counts.dtype == dtype and counts.tolist() == x.bincount(minlength=64).tolist()
    assert torch.histc(x.npu(), 64, 0, 63, out=out) is out and torch.equal(out, counts)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_a_product_with_out_dtype_is_not_rounded_on_the_way(name):
    function, adds = getattr(torch, name), "add" in name
    x = torch.randn((2, 8, 8) if "b" in name else (8, 8)).bfloat16()
    tensors, scalars = [x] * (2 + adds), {"beta": 2, "alpha": 3} if adds else {}
    expected, moved = function(*(t.double() for t in tensors), **scalars).float(), [t.npu() for t in tensors]
    with torch.autocast("npu", torch.float16):
        torch.testing.assert_close(function(*moved, out_dtype=torch.float32, **scalars).cpu(), expected)
    function(*moved, out_dtype=torch.float32, out=(out := torch.empty(0).npu()), **scalars)
    torch.testing.assert_close(out.cpu(), expected)
    with pytest.raises(RuntimeError, match="out_dtype must"):
        function(*moved, out_dtype=torch.int32)


MIXED = {
    "mm": [(3, 4), (4, 5)],
    "bmm": [(2, 3, 4), (2, 4, 5)],
    "addmm": [(3, 5), (3, 4), (4, 5)],
    "baddbmm": [(2, 3, 5), (2, 3, 4), (2, 4, 5)],
    "addbmm": [(3, 5), (2, 3, 4), (2, 4, 5)],
    "addmv": [(3,), (3, 4), (4,)],
    "matmul": [(3, 4), (2, 4, 5)],
    "matmul by a vector": [(3, 4), (4,)],
}


@pytest.mark.parametrize("case", MIXED)
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), BOTH])
def test_a_product_of_mixed_floats_is_float32s_rounded(case, dtypes):
    """The first has eighths, and the others need their own dtype's bits, so that every sum is exact in float32."""
    name, (first, *others) = case.split()[0], MIXED[case]
    function, dtype = getattr(torch, name), torch.float32 if name == "addmv" else dtypes[0]
    tensors = [(torch.randint(-8, 8, first) / 8).to(dtypes[0])]
    tensors += [torch.randint(-400, 400, shape).to(dtypes[1]) / 16 for shape in others]
    exact, moved = [t.double().requires_grad_() for t in tensors], [t.npu().requires_grad_() for t in tensors]
    function(*(t.npu().float() for t in tensors))  # after which the fast path knows the operator
    expected, found = function(*exact), function(*moved)
    torch.testing.assert_close(found.cpu(), expected.to(dtype), rtol=0, atol=0)
    if name != "addmv":  # whose gradient is a mixed `mv`
        grads = [
            [g.cpu().float() for g in torch.autograd.grad(y.sum(), xs)] for y, xs in ((found, moved), (expected, exact))
        ]
        torch.testing.assert_close(*grads, rtol=2**-7, atol=2**-3)  # a bfloat16 rounding of each batch's part, up to 64
    with torch.no_grad():
        for _ in range(2 if name != "matmul" else 0):
            assert torch.equal(function(*moved, out=torch.empty_like(found)), found)
            if "add" in name:
                assert torch.equal(getattr(moved[0].clone(), f"{name}_")(*moved[1:]), found.to(dtypes[0]))


@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), BOTH])
def test_a_convolution_of_mixed_floats_has_the_inputs_dtype(function, dtypes):
    """Of small integers, whose sums every dtype holds."""
    shapes, results = [(1, 2, 4, 4), (2, 2, 3, 3), (2,)], []
    tensors = [torch.randint(-2, 3, shape).to(dtypes[place == 1]) for place, shape in enumerate(shapes)]
    for move in (torch.Tensor.double, lambda t: t.float().npu(), torch.Tensor.npu):
        y = function(*(moved := [move(tensor).requires_grad_() for tensor in tensors]))
        results.append([t.tolist() for t in (y, *torch.autograd.grad(y.sum(), moved))])
    assert y.dtype == dtypes[0] and results[2] == results[0]


def test_mixed_floats_with_out_dtype_and_in_a_layer():
    x, weight = torch.ones(2, 3).bfloat16().npu(), torch.full((3, 3), 257.0).npu()
    assert torch.mm(x, weight, out_dtype=torch.float32).tolist() == [[771] * 3] * 2
    assert F.linear(x, weight).tolist() == [[772] * 3] * 2


def test_mixes_that_the_npu_refuses_too_still_fail():
    x = torch.ones(2, 2).npu()
    for call in (
        lambda: x.mv(x[0].half()),
        lambda: x @ x.int(),
        lambda: torch.mm(x.half(), x, out=torch.empty_like(x)),
        lambda: x[0].half().addmm_(x, x),
        lambda: torch.randint(0, 2, (2,), dtype=torch.float8_e4m3fn, device="npu"),
    ):
        with pytest.raises(RuntimeError, match=r"dtype|scalar type|out must be|shape|not implemented"):
            call()


def test_floor_divide_takes_bool():
    x, ones = torch.tensor([False, True]).npu(), torch.ones(2, dtype=torch.bool).npu()
    for _ in range(2):  # the second time, the fast path tries first
        results = [x // ones, x // True, x.clone().floor_divide_(ones), torch.floor_divide(x, ones, out=~x)]
        assert all(y.dtype == torch.bool and y.tolist() == [False, True] for y in results)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_uniform_cuts_its_draws_for_integers(dtype):
    draws = []
    for kind in (dtype, torch.float32):
        torch.manual_seed(0)
        draws.append(torch.empty(200, dtype=kind, device="npu").uniform_(-3, 4).tolist())
    assert draws[0] == [int(draw) for draw in draws[1]] and set(draws[0]) == set(range(-2, 4))

"""`mx_linear`. Where every partial sum is exact, so is the result. Elsewhere only the order of summation is free."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import uncann
from tests.support import DTYPES, Guarded
from uncann import MXTensor, mx_linear, mx_quantize
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close
from uncann.mx import linear_slabs
from uncann.mx.cpu import linear_amx
from uncann.mx.formats import FORMATS
from uncann.mx.linear import linear_raw, mx_matmul
from uncann.runtime.cpu import target

FEW_AND_MANY = pytest.mark.parametrize("tokens", [1, 7, 40])


def operands(tokens, rows, width, fmt="e2m1", dtype=torch.float32):
    return torch.randn(tokens, width).to(dtype), mx_quantize(torch.randn(rows, width), fmt), torch.randn(rows).to(dtype)


@pytest.mark.parametrize(("fmt", "theirs"), [("e4m3", torch.float8_e4m3fn), ("e2m1", torch.float4_e2m1fn_x2)])
def test_the_reference_against_torchao(fmt, theirs, monkeypatch):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype  # which `make gpu` does without

    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    x, weight, bias = operands(5, 24, 96, fmt)
    decoded = to_dtype(weight.codes, weight.scales.view(torch.float8_e8m0fnu), theirs, 32, torch.float32)
    assert_close(mx_linear(x, weight, bias), [F.linear(x, decoded, bias)])


def check_exact(tokens, rows, width, fmt, dtype, gap):
    """Small integers, under scales near 1, in rows with gaps."""
    x, bias = torch.randint(-4, 5, (tokens, width + gap)).to(dtype)[:, :width], torch.randint(-9, 9, (rows,)).to(dtype)
    weight = mx_quantize(torch.randint(-3, 4, (rows, width + 32)) * 1.0, fmt)[:, :width]
    weight.scales.add_(torch.randint(0, 3, weight.scales.shape).byte())
    out = (guard := Guarded(0xAB, gap)).like(x.new_empty(tokens, rows))
    codes = weight.codes.view(torch.uint8)
    torch.ops.uncann.mx_linear_out(x, None, codes, weight.scales, bias, None, fmt, dtype, out)
    assert torch.equal(out, F.linear(x.float(), weight.dequantize(), bias.float()).to(dtype))
    guard.assert_untouched()

    grad = torch.randint(-4, 5, (tokens, rows + gap)).to(dtype)[:, :rows]
    grad_x = (guard := Guarded(0xAB, gap)).like(x)
    torch.ops.uncann.mx_matmul_out(grad, codes, weight.scales, fmt, -1, dtype, grad_x)
    assert torch.equal(grad_x, (grad.float() @ weight.dequantize()).to(dtype))
    guard.assert_untouched()


@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 2, "e2m1", torch.bfloat16, 0),
        (2, 67, 301, "e4m3", torch.float16, 3),
        (7, 35, 576, "e1m2", torch.float32, 0),
        (33, 130, 514, "e2m1", torch.bfloat16, 16),
        (270, 97, 33, "e5m2", torch.bfloat16, 1),
        (64, 256, 1024, "e4m3", torch.bfloat16, 0),
    ],
    ids=str,
)
def test_tails_strides_and_guard_bands(case, backend):
    check_exact(*case)


@settings(max_examples=60)
@given(
    st.integers(1, 70),
    st.integers(1, 200),
    st.integers(1, 300).map(lambda pairs: 2 * pairs),
    st.sampled_from(list(FORMATS)),
    st.sampled_from(DTYPES),
    st.integers(0, 3),
)
def test_any_shape(tokens, rows, width, fmt, dtype, gap):
    check_exact(tokens, rows, width, fmt, dtype, gap)


@FEW_AND_MANY
@pytest.mark.parametrize("fmt", FORMATS)
def test_mx_activations(fmt, tokens, kernels):
    x, weight, bias = operands(tokens, 20, 70, "e4m3" if fmt == "e2m1" else "e2m1")
    x = mx_quantize(x, fmt)
    x.scales[-1, 1] = 255
    y = mx_linear(x, weight, bias)
    assert y.dtype == torch.bfloat16 and y[-1].isnan().all()
    assert_sums_close(y, x.dequantize(), weight.dequantize(), bias)


@pytest.mark.parametrize(("x_fmt", "fmt"), [("e2m1", "e2m1"), ("e1m2", "e1m2")])
@pytest.mark.parametrize(("tokens", "rows", "width"), [(17, 1, 2), (33, 97, 1090), (257, 7, 64)])
def test_fp4_by_fp4_is_exact_up_to_its_largest_sums(x_fmt, fmt, tokens, rows, width):
    """Any codes, and rows of the largest ones, with gaps between the rows and guard bands around the result."""

    def operand(count, name):
        codes = torch.randint(0, 256, (count, width // 2 + 3), dtype=torch.uint8)[:, : width // 2]
        codes[0], codes[-1] = 0x77, 0xFF
        return MXTensor(codes, torch.randint(126, 129, (count, -(-width // 32)), dtype=torch.uint8), name)

    x, weight = operand(tokens, x_fmt), operand(rows, fmt)
    out = (guard := Guarded(0xAB, 5)).like(torch.empty(tokens, rows))
    torch.ops.uncann.mx_linear_out(x.codes, x.scales, weight.codes, weight.scales, None, x_fmt, fmt, out.dtype, out)
    assert torch.equal(out.double(), x.dequantize().double() @ weight.dequantize().double().T)
    guard.assert_untouched()


def test_with_matrix_units_slabs_go_through_pytorchs_product(monkeypatch):
    monkeypatch.setattr(target, "MATRIX_UNITS", True)
    monkeypatch.setattr(linear_amx, "_SLAB_ELEMENTS", 64 * 301)
    monkeypatch.setattr(linear_raw, "_calls", {})
    slabs, addmm = [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *args, out: slabs.append(addmm(*args, out=out).shape))
    check_exact(40, 150, 301, "e4m3", torch.bfloat16, 3)
    assert slabs == [(40, 64), (40, 64), (40, 22)]
    x, weight, _ = operands(40, 150, 300, dtype=torch.bfloat16)
    assert_sums_close(mx_linear(x.view(2, 20, 300), weight), x.view(2, 20, 300), weight.dequantize())
    assert_sums_close(mx_linear(x := mx_quantize(x), weight), x.dequantize(), weight.dequantize())


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_the_largest_inputs_under_small_scales(tokens):
    x, weight = torch.full((tokens, 128), 3e38).bfloat16(), mx_quantize(torch.full((4, 128), 1e-30), "e2m1")
    assert_sums_close(mx_linear(x, weight), x, weight.dequantize())


@pytest.mark.parametrize("kernels", [pytest.param("triton", marks=pytest.mark.triton)], indirect=True)
@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.slow_if_interpreted
def test_the_matrix_units_truncate_only_within_a_step(tokens, kernels):
    """Beside 2^24, an instruction's 16 terms of 1 / 16 are cut off. Only the first step's 256 may be lost so."""
    x = torch.full((tokens, 16384), 1 / 16, dtype=torch.bfloat16).index_fill(1, torch.tensor(0), 2**24)
    y = mx_linear(x, mx_quantize(torch.ones(16, 16384), "e2m1"), dtype=torch.float32)
    assert ((y.double() - x.double().sum(1, keepdim=True)).abs() <= 256 / 16).all()


@pytest.mark.parametrize("tokens", [1, 16, 17])
@pytest.mark.slow_if_interpreted
def test_misaligned_operands_change_no_bit(tokens, kernels):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    x, weight, _ = operands(tokens, 40, 2560)
    expected, moved = mx_linear(x, weight), MXTensor(shifted(weight.codes), shifted(weight.scales), "e2m1")
    assert_same_bits(mx_linear(x, moved), expected)
    assert_same_bits(mx_linear(shifted(x), weight), expected)


def test_dtypes_and_leading_dimensions(backend):
    x, weight, bias = operands(6, 20, 64, dtype=torch.float16)
    y = mx_linear(x.view(2, 3, 64), weight, bias.float(), dtype=torch.float32)
    assert (y.shape, y.dtype) == ((2, 3, 20), torch.float32)
    assert_sums_close(y.view(6, 20), x, weight.dequantize(), bias)
    assert (mx_linear(x[0], weight).shape, mx_linear(x[0], weight).dtype) == ((20,), torch.float16)
    columns_first = MXTensor(weight.codes.T.contiguous().T, weight.scales.T.contiguous().T, "e2m1")
    assert_same_bits(mx_linear(x.T.contiguous().T, columns_first), mx_linear(x, weight))


def test_empty_operands(backend):
    x, weight, bias = operands(3, 5, 64)
    assert mx_linear(x[:0], weight).shape == (0, 5) and mx_linear(x, weight[:0]).shape == (3, 0)
    assert torch.equal(mx_linear(x[:, :0], weight[:, :0], bias), bias.expand(3, 5))


@FEW_AND_MANY
def test_threads_change_no_bit(tokens, set_threads):
    x, weight, bias = operands(tokens, 500, 1024)
    results = [set_threads(count) or mx_linear(x, weight, bias) for count in (1, 3)]
    assert_same_bits(*results)


def test_threads_change_no_bit_of_the_gradient(set_threads):
    x, weight, _ = operands(2, 68, 257, "e4m3")
    y, grad = mx_linear(x.requires_grad_(), weight), torch.randn(2, 68)
    assert_same_bits(*[set_threads(count) or torch.autograd.grad(y, x, grad, retain_graph=True) for count in (1, 3)])


def test_a_nan_scale_reaches_its_own_columns_of_the_gradient(kernels):
    x, weight, _ = operands(3, 21, 100)
    weight.scales[20, 1] = 255
    (grad,) = torch.autograd.grad(mx_linear(x.requires_grad_(), weight), x, torch.ones(3, 21))
    assert torch.equal(grad.isnan(), (torch.arange(100) // 32 == 1).expand(3, -1))


def test_the_decoded_weight_is_never_built():
    x, weight, _ = operands(40, 4096, 2048)
    with torch.profiler.profile(profile_memory=True) as profile:
        mx_linear(x[:1], weight), mx_linear(x.requires_grad_(), weight).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= weight.shape.numel() * 4 // 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients(dtype, backend, monkeypatch):
    monkeypatch.setattr(linear_slabs, "_SLAB_ELEMENTS", {"cpu": 1, "cuda": 1})
    x, weight, bias = operands(6, 300, 70, dtype=dtype)
    leaves, grad = (x.view(2, 3, 70).requires_grad_(), bias.requires_grad_()), torch.randn(2, 3, 300).to(dtype)
    expected = F.linear(leaves[0].float(), weight.dequantize(), bias.float())
    ours = torch.autograd.grad(mx_linear(leaves[0], weight, bias), leaves, grad)
    assert_close(ours, torch.autograd.grad(expected, leaves, grad.float()))


def test_second_derivatives_and_a_bias_over_mx_activations():
    x, weight, bias = operands(2, 8, 32)
    decoded = weight.dequantize()
    assert_close(
        torch.autograd.functional.hessian(lambda x: mx_linear(x, weight).square().sum(), x[0]),
        [2 * decoded.T @ decoded],
    )
    mx_linear(mx_quantize(x), weight, bias.requires_grad_()).sum().backward()
    assert torch.equal(bias.grad, torch.full((8,), 2.0))


def test_matmul_with_blocks_down_the_columns(backend, monkeypatch):
    monkeypatch.setattr(linear_slabs, "_SLAB_ELEMENTS", {"cpu": 1, "cuda": 1})
    x, weight = torch.randn(3, 300), mx_quantize(torch.randn(300, 10), "e2m1", axis=0)
    (y,) = mx_matmul((x, weight.codes, weight.scales), ("e2m1", 0, torch.float32))
    assert_sums_close(y, x, weight.dequantize().T)


def test_it_is_a_well_behaved_operator():
    x, weight, bias = operands(3, 8, 64)
    raw = (x.requires_grad_(), None, weight.codes, weight.scales, bias.requires_grad_(), None, "e2m1", torch.float32)
    torch.library.opcheck(torch.ops.uncann.mx_linear, raw)
    chain = lambda x: mx_linear(mx_quantize(mx_linear(x, weight).repeat(1, 8)), weight, bias)  # noqa: E731
    assert_same_bits(torch.compile(chain, backend="aot_eager", fullgraph=True)(x), chain(x))


X, WEIGHT = torch.zeros(2, 64), MXTensor(torch.zeros(8, 32).byte(), torch.zeros(8, 2).byte(), "e2m1")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[:, :32]}, ValueError, r"x must have a last dimension of 64, like weight, got shape \(2, 32\)"),
        ({"x": X.double()}, TypeError, "x must have dtype"),
        ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
        ({"x": MXTensor(WEIGHT.codes, torch.zeros(1, 64).byte(), "e2m1", axis=0)}, ValueError, "x must be quantised"),
        ({"weight": X}, TypeError, "weight must be an MXTensor, got Tensor"),
        ({"weight": WEIGHT[0]}, ValueError, "weight must have two dimensions"),
        ({"weight": WEIGHT.to("meta")}, ValueError, "weight.codes must be on cpu"),
        ({"bias": X[0]}, ValueError, r"bias must have shape \(8,\)"),
        ({"dtype": torch.int8}, ValueError, "dtype must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        uncann.mx_linear(**{"x": X, "weight": WEIGHT} | arguments)


def test_torch_ops_checks_too():
    raw = torch.ops.uncann.mx_linear
    with pytest.raises(ValueError, match=r"weight.scales must have shape \(8, 2\)"):
        raw(X, None, WEIGHT.codes, WEIGHT.scales[:, :1], None, None, "e2m1", torch.float32)
    with pytest.raises(TypeError, match=r"x\.scales must be a tensor"):
        raw(X.byte(), None, WEIGHT.codes, WEIGHT.scales, None, "e4m3", "e2m1", torch.float32)

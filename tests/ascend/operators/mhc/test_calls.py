"""A valid call of each mHC operator: what is refused when an argument changes, and how it compiles."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.mhc import oracle
from uncann.ascend.operators.mhc import functions
from uncann.ascend.status import Refusal
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits

npu, cann = torch.ops.npu, torch.ops.cann_ops_transformer
BF16 = torch.bfloat16
NULL, INVALID = 161001, 161002


def single(*shape):
    return torch.rand(shape) + 0.5


def half(*shape):
    return torch.randn(shape).to(BF16)


def valid(name, *, t=(3,), n=4, d=128, k=20, **changes):
    """The operator, and its arguments by name: for tokens of shape t, n streams of width d, and k iterations."""
    m, x, h, gates, matrix = n * n + 2 * n, half(*t, n, d), half(*t, d), single(*t, n), single(*t, n, n)
    pre, post, flat = [x, *inputs.mhc_parameters(n, d)], [x, matrix, h, gates], 16 * k * torch.Size(t).numel()
    saved = [gates, single(*t, m), single(*t, 1), single(2 * k, *t, n), single(2 * k, *t, n, n)]
    operator, values = {
        "pre": (npu.npu_mhc_pre, pre),
        "pre_backward": (npu.npu_mhc_pre_backward, [*pre[:3], h, gates, matrix, single(*t), saved[1], gates, gates]),
        "sinkhorn": (npu.npu_mhc_sinkhorn, [matrix]),
        "sinkhorn_backward": (npu.npu_mhc_sinkhorn_backward, [matrix, single(flat * n), single(flat)]),
        "post": (npu.npu_mhc_post, post),
        "post_backward": (npu.npu_mhc_post_backward, [x, *post]),
        "fused": (cann.mhc_pre_sinkhorn, [*pre, 4, k, 1e-6, 1e-6, True]),
        "fused_backward": (cann.mhc_pre_sinkhorn_backward, [h, gates, matrix, *pre, *saved, 1e-6]),
        "cann_post": (cann.mhc_post, post),
        "cann_post_backward": (cann.mhc_post_backward, [x, *post]),
        "vllm_pre": (torch.ops._C_ascend.npu_hc_pre_v2, [*pre, 4, k, 1e-6, 1e-6]),
        "vllm_post": (torch.ops._C_ascend.npu_hc_post, [h, x, gates, matrix]),
    }[name]
    names = [argument.name for argument in operator.default._schema.arguments]
    return operator.default, dict(zip(names, values, strict=False)) | changes


# Where a row has two faults, the message is that of the check that comes first.
ON_THE_950 = [
    ("pre", {"t": (0,), "alpha": single(4)}, INVALID, "x must not be empty, got shape [0, 4, 128]"),
    ("pre", {"alpha": single(4), "t": ()}, INVALID, "alpha shape must be [3] or [2], got [4]"),
    ("pre", {"t": (), "out_flag": 2}, INVALID, "x dim must be 3 or 4, got shape [4, 128]"),
    ("pre", {"out_flag": 2}, INVALID, "out_flag must be 0 or 1, got 2"),
    ("pre", {"inner_precise": -1}, INVALID, "inner_precise must be 0 or 1, got -1"),
    ("pre", {"x": single(3, 4, 128)}, INVALID, "x dtype must be FLOAT16 or BFLOAT16, got FLOAT32"),
    ("pre", {"gamma": half(4, 128)}, INVALID, "gamma dtype must be FLOAT32, got BFLOAT16"),
    ("pre", {"gamma": single(512)}, INVALID, "gamma shape must be [4, 128], got [512]"),
    ("pre", {"n": 5}, INVALID, "x must have 4, 6 or 8 streams, got 5"),
    ("pre", {"d": 24}, INVALID, "multiple of 16, up to 16384, got 24"),
    ("pre", {"d": 16400}, INVALID, "up to 16384, got 16400"),
    ("pre", {"alpha": single(2)}, INVALID, "phi shape must be [8, 512], got [24, 512]"),
    ("pre_backward", {"h_mix": None}, NULL, "h_mix must be a tensor"),
    ("pre_backward", {"inner_precise": 2}, INVALID, "inner_precise must be 0 or 1, got 2"),
    ("pre_backward", {"h_pre": single(0)}, INVALID, "h_pre must not be empty"),
    ("pre_backward", {"alpha": single(2)}, INVALID, "alpha shape must be [3], got [2]"),
    ("pre_backward", {"inv_rms": single(3, 1)}, INVALID, "inv_rms shape must be [3], got [3, 1]"),
    ("pre_backward", {"grad_h_in": single(3, 128)}, INVALID, "grad_h_in dtype must be BFLOAT16"),
    ("pre_backward", {"grad_x_post": half(3, 128)}, INVALID, "grad_x_post shape must be the same as x shape"),
    ("sinkhorn", {"t": ()}, INVALID, "x dim must be 3 or 4"),
    ("sinkhorn", {"x": single(3, 4, 6)}, INVALID, "x must hold square matrices"),
    ("sinkhorn", {"n": 2, "num_iters": 0}, INVALID, "x must have 4, 6 or 8 streams, got 2"),
    ("sinkhorn", {"num_iters": 0}, INVALID, "num_iters must be from 1 to 100, got 0"),
    ("sinkhorn", {"num_iters": 101}, INVALID, "num_iters must be from 1 to 100, got 101"),
    ("sinkhorn", {"x": half(0, 4, 4)}, INVALID, "x dtype must be FLOAT32"),
    ("sinkhorn", {"t": (0,)}, INVALID, "x must not be empty"),
    ("sinkhorn_backward", {"norm": None}, NULL, "norm must be a tensor"),
    ("sinkhorn_backward", {"n": 3}, INVALID, "grad_y must have 4, 6 or 8 streams"),
    ("sinkhorn_backward", {"sum": single(40, 3, 8)}, INVALID, "sum dim must be 1"),
    ("sinkhorn_backward", {"sum": single(50)}, INVALID, "sum must hold 48 floats for each"),
    ("sinkhorn_backward", {"norm": single(192)}, INVALID, "norm shape must be [3840], got [192]"),
    ("post", {"h_out": None, "h_post": half(3, 4)}, NULL, "h_out must be a tensor, got None"),
    ("post", {"h_out": single(3, 128), "t": ()}, INVALID, "h_out dtype must be BFLOAT16"),
    ("post", {"h_res": single(3, 16)}, INVALID, "h_res shape must be [3, 4, 4], got [3, 16]"),
    ("post", {"n": 9}, INVALID, "streams, got 9"),
    ("post_backward", {"t": (0,)}, INVALID, "grad_y must not be empty"),
    ("post_backward", {"x": single(3, 4, 128), "h_post": half(3, 4)}, INVALID, "x dtype must be FLOAT16 or BFLOAT16"),
    ("post_backward", {"h_post": half(3, 4), "x": half(4, 128)}, INVALID, "h_post dtype must be FLOAT32"),
    ("post_backward", {"x": half(4, 128)}, INVALID, "x dim must be 3 or 4"),
    ("post_backward", {"grad_y": half(3), "h_res": single(3)}, INVALID, "grad_y shape must be the same as x shape"),
    ("post_backward", {"h_res": single(3, 16)}, INVALID, "h_res shape must be"),
    ("post_backward", {"n": 2}, INVALID, "x must have 4, 6 or 8 streams, got 2"),
    ("fused", {"bias": None, "phi": half(24, 512)}, NULL, "bias must be a tensor"),
    ("fused", {"phi": half(24, 512), "t": ()}, INVALID, "phi dtype must be FLOAT32"),
    ("fused", {"t": (1, 1, 1), "hcMult": 6}, INVALID, "x dim must be 3 or 4"),
    ("fused", {"hcMult": 6, "n": 6}, INVALID, "hcMult must be 4, got 6"),
    ("fused", {"n": 6, "k": 10}, INVALID, "x must have 4 streams, got 6"),
    ("fused", {"k": 10, "bias": single(8)}, INVALID, "numIters must be 20, got 10"),
    ("fused", {"phi": single(512, 24)}, INVALID, "phi shape must be [24, 512], got [512, 24]"),
    ("fused_backward", {"normOut": None, "d": 64}, NULL, "normOut must be a tensor"),
    ("fused_backward", {"invRms": half(3)}, INVALID, "invRms shape must be [3, 1], got [3]"),
    ("fused_backward", {"gradHRes": single(3, 4)}, INVALID, "gradHRes shape must be [3, 16] or [3, 4, 4]"),
    ("fused_backward", {"gradHin": single(3, 128)}, INVALID, "gradHin dtype must be BFLOAT16"),
    ("fused_backward", {"n": 9}, INVALID, "streams, got 9"),
    ("fused_backward", {"d": 64, "k": 10}, INVALID, "multiple of 128, up to 100000, got 64"),
    ("fused_backward", {"k": 10}, 561103, "sumOut must hold 20 iterations, got 10"),
    ("vllm_pre", {"x": half(3, 4, 128).half()}, INVALID, "x dtype must be BFLOAT16, got FLOAT16"),
    ("vllm_pre", {"d": 0}, INVALID, "x must not be empty"),
    ("vllm_pre", {"d": 4096, "k": 0}, INVALID, "hc_sinkhorn_iters must be from 1"),
    ("vllm_pre", {"d": 4096, "hc_base": single(8)}, INVALID, "hc_base shape must be [24]"),
    ("vllm_post", {}, INVALID, "residual dim must be 4"),
    ("vllm_post", {"t": (1, 3), "comb": None}, NULL, "comb must be a tensor"),
    ("vllm_post", {"t": (1, 3), "x": half(1, 3, 4, 128)}, INVALID, "x shape must be [1, 3, 128]"),
]
ON_THE_910B = [
    *(
        (name + suffix, {}, 561003, "needs Ascend950, but the chip is Ascend910B")
        for name in ("pre", "sinkhorn", "post")
        for suffix in ("", "_backward")
    ),
    ("fused", {"d": 64}, INVALID, "x must have a hidden size that is a multiple of 128, got 64"),
    ("fused", {"pre_mix": single(3, 1)}, INVALID, "pre_mix shape must be [3, 4]"),
    ("fused_backward", {"n": 6}, INVALID, "x must have 4 streams, got 6"),
    ("cann_post", {"hRes": None}, NULL, "hRes must be a tensor on the Ascend910B"),
    ("cann_post", {"n": 6}, INVALID, "x must have 4 streams"),
    ("cann_post", {"d": 100096}, INVALID, "up to 100000, got 100096"),
    ("cann_post_backward", {"hRes": single(0)}, NULL, "hRes must be a tensor on the Ascend910B"),
    ("cann_post_backward", {"d": 64}, INVALID, "multiple of 128"),
]


@pytest.mark.parametrize(
    ("chip", "name", "changes", "status", "message"),
    [("Ascend950", *row) for row in ON_THE_950] + [("Ascend910B", *row) for row in ON_THE_910B],
)
def test_refusals_of_the_real_and_the_fake_kernel(chip, name, changes, status, message, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    operator, arguments = valid(name, **changes)
    for given in (arguments, tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments)):
        with pytest.raises(Refusal, match=re.escape(message)) as caught:
            operator(**given)
        assert caught.value.status == status


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("pre", {}, "out_flag=1"),
        ("pre", {"out_flag": 1, "phi": single(8, 512), "alpha": single(2), "bias": single(8)}, "alpha shape"),
        ("sinkhorn", {}, "out_flag=1"),
        ("fused", {"outFlag": False}, "outFlag must be True"),
        ("fused", {"pre_mix": single(3, 4)}, "pre_mix must be None on the Ascend950"),
    ],
)
def test_a_backward_pass_that_the_vendor_lacks_says_why(name, changes, message):
    operator, arguments = valid(name, **changes)
    arguments["x"].requires_grad_()
    result = operator(**arguments)[0]
    with pytest.raises(Refusal, match=message):
        result.sum().backward()


def test_mixed_devices_raise():
    operator, arguments = valid("pre", gamma=torch.empty(4, 128, device="meta"))
    with pytest.raises(RuntimeError, match="same device, but x is on cpu and gamma is on meta"):
        operator(**arguments)


def test_one_graph_trains_every_batch():
    def layers(x, phi, alpha, bias):
        h_in, h_post, logits = npu.npu_mhc_pre(x, phi, alpha, bias, out_flag=1)[:3]
        x = npu.npu_mhc_post(x, npu.npu_mhc_sinkhorn(logits, out_flag=1)[0], h_in, h_post)
        h_in, h_post, h_res = functions.mhc_pre_sinkhorn(x, phi, alpha, bias, 4, 20)
        return functions.mhc_post(x, h_res.unflatten(-1, (4, 4)), h_in, h_post)

    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    for tokens in (5, 9):
        tensors = oracle.leaves_of(*oracle.pre_operands((tokens,), 4, 128))
        torch._dynamo.mark_dynamic(tensors[0], 0)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = [call(*tensors) for call in (compiled, layers)]
        assert_same_bits(*([y, *oracle.gradients([y], tensors)] for y in results))

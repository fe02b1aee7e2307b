"""vllm-ascend's pair against float64."""

import pytest
import torch

from tests.mhc import oracle
from uncann.bench import inputs
from uncann.bench.compare import assert_close

BF16 = torch.bfloat16
F32 = torch.float32
EPS = {"hc_eps": 1e-2, "norm_eps": 0.3}
"""Large and unequal, so that one that is dropped or swapped shows."""


@pytest.mark.parametrize("chip", ["Ascend950", "Ascend910B"])
def test_vllm_pair(chip, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    x, *parameters = oracle.leaves_of(*oracle.pre_operands((1, 3), 4, 4096))
    y, post, comb = torch.ops._C_ascend.npu_hc_pre_v2(x, *parameters, 4, 3, EPS["norm_eps"], EPS["hc_eps"])
    assert_close([y, post, comb], oracle.trace(*oracle.wide(x, *parameters), iters=3, **EPS)[:3])
    mixed = torch.ops._C_ascend.npu_hc_post(y, x, post, comb)
    assert_close([mixed], [oracle.post(*oracle.wide(x, comb, y, post))])
    assert not y.requires_grad and not mixed.requires_grad


@pytest.mark.parametrize("pre_mix", [None, torch.linspace(-1, 2, 12).view(3, 4)])
def test_the_third_version_takes_and_gives_the_streams_weights(pre_mix):
    tensors = oracle.pre_operands((3,), 4, 40)
    results = torch.ops._C_ascend.npu_hc_pre_v3(*tensors, pre_mix, hc_sinkhorn_iters=3, **EPS)
    assert_close(results, oracle.trace(*oracle.wide(*tensors, pre_mix), iters=3, **EPS)[:4])


@pytest.mark.parametrize(("dtype", "coefficients", "n"), [(F32, F32, 2), (F32, torch.float16, 9), (BF16, BF16, 2)])
def test_post_takes_any_float_dtypes_and_sizes(dtype, coefficients, n, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    residual, comb, x, post = inputs.post_operands((1, 3), n, 20, dtype)
    comb, post = comb.to(coefficients), post.to(coefficients)
    mixed = torch.ops._C_ascend.npu_hc_post(x, residual, post, comb)
    assert mixed.dtype == dtype
    assert_close([mixed], [oracle.post(*oracle.wide(residual, comb, x, post))])

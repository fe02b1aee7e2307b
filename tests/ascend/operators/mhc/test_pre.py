"""`npu_mhc_pre` and its backward pass against float64."""

import numpy as np
import pytest
import torch

from tests.mhc import oracle
from uncann.ascend import aclnn
from uncann.bench import inputs
from uncann.bench.compare import assert_close, assert_same_bits

npu = torch.ops.npu
BF16 = torch.bfloat16
F32 = torch.float32
EPS = {"hc_eps": 1e-2, "norm_eps": 0.3}
"""Large and unequal, so that one that is dropped or swapped shows."""


def pre_oracle(x, phi, alpha, bias, gamma=None, *, hc_eps, norm_eps, rounded=lambda t: t):
    n = x.shape[-2]
    m = rounded((x if gamma is None else x * gamma).flatten(-2)) @ rounded(phi).T
    r = (x.square().mean((-2, -1)) + norm_eps) ** -0.5
    z = m * r[..., None] * alpha[([0] * n + [1] * n + [2] * len(phi))[: len(phi)]] + bias
    h_pre, h_post = z[..., :n].sigmoid() + hc_eps, 2 * z[..., n : 2 * n].sigmoid()
    h_in = (h_pre[..., None] * x).sum(-2)
    if len(alpha) == 2:
        return h_in, h_post + hc_eps, torch.zeros(1), r, m, h_pre
    return h_in, h_post, z[..., 2 * n :].unflatten(-1, (n, n) if len(phi) == n * n + 2 * n else (-1,)), r, m, h_pre


def eleven_bits(values):
    fraction, exponent = np.frexp(values.detach().float().double().numpy())
    return torch.from_numpy(np.ldexp(np.sign(fraction) * np.floor(abs(fraction) * 2048 + 0.5) / 2048, exponent))


def gamma_for(n, width):
    return 1 + inputs.normal(n, width, dtype=F32, seed=9) / 4


@pytest.mark.parametrize("gates_only", [False, True])
@pytest.mark.parametrize("inner_precise", [0, 1])
@pytest.mark.parametrize("with_gamma", [False, True])
def test_pre(leading, gates_only, inner_precise, with_gamma):
    x, phi, alpha, bias = oracle.pre_operands(leading, 4, 32)
    phi[:, :8] = torch.tensor([1, -1]).repeat(4) * (1 + 2**-11) / 4  # ties, which must go away from zero
    tensors = (x, phi[:8], alpha[:2], bias[:8]) if gates_only else (x, phi, alpha, bias)
    options = {"gamma": gamma_for(4, 32) if with_gamma else None, "inner_precise": inner_precise, **EPS}
    rounding = {"rounded": eleven_bits} if inner_precise else {}
    results = npu.npu_mhc_pre(*tensors, out_flag=1, **options)
    assert_close(results, pre_oracle(*oracle.wide(*tensors, options["gamma"]), **EPS, **rounding))
    brief = npu.npu_mhc_pre(*tensors, **options)
    assert_same_bits(brief[:3], results[:3])
    assert brief[3:] == (None, None, None)


@pytest.mark.parametrize(
    ("n", "dtype", "with_gamma"), [(4, BF16, False), (4, BF16, True), (6, torch.float16, True), (8, BF16, False)]
)
def test_pre_gradients(leading, n, dtype, with_gamma, monkeypatch):
    monkeypatch.setattr("uncann.mhc.vendor_modes._CPU_CHUNK", 2 * n * 32)
    if n != 4:
        monkeypatch.setenv("UNCANN_BACKEND", "reference")
    tensors = oracle.leaves_of(*oracle.pre_operands(leading, n, 32, dtype), gamma_for(n, 32) if with_gamma else None)
    wide = oracle.wide(*tensors)
    results = npu.npu_mhc_pre(*tensors[:4], gamma=tensors[4], out_flag=1, **EPS)
    assert [t.requires_grad for t in results] == [True] * 3 + [False] * 3
    upstream = oracle.upstream_for(results[:3])
    assert_close(oracle.gradients(results[:3], tensors), oracle.gradients(pre_oracle(*wide, **EPS)[:3], wide, upstream))


def test_pre_backward_adds_grad_x_post_before_rounding():
    tensors = oracle.pre_operands((5,), 4, 32)
    results, wide = npu.npu_mhc_pre(*tensors, out_flag=1, **EPS), oracle.wide(*tensors)
    upstream = oracle.upstream_for(results[:3])
    grad_x, *others = oracle.gradients(pre_oracle(*wide, **EPS)[:3], wide, upstream)
    carried = -grad_x.to(BF16)  # all that remains is what an earlier rounding would lose
    found = npu.npu_mhc_pre_backward(*tensors[:3], *upstream, *results[3:], results[1], None, EPS["hc_eps"], carried)
    assert_close(found[:1], [grad_x + carried], 1e-3)
    assert_close(found[1:], [*others, torch.zeros(4, 32)])


@pytest.mark.parametrize("with_gamma", [False, True])
def test_pre_backward_rounds_the_operands_of_its_products_to_hf32(with_gamma):
    """Only the logits have a gradient, and r and alpha are 1. So that of h_mix is the same, and h_mix can be 0."""
    x, phi, _, _ = oracle.pre_operands((5,), 4, 64)
    gamma, grad, gates = gamma_for(4, 64) if with_gamma else None, torch.randn(5, 4, 4), torch.rand(5, 4)
    upstream = torch.zeros_like(x[:, 0]), torch.zeros(5, 4), grad
    saved = torch.ones(5), torch.zeros(5, 24), gates, gates
    found = npu.npu_mhc_pre_backward(x, phi, torch.ones(3), *upstream, *saved, gamma, inner_precise=1)

    grad_mix, scale = eleven_bits(torch.nn.functional.pad(grad.flatten(1), (8, 0))), 1 if gamma is None else gamma
    grad_scaled = (grad_mix @ eleven_bits(phi)).view(x.shape)
    assert_close(found[:2], [grad_scaled * scale, grad_mix.T @ eleven_bits(x * scale).flatten(1)])
    assert_close(found[4:], [(grad_scaled * x).sum(0) * with_gamma])


@pytest.mark.parametrize("with_gamma", [False, True])
def test_a_logit_for_each_permutation(with_gamma, monkeypatch):
    """Only the 910B has them, and so only C."""

    def run(name, *arguments):
        size, executor, status = getattr(aclnn, f"{name}GetWorkspaceSize")(*arguments)
        assert status == 0 == getattr(aclnn, name)(None, size, executor, None), aclnn.aclGetRecentErrMsg()

    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, _, alpha, _ = oracle.pre_operands((2, 3), 4, 128)
    tensors = x, torch.randn(32, 512) / 20, alpha, torch.randn(32), gamma_for(4, 128) if with_gamma else None
    expected = pre_oracle(*(wide := oracle.wide(*tensors)), **EPS)
    results = [torch.empty(t.shape, dtype=F32 if i else BF16) for i, t in enumerate(expected)]
    run("aclnnMhcPre", *tensors, EPS["norm_eps"], EPS["hc_eps"], *results)
    assert_close(results, expected)

    upstream, grads = oracle.upstream_for(results[:3]), [t if t is None else torch.empty_like(t) for t in tensors]
    run("aclnnMhcPreBackward", *tensors[:3], *upstream, *results[3:], results[1], tensors[4], None, 1e-2, *grads)
    found, exact = grads[: 4 + with_gamma], list(oracle.gradients(expected[:3], wide, upstream))
    # alpha's is a sum of 144 terms of about 1 that cancel, each with the error of a float32 projection, about 2^-21.
    torch.testing.assert_close(found.pop(2).double(), exact.pop(2), rtol=0, atol=144 * 2**-21)
    assert_close(found, exact)


def test_autocast_changes_nothing():
    def train():
        tensors = oracle.leaves_of(*oracle.pre_operands((5,), 4, 32))
        return oracle.gradients(npu.npu_mhc_pre(*tensors, out_flag=1)[:3], tensors)

    with torch.autocast("cpu"):
        found = train()
    assert_same_bits(found, train())

"""Where each rule fires, with what result, and where it must not."""

import pytest
import torch
import torch.nn.functional as F

import uncann
from tests.compiler.running import compiled, executed, rewritten
from tests.mhc import oracle
from tests.support import OPS
from uncann.bench.compare import assert_close, assert_close_overall, assert_same_bits, leaves
from uncann.compiler import fusion, plain_norm

NORM = OPS[3].arguments((2, 5, 96))
STEP = oracle.step_operands((2, 5), 4, 96)
FP4 = {"fmt": "e2m1", "scale_rule": "even", "rounding": "round"}


def add_norm(x, residual, gamma, between=lambda y: y, **mode):
    y, total, rstd = uncann.add_rms_norm(x, residual, gamma, eps=3e-4)
    early = uncann.rms_norm(total, gamma).y  # a user of the sum before the quantiser
    return uncann.mx_quantize(between(y), **mode), early, rstd


def step(x, h_res, h_out, h_post, phi, alpha, bias, gamma, after=lambda y, *others: y):
    streams = uncann.mhc_post(x, h_res, h_out, h_post)
    h_in, h_post, h_res = uncann.mhc_pre_sinkhorn(streams, phi, alpha, bias, iters=3, hc_eps=0.01, norm_eps=0.1)
    y, rstd = uncann.rms_norm(h_in, gamma, eps=0.2)
    return streams, after(y, h_in, rstd), h_post, h_res


@pytest.mark.parametrize(
    ("function", "tensors", "expected"),
    [
        (add_norm, NORM, ["add_rms_norm_mx_quant", "rms_norm"]),
        (lambda *t: add_norm(*t, lambda y: y.flatten(0, 1), **FP4), NORM, ["add_rms_norm_mx_quant", "rms_norm"]),
        (lambda x, _, gamma: uncann.mx_quantize(uncann.rms_norm(x, gamma).y, **FP4), NORM, ["rms_norm_mx_quant"]),
        (lambda *t: add_norm(*t, rotate=True), NORM, ["add_rms_norm_mx_quant", "rms_norm"]),
        (step, STEP, ["mhc_step"]),
        (lambda *t: step(*t, lambda y, *_: uncann.mx_quantize(y, **FP4)), STEP, ["mhc_step_mx_quant"]),
    ],
)
def test_exact_rules_through_the_backend(function, tensors, expected):
    fused = compiled(function, dynamic=True)
    results, ran = executed(fused, *tensors)
    assert sorted(ran.elements()) == expected
    assert_same_bits(results, function(*tensors))
    longer = [torch.cat([t, t[:1]]) if t.shape[:2] == (2, 5) else t for t in tensors]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(fused(*longer), function(*longer))


def test_a_rotating_quantiser_joins_the_norm_but_not_the_mhc_step():
    def function(*tensors):
        return step(*tensors, lambda y, *_: uncann.mx_quantize(y, rotate=True))

    results, ran = executed(rewritten(function)[0], *STEP)
    assert sorted(ran) == ["mhc_post", "mhc_pre_sinkhorn", "rms_norm_mx_quant"]
    assert_same_bits(results, function(*STEP))


def llama(x, gamma, exponent=2, dims=-1, via=torch.float32):
    wide = x.to(via)
    return gamma * (wide * torch.rsqrt(wide.pow(exponent).mean(dims, keepdim=True) + 3e-4)).to(x.dtype)


def functional(x, gamma):
    return F.rms_norm(x, gamma.shape, gamma, 3e-4)


def silu(gate, up, _):
    return F.silu(gate) * up


@pytest.mark.parametrize("norm", [llama, functional])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_plain_norms_become_ours(norm, dtype, monkeypatch):
    x, residual, gamma = tensors = [t.to(dtype) for t in NORM]

    def block(x, residual, gamma):
        total = x + residual
        return uncann.mx_quantize(norm(total, gamma)), total, norm(x, gamma)

    monkeypatch.setattr(plain_norm, "_LEAST_ELEMENTS", x.numel())
    results, ran = executed(rewritten(block, dynamic=True)[0], *tensors)
    assert sorted(ran.elements()) == ["add_rms_norm_mx_quant", "rms_norm"]
    fused = uncann.add_rms_norm_mx_quant(x, residual, gamma, eps=3e-4)
    assert_same_bits(results, [*fused[:2], uncann.rms_norm(x, gamma, eps=3e-4).y])
    assert_close_overall(results[1:], block(*tensors)[1:])


@pytest.mark.slow
@pytest.mark.ci
def test_plain_pytorch_is_fused_only_when_asked():
    def block(x, residual, gamma):
        return uncann.mx_quantize(llama(x + residual, gamma)), uncann.mx_quantize(residual * F.silu(x), "e2m1")

    results, ran = executed(compiled(block, options={"exact": False}), *NORM)
    assert sorted(ran.elements()) == ["add_rms_norm_mx_quant", "swiglu_mx_quant"]
    assert_same_bits(results[1], uncann.swiglu_mx_quant(*NORM[:2], fmt="e2m1"))
    assert executed(compiled(block), *NORM)[1] == {"mx_quantize": 2}


def quantized(function):
    return lambda *tensors: uncann.mx_quantize(function(*tensors))


def and_returned(function):
    return lambda *tensors: (uncann.mx_quantize(y := function(*tensors)), y)


def leaky_llama(x, _, gamma):
    normed = x.float() * (rstd := torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6))
    return uncann.mx_quantize(gamma * normed.to(x.dtype)), rstd


def gamma_from_the_streams(x, h_res, h_out, h_post, *parameters):
    streams = uncann.mhc_post(x, h_res, h_out, h_post)
    return uncann.rms_norm(uncann.mhc_pre_sinkhorn(streams, *parameters[:3]).h_in, streams[0, 0, 0]).y


@pytest.mark.parametrize(
    ("function", "tensors", "reason"),
    [
        (and_returned(lambda x, _, gamma: uncann.rms_norm(x, gamma).y), NORM, "also used by the output"),
        (lambda *t: add_norm(*t, axis=1), NORM, "along axis 1"),
        (lambda *t: add_norm(*t, lambda y: y.flatten(1)), NORM, "changes the last dimension"),
        (lambda *t: add_norm(*t, lambda y: y.half()), NORM, None),
        (lambda *t: step(*t, lambda y, h_in, rstd: (y, h_in)), STEP, "h_in is also used"),
        (lambda *t: step(*t, lambda y, h_in, rstd: (y, rstd)), STEP, "rstd is also used"),
        (gamma_from_the_streams, STEP, "computed from an earlier result"),
        (quantized(lambda x, _, gamma: llama(x, gamma, exponent=4)), NORM, "the exponent is 4"),
        (quantized(lambda x, _, gamma: llama(x, gamma, dims=(1, 2))), NORM, "not the last alone"),
        (quantized(lambda x, _, gamma: llama(x, gamma, via=torch.float64)), NORM, "torch.float64"),
        (quantized(lambda x, _, gamma: llama(x, gamma, via=torch.float16)), NORM, "torch.float16"),
        (quantized(lambda x, _, gamma: llama(x, gamma.float())), NORM, "not cast back"),
        (quantized(lambda x, other, _: llama(x, other[0])), NORM, "not one number for each column"),
        (quantized(lambda x, _, gamma: llama(x, 2.0)), NORM, "not one number for each column"),
        (quantized(lambda x, _, gamma: llama(x, gamma.int())), NORM, "the weight is torch.int32"),
        (leaky_llama, NORM, "an intermediate value is also used"),
        (lambda x, _, gamma: llama(x, gamma), NORM, "for large tensors"),
        (and_returned(silu), NORM, "the activation is also used"),
        (quantized(lambda x, _, gamma: F.silu(x) * gamma), NORM, "broadcast"),
        (quantized(lambda x, up, _: F.silu(x) * up.float()), NORM, "it computes in torch.bfloat16"),
        (quantized(lambda x, up, _: F.silu(x.half()).bfloat16() * up), NORM, "an operand is not torch.bfloat16"),
        (quantized(lambda x, up, _: x * up.sigmoid() * up), NORM, None),
    ],
)
def test_a_near_miss_is_left_alone_and_explained(function, tensors, reason):
    fused, matches = rewritten(function)
    results, ran = executed(fused, *tensors)
    assert ran == executed(function, *tensors)[1]
    assert [reason in match.reason for match in matches] == [True] * bool(reason)
    for actual, expected in zip(leaves(results), leaves(function(*tensors)), strict=True):
        assert (actual.float() != expected.float()).float().mean() < 0.01  # a decomposition may round otherwise


@pytest.mark.parametrize("add", [lambda x, r: torch.add(x, r, alpha=2), lambda x, r: x + r[0], lambda x, r: x + 1])
def test_a_scaled_or_broadcast_add_stays_outside_the_norm(add):
    def block(x, residual, gamma):
        return uncann.mx_quantize(llama(add(x, residual), gamma))

    results, ran = executed(rewritten(block)[0], *NORM)
    assert ran == {"rms_norm_mx_quant": 1}
    assert_same_bits(results, uncann.rms_norm_mx_quant(add(*NORM[:2]), NORM[2], eps=3e-4).y)


@pytest.mark.parametrize("rules", [fusion.EXACT, fusion.ALL], ids=len)
def test_training_stays_correct(rules):
    def block(x, h_res, h_out, h_post, phi, alpha, bias, gamma):
        streams, y, *_ = step(x, h_res, h_out, h_post, phi, alpha, bias, gamma)
        q, early, _ = add_norm(y, h_out, gamma)
        return streams, llama(early, gamma) * q.dequantize(), torch.cat([y, h_out]).sin()

    tensors = oracle.leaves_of(*(t.float() for t in STEP))
    fused, matches = rewritten(block, rules)
    assert_close(oracle.gradients(fused(*tensors), tensors), oracle.gradients(block(*tensors), tensors))
    assert [match.rule for match in matches if not match.reason] == ["norm + quantise"]

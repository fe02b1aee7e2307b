"""The mHC kernels against the reference: the variant for four streams, and the one that all other counts share."""

from collections.abc import Iterator

import torch

from uncann import ops
from uncann.bench import inputs
from uncann.bench.compare import On, assert_close, assert_same_bits
from uncann.mhc import reference
from uncann.mhc.pre import MHCPreTraceResult

_SHAPES = [(1, 4, 6), (37, 4, 1100), (5, 7, 70)]  # tokens, streams and width
_OPTIONS = (20, 1e-6, 1e-6)


def _operands(dtype: torch.dtype) -> Iterator[tuple[torch.Tensor, ...]]:
    """The operands for each shape: x, h_res, h_out, h_post, phi, alpha and bias."""
    for tokens, n, width in _SHAPES:
        yield *inputs.post_operands((tokens,), n, width, dtype), *inputs.mhc_parameters(n, width)


def _sinkhorn(dtype: torch.dtype, on: On) -> None:
    for tokens, n, _ in _SHAPES:
        logits, grad = 5 * inputs.normal(tokens, n, n, dtype=dtype), inputs.normal(tokens, n, n, dtype=torch.float32)
        assert_close(on(ops.sinkhorn, logits), reference.sinkhorn(logits, 20, 1e-6))
        backward = (logits, grad, 20, 1e-6)
        assert_close(on(torch.ops.uncann.sinkhorn_backward, *backward), reference.sinkhorn_backward(*backward))


def _pre(dtype: torch.dtype, on: On) -> None:
    for x, grad_h_res, grad_h_in, grad_h_post, phi, alpha, bias in _operands(dtype):
        expected = reference.pre(x, phi, alpha, bias, None, *_OPTIONS, MHCPreTraceResult._fields)
        assert_close(on(ops.mhc_pre_sinkhorn_trace, x, phi, alpha, bias), expected)
        n = x.shape[-2]
        assert_close(on(ops.mhc_head, x, phi[:n], alpha[:1], bias[:n]), expected[:1])
        pre_mix = expected[1]
        assert_same_bits(
            on(ops.mhc_pre_sinkhorn_mixed, x, phi, alpha, bias, pre_mix).h_in, reference.collapse(x, pre_mix)
        )
        upstream = (grad_h_in, grad_h_post, grad_h_res, None, None)
        backward = (x, phi, alpha, bias, None, expected[4], expected[5], *upstream, 20, 1e-6, True)
        assert_close(on(torch.ops.uncann.mhc_pre_backward, *backward), reference.pre_backward(*backward), 1e-4)
    _pre_in_full(dtype, on)


def _pre_in_full(dtype: torch.dtype, on: On) -> None:
    """Check pre with epsilons that show, every gradient that can arrive, and more tokens than a GPU takes in a step."""
    x, grad_h_res, grad_h_in, grad_h_post = inputs.post_operands((150,), 4, 40, dtype)
    parameters = inputs.mhc_parameters(4, 40)
    expected = reference.pre(x, *parameters, None, 20, 0.01, 0.5, MHCPreTraceResult._fields)
    assert_close(on(ops.mhc_pre_sinkhorn_trace, x, *parameters, hc_eps=0.01, norm_eps=0.5), expected)
    upstream = (grad_h_in, grad_h_post, grad_h_res, grad_h_post.flip(0), x.flip(0))
    backward = (x, *parameters, None, expected[4], expected[5], *upstream, 20, 0.01, True)
    assert_close(on(torch.ops.uncann.mhc_pre_backward, *backward), reference.pre_backward(*backward), 1e-4)


def _post(dtype: torch.dtype, on: On) -> None:
    for x, h_res, h_out, h_post, *_ in _operands(dtype):
        grad = inputs.normal(*x.shape, dtype=dtype, seed=9)
        for mixing in (h_res, None):
            args = (x, mixing, h_out, h_post)
            assert_same_bits(on(ops.mhc_post, *args), reference.post(*args))
            assert_close(on(torch.ops.uncann.mhc_post_backward, *args, grad), reference.post_backward(*args, grad))


def _step(dtype: torch.dtype, on: On) -> None:
    """Check the fused step against the separate calls, whose bytes it promises."""
    for x, h_res, h_out, h_post, phi, alpha, bias in _operands(dtype):
        gamma, streams = inputs.norm_weight(x.shape[-1], dtype), on(ops.mhc_post, x, h_res, h_out, h_post)
        h_in, *coefficients = on(ops.mhc_pre_sinkhorn, streams, phi, alpha, bias)
        args = (x, h_res, h_out, h_post, phi, alpha, bias, gamma)
        assert_same_bits(on(ops.mhc_step, *args), [streams, on(ops.rms_norm, h_in, gamma).y, *coefficients])
        if x.shape[-2] == 4:
            quantised = on(ops.rms_norm_mx_quant, h_in, gamma).y
            assert_same_bits(on(ops.mhc_step, *args, fmt="e4m3"), [streams, quantised, *coefficients])


CHECKS = {"sinkhorn": _sinkhorn, "mhc_pre_sinkhorn": _pre, "mhc_post": _post, "mhc_step": _step}

"""The mHC operators, as the benchmark runs them: four streams, with float32 parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from uncann import ops
from uncann.bench import inputs, mhc_peers, peers
from uncann.bench.compare import assert_close, assert_close_overall
from uncann.bench.workload import Workload
from uncann.mhc import reference
from uncann.mhc.pre import MHCPreResult
from uncann.mhc.step import MHCStepResult

STREAMS = 4

_OPTIONS = (20, 1e-6, 1e-6)


def _reference_pre(*tensors: Any) -> Sequence[Tensor]:
    x, phi, alpha, bias = tensors
    return reference.pre(x, phi, alpha, bias, None, *_OPTIONS, MHCPreResult._fields)


def _sublayer(pre: Callable[..., Any], post: Callable[..., Any], x: Tensor, *parameters: Tensor) -> Any:
    """A connection around a sublayer that returns its input."""
    h_in, h_post, h_res = pre(x, *parameters)
    return post(x, h_res, h_in, h_post)


def _separate_step(*tensors: Tensor) -> Sequence[Tensor]:
    x, h_res, h_out, h_post, phi, alpha, bias, gamma = tensors
    streams = ops.mhc_post(x, h_res, h_out, h_post)
    h_in, h_post, h_res = ops.mhc_pre_sinkhorn(streams, phi, alpha, bias)
    return streams, ops.rms_norm(h_in, gamma).y, h_post, h_res


def _peer_step(library: peers.Library, *tensors: Tensor) -> Sequence[Tensor]:
    x, h_res, h_out, h_post, phi, alpha, bias, gamma = tensors
    (streams,) = mhc_peers.post(x, h_res, h_out, h_post)
    h_in, h_post, h_res = mhc_peers.pre_sinkhorn(streams, phi, alpha, bias)
    return streams, peers.rms_norm(h_in, gamma)[0], h_post, h_res


def workload(operator: str, tokens: int, hidden: int, dtype: torch.dtype) -> Workload:
    mixing = inputs.post_operands((tokens,), STREAMS, hidden, dtype)
    x, parameters = mixing[0], inputs.mhc_parameters(STREAMS, hidden)
    flops = 2 * tokens * parameters[0].numel()
    if operator == "mhc_post":
        return Workload(mixing, 4, ops.mhc_post, reference.post, lambda library, *tensors: mhc_peers.post(*tensors))
    if operator == "mhc_pre_sinkhorn":
        return Workload(
            (x, *parameters),
            1,
            ops.mhc_pre_sinkhorn,
            _reference_pre,
            lambda library, *tensors: mhc_peers.pre_sinkhorn(*tensors),
            assert_close,
            flops,
        )
    if operator == "mhc_step":
        return Workload(
            (*mixing, *parameters, inputs.norm_weight(hidden, dtype)),
            4,
            ops.mhc_step,
            lambda *tensors: itemgetter(*MHCStepResult._fields)(reference.step(*tensors, *_OPTIONS, 1e-6)),
            _peer_step,
            assert_close_overall,
            flops,
            separate=_separate_step,
        )
    return Workload(
        [tensor.requires_grad_() for tensor in (x, *parameters)],
        1,
        partial(_sublayer, ops.mhc_pre_sinkhorn, ops.mhc_post),
        partial(_sublayer, _reference_pre, reference.post),
        lambda library, *tensors: _sublayer(mhc_peers.pre_sinkhorn, mhc_peers.post, *tensors),
        assert_close_overall,
        3 * flops,
        upstream=inputs.normal(*x.shape, dtype=dtype, seed=9),
    )

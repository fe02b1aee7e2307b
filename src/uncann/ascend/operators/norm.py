"""`npu_rms_norm`, its backward pass, and `npu_add_rms_norm`."""

from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.operators.adapter import Arguments, allocate, define, taking
from uncann.ascend.rules import check_matches
from uncann.ascend.rules import norm as rules
from uncann.mx.norm import AddRMSNormResult, RMSNormResult, add_rms_norm, backward_raw, rms_norm, rms_norm_gradients
from uncann.runtime.definition import Spec


def _as_rows(gamma: Tensor, *tensors: Tensor) -> list[Tensor]:
    """With the dimensions that `gamma` spans joined into one. Contiguous tensors give views."""
    return [tensor.flatten(-gamma.ndim) for tensor in tensors]


def _norm(a: Arguments) -> list[Tensor]:
    results = allocate(a.self, a.specs)
    x, gamma, y, rstd = _as_rows(a.gamma, a.self, a.gamma, *results)
    rms_norm(x, gamma, eps=a.epsilon, out=RMSNormResult(y, rstd))
    return results


class _Norm(torch.autograd.Function):
    """Unlike a `Gradient`, it has a second derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            y, rstd = torch.ops.npu.npu_rms_norm.default(x, gamma, epsilon)
        ctx.save_for_backward(x, gamma, rstd)
        ctx.epsilon = epsilon
        ctx.mark_non_differentiable(rstd)
        return y, rstd

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_rstd: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, _ = saved = ctx.saved_tensors
        rows, weights, rstd, grad_rows = _as_rows(gamma, *saved, grad_y)
        grad_x, grad_gamma = rms_norm_gradients(rows, None, weights, rstd, ctx.epsilon, grad_rows, None)
        return grad_x.reshape(x.shape), grad_gamma.reshape(gamma.shape), None


_SCHEMA = "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"
define(
    _SCHEMA,
    lambda a: rules.plan_rms_norm(a.self, a.gamma),
    _norm,
    autograd=taking(_SCHEMA, lambda a: _Norm.apply(a.self, a.gamma, a.epsilon)),
)


def _plan_norm_backward(a: Arguments) -> list[Spec]:
    y, rstd = rules.plan_rms_norm(a.self, a.gamma)
    check_matches("dy", a.dy, y)
    check_matches("rstd", a.rstd, rstd)
    return [y, Spec(a.gamma.shape, torch.float32)]


def _norm_backward(a: Arguments) -> list[Tensor]:
    # The kernel gives dgamma the dtype of gamma.
    x, gamma, rstd, dy = _as_rows(a.gamma, a.self, a.gamma.float(), a.rstd, a.dy)
    dx, dgamma = backward_raw((x, None, gamma, rstd, dy, None), ())
    return [dx.reshape(a.self.shape), dgamma.reshape(a.gamma.shape)]


define(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    _plan_norm_backward,
    _norm_backward,
)


def _add_norm(a: Arguments) -> list[Tensor]:
    results = allocate(a.x1, a.specs)
    x1, x2, gamma, y, rstd, total = _as_rows(a.gamma, a.x1, a.x2, a.gamma, *results)
    if settings.chip() == settings.ASCEND_910B:
        # It rounds three times: the sum, the sum times rstd, and that times gamma.
        rms_norm(torch.add(x1, x2, out=total), torch.ones_like(gamma), eps=a.epsilon, out=RMSNormResult(y, rstd))
        y.mul_(gamma)
    else:
        add_rms_norm(x1, x2, gamma, eps=a.epsilon, out=AddRMSNormResult(y, total, rstd))
    return results


define(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    lambda a: rules.plan_add_rms_norm(a.x1, a.x2, a.gamma),
    _add_norm,
    note="The 910B normalises the rounded sum, and rounds again before `gamma`",
)

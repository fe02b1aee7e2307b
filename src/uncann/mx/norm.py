"""`rms_norm` and `add_rms_norm`, with their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.mx import reference
from uncann.runtime.checks import FLOATS, check_fields, check_number, check_tensor
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.splits import by_tokens


class RMSNormResult(NamedTuple):
    y: Tensor
    rstd: Tensor


class AddRMSNormResult(NamedTuple):
    y: Tensor
    residual: Tensor
    rstd: Tensor


def plan_rms_norm(x: Tensor, gamma: Tensor, eps: float) -> list[Spec]:
    check_tensor("x", x, FLOATS)
    check_tensor("gamma", gamma, FLOATS, x.shape[-1:], x.device)
    check_number("eps", eps)
    return [Spec(x.shape, x.dtype), Spec((*x.shape[:-1], 1), torch.float32)]


def plan_add_rms_norm(x: Tensor, residual: Tensor, gamma: Tensor, eps: float) -> list[Spec]:
    y, rstd = plan_rms_norm(x, gamma, eps)
    check_tensor("residual", residual, (x.dtype,), x.shape, x.device)
    return [y, y, rstd]


def _plan_backward(
    x: Tensor, residual: Tensor | None, gamma: Tensor, rstd: Tensor, grad_y: Tensor, grad_residual: Tensor | None
) -> list[Spec]:
    y, statistic = plan_rms_norm(x, gamma, 0.0)
    check_tensor("rstd", rstd, (statistic.dtype,), statistic.shape, x.device)
    check_tensor("grad_y", grad_y, (x.dtype,), x.shape, x.device)
    for name, optional in (("residual", residual), ("grad_residual", grad_residual)):
        if optional is not None:
            check_tensor(name, optional, (x.dtype,), x.shape, x.device)
    return [y, Spec(gamma.shape, gamma.dtype)]


backward_raw = Operator(
    Definition(
        name="rms_norm_backward",
        tensors="Tensor x, Tensor? residual, Tensor gamma, Tensor rstd, Tensor grad_y, Tensor? grad_residual",
        options="",
        outputs=["out.grad_x", "out.grad_gamma"],
        plan=_plan_backward,
        reference=reference.rms_norm_backward,
        kernels=kernels_in("uncann.mx", "norm_backward:rms_norm_backward"),
    )
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # x and residual, not their rounded sum: the forward pass normalises the unrounded one.
    (*tensors, ctx.eps), (*_, rstd) = inputs, output
    ctx.save_for_backward(*tensors, rstd)
    ctx.mark_non_differentiable(rstd)


def rms_norm_gradients(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    rstd: Tensor,
    eps: float,
    grad_y: Tensor,
    grad_residual: Tensor | None,
) -> Sequence[Tensor]:
    """The gradient of `x`, which is that of `residual` too, and the gradient of `gamma`."""
    if torch.is_grad_enabled():  # `create_graph=True`, for which the saved rstd would pass for a constant
        _, rstd = reference.rms_norm(x if residual is None else x.float() + residual.float(), gamma, eps)
    return backward_raw.differentiable((x, residual, gamma, rstd, grad_y, grad_residual), ())


def _rms_norm_gradient(ctx: Any, grad_y: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, gamma, rstd = ctx.saved_tensors
    grad_x, grad_gamma = rms_norm_gradients(x, None, gamma, rstd, ctx.eps, grad_y, None)
    return rms_norm_raw.definition.gradients(x=grad_x, gamma=grad_gamma)


def _add_rms_norm_gradient(ctx: Any, grad_y: Tensor, grad_residual: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, residual, gamma, rstd = ctx.saved_tensors
    grad_sum, grad_gamma = rms_norm_gradients(x, residual, gamma, rstd, ctx.eps, grad_y, grad_residual)
    return add_rms_norm_raw.definition.gradients(x=grad_sum, residual=grad_sum, gamma=grad_gamma)


rms_norm_raw: Operator = Operator(
    Definition(
        name="rms_norm",
        tensors="Tensor x, Tensor gamma",
        options="float eps",
        outputs=["out.y", "out.rstd"],
        plan=plan_rms_norm,
        reference=reference.rms_norm,
        kernels=kernels_in("uncann.mx", "norm:rms_norm"),
        gradient=Gradient(("x", "gamma"), _save, _rms_norm_gradient),
        splits=by_tokens(1, "gamma"),
    )
)

add_rms_norm_raw: Operator = Operator(
    Definition(
        name="add_rms_norm",
        tensors="Tensor x, Tensor residual, Tensor gamma",
        options="float eps",
        outputs=["out.y", "out.residual", "out.rstd"],
        plan=plan_add_rms_norm,
        reference=reference.add_rms_norm,
        kernels=kernels_in("uncann.mx", "norm:add_rms_norm"),
        in_place={"out.residual": ("x", "residual")},
        gradient=Gradient(("x", "residual", "gamma"), _save, _add_rms_norm_gradient),
        splits=by_tokens(1, "gamma"),
    )
)


def rms_norm(x: Tensor, gamma: Tensor, *, eps: float = 1e-6, out: RMSNormResult | None = None) -> RMSNormResult:
    """`y = x * rstd * gamma`, with `rstd = 1 / sqrt(mean(x^2) + eps)` over the last dimension.

    Computed in float32 and rounded once to the dtype of `x`. `y` has a gradient for `x` and `gamma`.

    Args:
        x: `[..., N]`, bfloat16, float16 or float32.
        gamma: `[N]`, of any of those dtypes.
        out: An earlier result, to refill and return.

    Returns:
        `y`, like `x`, and `rstd`, float32 `[..., 1]`.
    """
    given = None if out is None else check_fields("out", out, RMSNormResult)
    results = rms_norm_raw((x, gamma), (eps,), given)
    return given or RMSNormResult(*results)


def add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, *, eps: float = 1e-6, out: AddRMSNormResult | None = None
) -> AddRMSNormResult:
    """`rms_norm` of `x + residual`, which is normalised as float32, before it is rounded.

    `residual` has the shape and dtype of `x`. `out.residual` may be exactly `x` or `residual`.

    Returns:
        `y`; `residual`, the sum in the dtype of `x`; and `rstd`. The first two have gradients.
    """
    given = None if out is None else check_fields("out", out, AddRMSNormResult)
    results = add_rms_norm_raw((x, residual, gamma), (eps,), given)
    return given or AddRMSNormResult(*results)

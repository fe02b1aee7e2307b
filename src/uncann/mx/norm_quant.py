"""`add_rms_norm_mx_quant` and `rms_norm_mx_quant`."""

from typing import Any, NamedTuple

from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import FormatName, Rounding, ScaleRule, plan_codes
from uncann.mx.norm import plan_add_rms_norm, plan_rms_norm
from uncann.mx.rotate import check_rotation
from uncann.mx.tensor import MXTensor, unwrap, wrap
from uncann.runtime.checks import FLOATS, check_fields, check_tensor
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.splits import by_tokens


class RMSNormMXQuantResult(NamedTuple):
    y: MXTensor
    rstd: Tensor


class AddRMSNormMXQuantResult(NamedTuple):
    y: MXTensor
    residual: Tensor
    rstd: Tensor


def _plan_y(x: Tensor, beta: Tensor | None, fmt: str, scale_rule: str, rounding: str, rotate: bool) -> list[Spec]:
    if beta is not None:
        check_tensor("beta", beta, FLOATS, x.shape[-1:], x.device)
    check_rotation("x", x.shape, rotate)
    return plan_codes("x", x.shape, -1, fmt, scale_rule, rounding)


def _plan(x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float, *quantizer: Any) -> list[Spec]:
    _, rstd = plan_rms_norm(x, gamma, eps)
    return [*_plan_y(x, beta, *quantizer), rstd]


def _plan_add(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor | None, eps: float, *quantizer: Any
) -> list[Spec]:
    _, total, rstd = plan_add_rms_norm(x, residual, gamma, eps)
    return [total, *_plan_y(x, beta, *quantizer), rstd]


def _reference_add(*args: Any) -> tuple[Tensor, ...]:
    codes, scales, total, rstd = reference.add_rms_norm_mx_quant(*args)
    return total, codes, scales, rstd


def _mark(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Tell autograd that only the sum has a gradient, and only if one of its terms needs one."""
    total, codes, scales, rstd = output
    needed = any(add_rms_norm_mx_quant_raw.definition.needs_gradient(ctx, name) for name in ("x", "residual"))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(codes, scales, rstd, *([] if needed else [total]))


def _gradient(ctx: Any, grad_residual: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return add_rms_norm_mx_quant_raw.definition.gradients(x=grad_residual, residual=grad_residual)


_OPTIONS = "float eps, str fmt, str scale_rule, str rounding"

rms_norm_mx_quant_raw = Operator(
    Definition(
        name="rms_norm_mx_quant",
        tensors="Tensor x, Tensor gamma, Tensor? beta",
        options=_OPTIONS,
        flags=["rotate"],
        outputs=["out.y.codes", "out.y.scales", "out.rstd"],
        plan=_plan,
        reference=reference.rms_norm_mx_quant,
        kernels=kernels_in("uncann.mx", "norm:rms_norm_mx_quant"),
        splits=by_tokens(1, "gamma", "beta"),
    )
)

add_rms_norm_mx_quant_raw: Operator = Operator(
    Definition(
        name="add_rms_norm_mx_quant",
        tensors="Tensor x, Tensor residual, Tensor gamma, Tensor? beta",
        options=_OPTIONS,
        flags=["rotate"],
        # The residual is first because `opcheck` adds the outputs up in place, and so must meet a float first.
        outputs=["out.residual", "out.y.codes", "out.y.scales", "out.rstd"],
        plan=_plan_add,
        reference=_reference_add,
        kernels=kernels_in("uncann.mx", "norm:add_rms_norm_mx_quant"),
        in_place={"out.residual": ("x", "residual")},
        gradient=Gradient(("x", "residual"), _mark, _gradient),
        splits=by_tokens(1, "gamma", "beta"),
    )
)


def _absent_if_empty(beta: Tensor | None) -> Tensor | None:
    return None if beta is None or (isinstance(beta, Tensor) and beta.numel() == 0) else beta


def rms_norm_mx_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    *,
    eps: float = 1e-6,
    fmt: FormatName = "e4m3",
    scale_rule: ScaleRule = "floor",
    rounding: Rounding = "rint",
    rotate: bool = False,
    out: RMSNormMXQuantResult | None = None,
) -> RMSNormMXQuantResult:
    """`add_rms_norm_mx_quant` without a residual. Neither result carries a gradient."""
    tensors, options = (x, gamma, _absent_if_empty(beta)), (eps, fmt, scale_rule, rounding, rotate)
    if out is None:
        codes, scales, rstd = rms_norm_mx_quant_raw(tensors, options)
        return RMSNormMXQuantResult(wrap(codes, scales, fmt), rstd)
    out = check_fields("out", out, RMSNormMXQuantResult)
    rms_norm_mx_quant_raw(tensors, options, (*unwrap("out.y", out.y, fmt), out.rstd))
    return out


def add_rms_norm_mx_quant(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    *,
    eps: float = 1e-6,
    fmt: FormatName = "e4m3",
    scale_rule: ScaleRule = "floor",
    rounding: Rounding = "rint",
    rotate: bool = False,
    out: AddRMSNormMXQuantResult | None = None,
) -> AddRMSNormMXQuantResult:
    """Add, normalise and quantise over the last dimension, in one pass over memory. In float32:

        s    = x + residual
        rstd = 1 / sqrt(mean(s^2) + eps)
        y    = mx_quantize((s * rstd * gamma + beta).to(x.dtype), fmt, ...)

    A NaN gives every block of its row the scale 255. An Inf makes `rstd` 0, and gives 255 to its own block only.

    Args:
        x: `[..., N]`, bfloat16, float16 or float32.
        residual: A tensor with the shape and dtype of `x`.
        gamma: `[N]`, of any of the three dtypes.
        beta: `[N]`, like `gamma`. None, or an empty tensor, adds nothing.
        fmt, scale_rule, rounding, rotate: As in `mx_quantize`. Only `y` is rotated.
        out: An earlier result, to refill and return. `out.residual` may be exactly `x` or `residual`.

    Returns:
        `y`; `residual`, which is `s` in the dtype of `x` and alone has a gradient; and `rstd`, float32 `[..., 1]`.
    """
    tensors, options = (x, residual, gamma, _absent_if_empty(beta)), (eps, fmt, scale_rule, rounding, rotate)
    if out is None:
        total, codes, scales, rstd = add_rms_norm_mx_quant_raw(tensors, options)
        return AddRMSNormMXQuantResult(wrap(codes, scales, fmt), total, rstd)
    out = check_fields("out", out, AddRMSNormMXQuantResult)
    add_rms_norm_mx_quant_raw(tensors, options, (out.residual, *unwrap("out.y", out.y, fmt), out.rstd))
    return out

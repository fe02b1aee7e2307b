"""`mhc_step`, with its gradient."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.mhc import reference
from uncann.mhc.post import POST_TENSORS, post_gradients
from uncann.mhc.pre_backward import pre_gradients
from uncann.mhc.shapes import check_options, check_parameters, check_post, collapsed, like, needs_gradient, per_token
from uncann.mx.formats import FormatName, Rounding, ScaleRule, plan_codes
from uncann.mx.norm import rms_norm_gradients
from uncann.mx.tensor import unwrap, wrap
from uncann.runtime.checks import FLOATS, check_fields, check_tensor
from uncann.runtime.definition import Definition, Gradient, Spec, kernels_in
from uncann.runtime.operator import Operator
from uncann.runtime.splits import by_tokens


class MHCStepResult(NamedTuple):
    streams: Tensor
    y: Any
    """A tensor, or with `fmt` an `MXTensor`."""
    h_post: Tensor
    h_res: Tensor


_INPUTS = ("x", "h_res", "h_out", "h_post", "phi", "alpha", "bias", "gamma")
_OPTIONS = ("iters", "hc_eps", "norm_eps", "eps")


def _plan(
    x: Tensor,
    h_res: Tensor | None,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    eps: float,
    *quantizer: Any,
) -> dict[str, Spec]:
    """Describe every output that some form has. `quantizer` is fmt, scale_rule and rounding, or nothing."""
    check_post(x, h_res, h_out, h_post)
    check_parameters(x, phi, alpha, bias)
    check_tensor("gamma", gamma, FLOATS, x.shape[-1:], x.device)
    check_options(iters, hc_eps=hc_eps, norm_eps=norm_eps, eps=eps)
    n, row, scalar = x.shape[-2], collapsed(x), per_token(x, 1)
    specs = {"streams": like(x), "y": row, "h_post": per_token(x, n), "h_res": per_token(x, n, n)}
    if quantizer:
        specs["y.codes"], specs["y.scales"] = plan_codes("x", row.shape, -1, *quantizer)
    return specs | {"hc_before_norm": per_token(x, phi.shape[0]), "inv_rms": scalar, "h_in": row, "rstd": scalar}


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, iters, hc_eps, norm_eps, eps = inputs
    streams, _y, _h_post, _h_res, *for_backward = output
    ctx.save_for_backward(*tensors, streams, *for_backward)
    ctx.options = (iters, hc_eps, norm_eps, eps)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*for_backward)


def _gradient(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    x, h_res, h_out, h_post, phi, alpha, bias, gamma, streams, *saved = ctx.saved_tensors
    inputs, (iters, hc_eps, norm_eps, eps) = (x, h_res, h_out, h_post, phi, alpha, bias, gamma), ctx.options
    if torch.is_grad_enabled():  # `create_graph=True`, for which the saved h_in would pass for a constant
        *_, m, r, h_in, rstd = _training.definition.reference(*inputs, *ctx.options)
    else:
        *_, m, r, h_in, rstd = saved or _training(inputs, ctx.options)
    grad_streams, grad_y, grad_post, grad_res, *_ = grads
    grad_h_in, grad_gamma = (
        (None, None) if grad_y is None else rms_norm_gradients(h_in, None, gamma, rstd, eps, grad_y, None)
    )
    gradients = pre_gradients(
        x=streams,
        phi=phi,
        alpha=alpha,
        bias=bias,
        m=m,
        r=r,
        grad_h_in=grad_h_in,
        grad_h_post=grad_post,
        grad_h_res=grad_res,
        carried=grad_streams,
        iters=iters,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        with_phi=ctx.needs_input_grad[_INPUTS.index("phi")],
    )
    gradients |= post_gradients(x, h_res, h_out, h_post, gradients["x"]) | {"gamma": grad_gamma}
    return tuple(map(gradients.get, _INPUTS + _OPTIONS))


def _define(name: str, outputs: Sequence[str], options: str = "", gradient: Gradient | None = None) -> Operator:
    """Define the form of the step that has these outputs, and these options after the usual ones."""
    pick = itemgetter(*outputs)
    return Operator(
        Definition(
            name=name,
            tensors=f"{POST_TENSORS}, Tensor phi, Tensor alpha, Tensor bias, Tensor gamma",
            options=f"int iters, float hc_eps, float norm_eps, float eps{options}",
            outputs=[f"out.{output}" for output in outputs],
            plan=lambda *args: pick(_plan(*args)),
            reference=lambda *args: pick(reference.step(*args)),
            kernels=kernels_in("uncann.mhc", f"step:{name}"),
            in_place={"out.streams": ("x",), "out.h_post": ("h_post",), "out.h_res": ("h_res",)},
            gradient=gradient,
            splits=by_tokens(2, "phi", "alpha", "bias", "gamma"),
        )
    )


_GRADIENT = Gradient(_INPUTS, _save, _gradient)
_plain = _define("mhc_step", MHCStepResult._fields, gradient=_GRADIENT)
_training = _define(
    "mhc_step_training", (*MHCStepResult._fields, "hc_before_norm", "inv_rms", "h_in", "rstd"), gradient=_GRADIENT
)
_quantised = _define(
    "mhc_step_mx_quant",
    ("streams", "y.codes", "y.scales", "h_post", "h_res"),
    ", str fmt, str scale_rule, str rounding",
)


def mhc_step(
    x: Tensor,
    h_res: Tensor | None,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor,
    *,
    iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    fmt: FormatName | None = None,
    scale_rule: ScaleRule = "floor",
    rounding: Rounding = "rint",
    out: MHCStepResult | None = None,
) -> MHCStepResult:
    """From one sublayer's output to the next one's input, reading the streams from memory once. The bytes are those of

        streams             = mhc_post(x, h_res, h_out, h_post)
        h_in, h_post, h_res = mhc_pre_sinkhorn(streams, phi, alpha, bias, iters=iters, hc_eps=hc_eps, norm_eps=norm_eps)
        y                   = rms_norm(h_in, gamma, eps=eps).y

    Args:
        fmt, scale_rule, rounding: With `fmt`, `y` is the `MXTensor` of `rms_norm_mx_quant`, and no result has a
        gradient.
        out: An earlier result, to refill and return. `out.streams` may be exactly `x`, and `out.h_post` and `out.h_res`
            exactly the arguments of those names, so one result can serve a whole model.

    Returns:
        `streams`, `y`, and the next `h_post` and `h_res`.
    """
    tensors, options = (x, h_res, h_out, h_post, phi, alpha, bias, gamma), (iters, hc_eps, norm_eps, eps)
    out = None if out is None else check_fields("out", out, MHCStepResult)
    if fmt is None:
        for name, value, default in (("scale_rule", scale_rule, "floor"), ("rounding", rounding, "rint")):
            if value != default:
                raise ValueError(f"{name} must come with fmt, got {value!r} and fmt=None")
        form = _training if out is None and needs_gradient(*tensors) else _plain
        streams, y, next_post, next_res, *_ = form(tensors, options, out)
        return out or MHCStepResult(streams, y, next_post, next_res)
    if out is not None:
        given = (out.streams, *unwrap("out.y", out.y, fmt), out.h_post, out.h_res)
        _quantised(tensors, (*options, fmt, scale_rule, rounding), given)
        return out
    streams, codes, scales, *coefficients = _quantised(tensors, (*options, fmt, scale_rule, rounding))
    return MHCStepResult(streams, wrap(codes, scales, fmt), *coefficients)

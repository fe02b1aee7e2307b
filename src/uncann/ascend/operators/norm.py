"""`npu_rms_norm` and `npu_add_rms_norm`, and their forms that end in the MX quantiser."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.operators.mx import MX_CHIPS, allocate, allocate_fake, check_devices
from uncann.ascend.operators.registry import register
from uncann.ascend.rules import check_given, choose_dtype
from uncann.ascend.rules import norm as rules
from uncann.ascend.rules.mx import MX_FORMATS, Quantizer, quantized_specs
from uncann.ascend.status import INVALID, Refusal
from uncann.mx import paired
from uncann.mx.formats import Rounding
from uncann.mx.norm import AddRMSNormResult, RMSNormResult, add_rms_norm, rms_norm, rms_norm_gradients
from uncann.mx.norm_quant import AddRMSNormMXQuantResult, RMSNormMXQuantResult, add_rms_norm_mx_quant, rms_norm_mx_quant
from uncann.runtime.definition import Spec

_EPSILON = 1e-6


def _as_rows(gamma: Tensor, *tensors: Tensor) -> list[Tensor]:
    """With the dimensions that `gamma` spans joined into one. Contiguous tensors give views."""
    return [tensor.flatten(-gamma.ndim) for tensor in tensors]


def _plan_norm(x: Tensor, gamma: Tensor, epsilon: float = _EPSILON) -> list[Spec]:
    check_given(self=x, gamma=gamma)
    check_devices(self=x, gamma=gamma)
    return rules.plan_rms_norm(x, gamma)


def _norm(x: Tensor, gamma: Tensor, epsilon: float = _EPSILON) -> tuple[Tensor, ...]:
    results = allocate(x, _plan_norm(x, gamma))
    rms_norm(*_as_rows(gamma, x, gamma), eps=epsilon, out=RMSNormResult(*_as_rows(gamma, *results)))
    return results


class _Norm(torch.autograd.Function):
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


register(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    _norm,
    lambda x, *rest: allocate_fake(x, _plan_norm(x, *rest)),
    autograd=lambda x, gamma, epsilon=_EPSILON: _Norm.apply(x, gamma, epsilon),
)


def _plan_add_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = _EPSILON) -> list[Spec]:
    check_given(x1=x1, x2=x2, gamma=gamma)
    check_devices(x1=x1, x2=x2, gamma=gamma)
    return rules.plan_add_rms_norm(x1, x2, gamma)


def _add_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = _EPSILON) -> tuple[Tensor, ...]:
    results = allocate(x1, _plan_add_norm(x1, x2, gamma))
    x1, x2, gamma, y, rstd, total = _as_rows(gamma, x1, x2, gamma, *results)
    if settings.chip() == settings.ASCEND_910B:
        # It rounds three times: the sum, the sum times rstd, and that times gamma.
        rms_norm(torch.add(x1, x2, out=total), torch.ones_like(gamma), eps=epsilon, out=RMSNormResult(y, rstd))
        y.mul_(gamma)
    else:
        add_rms_norm(x1, x2, gamma, eps=epsilon, out=AddRMSNormResult(y, total, rstd))
    return results


register(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    _add_norm,
    lambda x1, *rest: allocate_fake(x1, _plan_add_norm(x1, *rest)),
    note="The 910B normalises the rounded sum, and rounds again before `gamma`",
)


def _plan_fused(
    tensors: Sequence[Tensor],
    beta: Tensor | None = None,
    epsilon: float = _EPSILON,
    scale_alg: int = 0,
    round_mode: Rounding = "rint",
    dst_type: int = 296,
) -> tuple[Quantizer, list[Spec]]:
    """`tensors` are (x, gamma) or (x1, x2, gamma). The outputs are y, x_out if there is an x2, mxscale and rstd."""
    named = dict(zip(("x", "gamma") if len(tensors) == 2 else ("x1", "x2", "gamma"), tensors, strict=True))
    check_given(**named)
    check_devices(**named, beta=beta)
    name, x, x2 = next(iter(named)), tensors[0], named.get("x2")
    if not rules.has_no_rows(x):
        rules.check_fused_inputs(name, x, x2, named["gamma"], beta)
    quantizer = Quantizer(choose_dtype("dst_type", dst_type, MX_FORMATS), round_mode, scale_alg)
    if not rules.has_no_rows(x):
        rules.check_fused_options(name, x, quantizer)
    y, mxscale = quantized_specs(x.shape, quantizer.fmt)
    return quantizer, [y, *([] if x2 is None else [Spec(x.shape, x.dtype)]), mxscale, rules.rstd_spec(x.shape)]


def _fused(*tensors: Tensor, beta: Tensor | None = None, epsilon: float = _EPSILON, **given: Any) -> tuple[Tensor, ...]:
    quantizer, specs = _plan_fused(tensors, beta, **given)
    y, *x_out, mxscale, rstd = results = allocate(tensors[0], specs)
    if rules.has_no_rows(y):
        return results
    q = paired.as_output(y, mxscale, quantizer.fmt)
    options: dict[str, Any] = {"fmt": q.fmt, "scale_rule": quantizer.scale_rule, "rounding": quantizer.round_mode}
    x, gamma = tensors[0], tensors[-1]
    if x_out:
        out = AddRMSNormMXQuantResult(q, x_out[0], rstd)
        add_rms_norm_mx_quant(x, tensors[1], gamma, beta, eps=epsilon, out=out, **options)
    else:
        rms_norm_mx_quant(x, gamma, beta, eps=epsilon, out=RMSNormMXQuantResult(q, rstd), **options)
    return results


def _fused_fake(*tensors: Tensor, **given: Any) -> tuple[Tensor, ...]:
    return allocate_fake(tensors[0], _plan_fused(tensors, **given)[1])


def _wants_rstd(tensors: Sequence[Tensor]) -> bool:
    flags = [tensor.requires_grad for tensor in tensors[:-1] if tensor is not None]
    if len(set(flags)) > 1:
        raise Refusal(INVALID, f"x1 and x2 must agree in requires_grad, got {flags[0]} and {flags[1]}")
    return any(flags)


def _hiding_rstd(function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """The vendor returns an empty rstd unless the input requires a gradient."""

    def kernel(*tensors: Tensor, **given: Any) -> tuple[Tensor, ...]:
        wanted = _wants_rstd(tensors)
        *others, rstd = function(*tensors, **given)
        return *others, rstd if wanted else rstd.new_empty(0)

    return kernel


def _public_fake(*tensors: Tensor, **given: Any) -> tuple[Tensor, ...]:
    """The vendor's fake kernel always reports a full rstd, and its tests assert that.

    A compiler, whose fake tensors have a shape environment, must be told the truth: it checks what the kernel returns.
    """
    compiling = getattr(getattr(tensors[0], "fake_mode", None), "shape_env", None) is not None
    return (_hiding_rstd(_fused_fake) if compiling else _fused_fake)(*tensors, **given)


def _register_fused(name: str, tensors: str, results: str) -> None:
    options = 'Tensor? beta=None, float epsilon=1e-06, int scale_alg=0, str round_mode="rint", int dst_type=296'
    signature = f"({tensors}, *, {options}) -> ({results})"
    # Tensors lose `requires_grad` inside a compiled graph, so a call that wants rstd is traced as this twin.
    twin = f"_{name}_with_rstd"

    def choose(*tensors: Tensor, **given: Any) -> tuple[Tensor, ...]:
        operator = getattr(torch.ops.npu, twin if _wants_rstd(tensors) else name).default
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*tensors, **given)

    register(
        name + signature, _hiding_rstd(_fused), _public_fake, chips=MX_CHIPS, autograd=choose, differentiable=False
    )
    register(twin + signature, _fused, _fused_fake, chips=MX_CHIPS)


_register_fused("npu_rms_norm_dynamic_mx_quant", "Tensor x, Tensor gamma", "Tensor, Tensor, Tensor")
_register_fused(
    "npu_add_rms_norm_dynamic_mx_quant", "Tensor x1, Tensor x2, Tensor gamma", "Tensor, Tensor, Tensor, Tensor"
)

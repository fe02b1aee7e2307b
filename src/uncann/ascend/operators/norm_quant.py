"""`npu_rms_norm_dynamic_mx_quant` and `npu_add_rms_norm_dynamic_mx_quant`.

The vendor returns an empty rstd unless the input requires a gradient. Tensors lose `requires_grad` inside a compiled
graph, so each operator has a twin that always returns it, and a call that wants rstd is traced as that.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from uncann.ascend.operators.adapter import Arguments, allocate, define
from uncann.ascend.rules import check_given, like
from uncann.ascend.rules import norm as rules
from uncann.ascend.rules.mx import Quantizer, quantized_specs
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, Refusal
from uncann.mx import paired
from uncann.mx.norm_quant import AddRMSNormMXQuantResult, RMSNormMXQuantResult, add_rms_norm_mx_quant, rms_norm_mx_quant
from uncann.runtime.definition import Spec

_OPTIONS = 'Tensor? beta=None, float epsilon=1e-06, int scale_alg=0, str round_mode="rint", int dst_type=296'


def _inputs(a: Arguments) -> dict[str, Tensor]:
    return {"x1": a.x1, "x2": a.x2} if hasattr(a, "x2") else {"x": a.x}


def _wants_rstd(*inputs: Tensor) -> bool:
    flags = [tensor.requires_grad for tensor in inputs if tensor is not None]
    if len(set(flags)) > 1:
        raise Refusal(INVALID, f"x1 and x2 must agree in requires_grad, got {flags[0]} and {flags[1]}")
    return any(flags)


def _plan_twin(a: Arguments) -> list[Spec]:
    """y, x_out if there is an x2, mxscale and rstd."""
    check_given(**(inputs := _inputs(a)), gamma=a.gamma)
    (name, x), x2 = next(iter(inputs.items())), inputs.get("x2")
    if not rules.has_no_rows(x):
        rules.check_fused_inputs(name, x, x2, a.gamma, a.beta)
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    if not rules.has_no_rows(x):
        rules.check_fused_options(name, x, quantizer)
    y, mxscale = quantized_specs(x.shape, quantizer.fmt)
    return [y, *([] if x2 is None else [like(x)]), mxscale, rules.rstd_spec(x.shape)]


def _plan(a: Arguments) -> list[Spec]:
    """The vendor's fake kernel always reports a full rstd, and its tests assert that.

    A compiler, whose fake tensors have a shape environment, must be told the truth: it checks what the kernel returns.
    """
    *others, rstd = _plan_twin(a)
    x, *x2 = _inputs(a).values()
    as_the_vendors_fake = x.fake_mode.shape_env is None if isinstance(x, FakeTensor) else x.is_meta
    return [*others, rstd if as_the_vendors_fake or _wants_rstd(x, *x2) else Spec((0,), rstd.dtype)]


def _run(a: Arguments) -> list[Tensor]:
    x, *x2 = _inputs(a).values()
    y, *x_out, mxscale, rstd = results = allocate(x, a.specs)
    if rules.has_no_rows(x):
        return results
    if not rstd.numel():
        (rstd,) = allocate(x, [rules.rstd_spec(x.shape)])
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    q = paired.as_output(y, mxscale, quantizer.fmt)
    options: dict[str, Any] = dict(eps=a.epsilon, fmt=q.fmt, scale_rule=quantizer.scale_rule, rounding=a.round_mode)
    if x2:
        add_rms_norm_mx_quant(x, x2[0], a.gamma, a.beta, out=AddRMSNormMXQuantResult(q, x_out[0], rstd), **options)
    else:
        rms_norm_mx_quant(x, a.gamma, a.beta, out=RMSNormMXQuantResult(q, rstd), **options)
    return results


def _define(name: str, inputs: str, results: str) -> None:
    signature, twin = f"({inputs}, Tensor gamma, *, {_OPTIONS}) -> ({results})", f"_{name}_with_rstd"

    def choose(*tensors: Tensor, **given: Any) -> tuple[Tensor, ...]:
        operator = getattr(torch.ops.npu, twin if _wants_rstd(*tensors[:-1]) else name).default
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*tensors, **given)

    define(name + signature, _plan, _run, chips=ONLY_950, autograd=choose, differentiable=False)
    define(twin + signature, _plan_twin, _run, chips=ONLY_950)


_define("npu_rms_norm_dynamic_mx_quant", "Tensor x", "Tensor, Tensor, Tensor")
_define("npu_add_rms_norm_dynamic_mx_quant", "Tensor x1, Tensor x2", "Tensor, Tensor, Tensor, Tensor")

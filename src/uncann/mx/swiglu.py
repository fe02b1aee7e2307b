"""`swiglu_mx_quant`."""

from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import FormatName, Rounding, ScaleRule, plan_codes
from uncann.mx.rotate import check_rotation
from uncann.mx.splits import between_blocks
from uncann.mx.tensor import MXTensor, unwrap, wrap
from uncann.runtime.checks import FLOATS, check_tensor
from uncann.runtime.definition import Definition, Spec, kernels_in
from uncann.runtime.operator import Operator


def _plan(gate: Tensor, up: Tensor, fmt: str, scale_rule: str, rounding: str, rotate: bool) -> list[Spec]:
    check_tensor("gate", gate, FLOATS)
    check_tensor("up", up, (gate.dtype,), gate.shape, gate.device)
    check_rotation("gate", gate.shape, rotate)
    return plan_codes("gate", gate.shape, -1, fmt, scale_rule, rounding)


swiglu_mx_quant_raw = Operator(
    Definition(
        name="swiglu_mx_quant",
        tensors="Tensor gate, Tensor up",
        options="str fmt, str scale_rule, str rounding",
        flags=["rotate"],
        outputs=["out.codes", "out.scales"],
        plan=_plan,
        reference=reference.swiglu_mx_quant,
        kernels=kernels_in("uncann.mx", "swiglu:swiglu_mx_quant"),
        splits=lambda gate, up, fmt, *_: between_blocks(gate.shape, fmt),
    )
)


def swiglu_mx_quant(
    gate: Tensor,
    up: Tensor,
    *,
    fmt: FormatName = "e4m3",
    scale_rule: ScaleRule = "floor",
    rounding: Rounding = "rint",
    rotate: bool = False,
    out: MXTensor | None = None,
) -> MXTensor:
    """`mx_quantize` of `silu(gate) * up`, which is computed in float32 and rounded once to the inputs' dtype.

    `gate` and `up` have one shape and dtype, and may be the two halves of one tensor. The result carries no gradient.
    The options are those of `mx_quantize`.
    """
    given = None if out is None else unwrap("out", out, fmt)
    codes, scales = swiglu_mx_quant_raw((gate, up), (fmt, scale_rule, rounding, rotate), given)
    return wrap(codes, scales, fmt) if out is None else out

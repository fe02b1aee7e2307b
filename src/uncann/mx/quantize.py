"""`mx_quantize`."""

from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import FormatName, Rounding, ScaleRule, plan_codes
from uncann.mx.rotate import check_rotation
from uncann.mx.splits import between_blocks
from uncann.mx.tensor import MXTensor, unwrap, wrap
from uncann.runtime.checks import FLOATS, check_axis, check_tensor
from uncann.runtime.definition import Definition, Spec, kernels_in
from uncann.runtime.operator import Operator


def _plan(x: Tensor, fmt: str, scale_rule: str, rounding: str, axis: int, rotate: bool) -> list[Spec]:
    check_tensor("x", x, FLOATS)
    specs = plan_codes("x", x.shape, check_axis("axis", axis, x.ndim), fmt, scale_rule, rounding)
    check_rotation("x", x.shape, rotate, axis)
    return specs


mx_quantize_raw = Operator(
    Definition(
        name="mx_quantize",
        tensors="Tensor x",
        options="str fmt, str scale_rule, str rounding, int axis",
        flags=["rotate"],
        outputs=["out.codes", "out.scales"],
        plan=_plan,
        reference=reference.mx_quantize,
        kernels=kernels_in("uncann.mx", "quantize:mx_quantize"),
        splits=lambda x, fmt, scale_rule, rounding, axis, _: between_blocks(x.shape, fmt, axis),
    )
)


def mx_quantize(
    x: Tensor,
    fmt: FormatName = "e4m3",
    *,
    scale_rule: ScaleRule = "floor",
    rounding: Rounding = "rint",
    axis: int = -1,
    rotate: bool = False,
    out: MXTensor | None = None,
) -> MXTensor:
    """Quantise `x` in blocks of 32 along `axis`, each with a power-of-two scale. The last block may be short.

    A block with a NaN or an Inf gets the scale 255 and codes of 0; a block of zeros gets the scale 0. Values saturate,
    and keep their sign when they round to zero. The result carries no gradient.

    Args:
        x: bfloat16, float16 or float32. For FP4, its last dimension must be even.
        fmt: "e4m3" or "e5m2" (FP8), "e2m1" or "e1m2" (FP4).
        scale_rule: How a block's largest magnitude sets its scale: "floor" (OCP), "rceil" (cuBLAS) or "even" (torchao).
        rounding: "rint" (ties to even) or, for FP4, "round" (ties away from zero) or "floor" (toward minus infinity).
        rotate: Quantise `mx_rotate(x)`, with its blocks along `axis`, all of which must be whole. The result holds
            the rotated values, and does not record that it does.
        out: An earlier result, to refill and return.
    """
    given = None if out is None else unwrap("out", out, fmt, axis)
    codes, scales = mx_quantize_raw((x,), (fmt, scale_rule, rounding, axis, rotate), given)
    return wrap(codes, scales, fmt, axis) if out is None else out

"""The modes that only the vendor's operators have. Private, and unchecked: `uncann.ascend` checks the arguments.

The quantisers return uint8 codes and scales, as the reference does.
"""

import torch
from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import BLOCK, FORMATS, NAN_SCALE, FormatName, Rounding, ScaleRule
from uncann.mx.quantize import mx_quantize
from uncann.mx.swiglu import swiglu_mx_quant, swiglu_mx_quant_raw


def _float32(value: float, like: Tensor) -> Tensor:
    """A number as a float32 tensor.

    Unlike a Python number, which some operators refuse if it overflows, this rounds to Inf.
    """
    return torch.tensor(value, dtype=torch.float64).to(like.device, torch.float32)


def _has_zero(scales: Tensor) -> bool:
    # NumPy stays on this thread. For so few bytes, waking PyTorch's costs more than the search.
    return not (scales.numpy() if scales.is_cpu else scales).all()


def _holds_tiny(x: Tensor, bound: float) -> bool:
    """Whether any value but 0 is below `bound` in magnitude."""
    size = x.abs()
    return bool(((size > 0) & (size < bound)).any())


def quantize_with_least_amax(x: Tensor, fmt: str, axis: int, size: int, least: float) -> tuple[Tensor, Tensor]:
    """FP8 under "rceil", where any amax but 0 counts as at least `least`."""

    def rule(amax: Tensor) -> tuple[Tensor, Tensor]:
        raised = torch.where(amax == 0, 0, amax.maximum(_float32(least, x)))
        scales = reference.scale_bytes(raised, FORMATS[fmt], "rceil")
        return scales, scales == NAN_SCALE  # which only an infinite bound gives

    return reference.quantize_blocks(x, FORMATS[fmt], "rint", axis, size, rule)


def quantize_up_to(
    x: Tensor, rounding: Rounding, axis: int, limit: float, fmt: FormatName = "e2m1"
) -> tuple[Tensor, Tensor]:
    """FP4 under the vendor's rule 2: the least scale that brings amax down to `limit`.

    That is from the format's largest value to twice as much.
    """
    element = FORMATS[fmt]
    if fmt == "e2m1" and limit == element.largest and x.dtype == torch.bfloat16:
        # That is "rceil", except that this rule makes zeros of a block of scale 0, whose amax is below 2^-124.
        q = mx_quantize(x, "e2m1", scale_rule="rceil", rounding=rounding, axis=axis)
        if not (_has_zero(q.scales) and _holds_tiny(x, 2.0**-124)):
            return q.codes, q.scales

    def by_significand(amax: Tensor) -> tuple[Tensor, Tensor]:
        # amax is seen as bfloat16: float16 is rounded to it, and float32 is cut to its 7 bits of fraction.
        exponent, fraction = reference.fields(amax.bfloat16().float() if x.dtype == torch.float16 else amax)
        significand = 1 + fraction // 2**16 / 2**7
        scales = (exponent + (significand > limit / 2**element.emax) - element.emax).clamp(min=0)
        return scales, (scales == 0) | (scales == NAN_SCALE)

    def by_quotient(amax: Tensor) -> tuple[Tensor, Tensor]:
        exponent, fraction = reference.fields(amax * _float32(1 / limit, x))
        return exponent + ((exponent > 0) & (exponent < 254) & (fraction > 0)), amax == 0

    rule = by_significand if limit in (6, 7, 1.875) else by_quotient
    return reference.quantize_blocks(x, element, rounding, axis, BLOCK, rule)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, bias: float) -> Tensor:
    """gpt-oss's activation, computed in float32 and rounded once."""
    most = _float32(limit, gate)
    return reference.swiglu(gate.float().minimum(most), up.float().clamp(-most, most) + bias, alpha).to(gate.dtype)


def _quantize_keeping_tiny_blocks(y: Tensor, fmt: str, rounding: str, axis: int) -> tuple[Tensor, Tensor]:
    """Quantise under the "floor" of the vendor's SwiGLU: a block of scale 0 is zeroed only if amax is subnormal."""

    def rule(amax: Tensor) -> tuple[Tensor, Tensor]:
        return reference.scale_bytes(amax, FORMATS[fmt], "floor"), amax < torch.finfo(torch.float32).tiny

    return reference.quantize_blocks(y, FORMATS[fmt], rounding, axis, BLOCK, rule)


def _may_have_lost_blocks(dtype: torch.dtype, scale_rule: str, scales: Tensor) -> bool:
    """Whether the two kinds of "floor" can differ. In float16, only a block of zeros has the scale 0."""
    return scale_rule == "floor" and dtype == torch.bfloat16 and _has_zero(scales)


def quantize_activation(
    y: Tensor, fmt: FormatName, scale_rule: ScaleRule, rounding: Rounding, axis: int
) -> tuple[Tensor, Tensor]:
    """`mx_quantize`, as the vendor's SwiGLU has it."""
    q = mx_quantize(y, fmt, scale_rule=scale_rule, rounding=rounding, axis=axis)
    if _may_have_lost_blocks(y.dtype, scale_rule, q.scales) and _holds_tiny(y, 2.0 ** (FORMATS[fmt].emax - 126)):
        return _quantize_keeping_tiny_blocks(y, fmt, rounding, axis)
    return q.codes.view(torch.uint8), q.scales


def swiglu_into(
    codes: Tensor, scales: Tensor, gate: Tensor, up: Tensor, options: tuple[FormatName, ScaleRule, Rounding]
) -> None:
    """`swiglu_mx_quant`, as the vendor has it. Only rows with a tiny block, which real data lacks, leave the kernel."""
    swiglu_mx_quant_raw.fill((gate, up), options, (codes, scales))
    fmt, scale_rule, rounding = options
    if not _may_have_lost_blocks(gate.dtype, scale_rule, scales):
        return
    lost = scales == 0
    if gate.shape[-1] % 2 == 0:
        # Blocks of zeros are common, as padding. E1M2's scale byte is amax's exponent field, which rules them out.
        lost &= swiglu_mx_quant(gate, up, fmt="e1m2").scales > 0
    rows = lost.any(-1)
    if rows.any():
        y = reference.swiglu(gate[rows], up[rows]).to(gate.dtype)
        codes[rows], scales[rows] = _quantize_keeping_tiny_blocks(y, fmt, rounding, -1)

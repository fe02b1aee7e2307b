"""`npu_dynamic_quant` and `npu_quantize`: one float scale for each row, or for each index of an axis."""

import torch
from torch import Tensor

from uncann.ascend.operators.adapter import Arguments, define
from uncann.ascend.rules import check_unused, refuse_missing
from uncann.ascend.rules import quantize as rules
from uncann.runtime.definition import Spec

_RANGES = {
    "int4": (-8, 7),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int32": (-(2**31), 2**31 - 1),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
}


def saturate(values: Tensor, kind: str) -> Tensor:
    """Round float32 `values`, which are overwritten, to the nearest of this type, ties to even.

    As an integer, NaN becomes 0. int4 comes as int8.
    """
    if kind.startswith("float8"):
        return values.clamp_(*_RANGES[kind]).to(getattr(torch, kind))
    if kind == "int32":  # whose largest value float32 lacks
        values = values.double()
    return values.nan_to_num_(0).clamp_(*_RANGES[kind]).round_().to(getattr(torch, kind.replace("int4", "int8")))


def quantize_rows(x: Tensor, kind: str) -> list[Tensor]:
    """Float32 rows, which are overwritten, as this type, and the scale of each."""
    # CUDA would multiply by the reciprocal of a Python number.
    scale = torch.maximum(x.amax(-1), -x.amin(-1)).abs_() / x.new_full((), _RANGES[kind][1])
    return [saturate(x.div_(scale.masked_fill(scale == 0, 1)[..., None]), kind), scale]


def _pack_int4(values: Tensor) -> Tensor:
    """Eight to an int32, the first in the lowest nibble."""
    pairs = values.contiguous().view(-1).view(torch.int16)
    packed = ((pairs & 0xF) | ((pairs >> 4) & 0xF0)).to(torch.uint8)
    return packed.view(torch.int32).view(*values.shape[:-1], values.shape[-1] // rules.INT4_PER_WORD)


def _plan_dynamic(a: Arguments) -> list[Spec]:
    check_unused("npu_dynamic_quant", a, "dst_type_max")
    if a.quant_mode != "pertoken":
        refuse_missing("npu_dynamic_quant", f"quant_mode={a.quant_mode!r}")
    return rules.plan_dynamic_quant(a.input, a.smooth_scales, a.group_index, rules.dynamic_type(a.dst_type))


def _dynamic(a: Arguments) -> list[Tensor]:
    kind, rows = rules.dynamic_type(a.dst_type), a.input.shape[:-1]
    if not a.input.numel():
        return [a.input.new_zeros(shape, dtype=dtype) for shape, dtype in a.specs]
    x = a.input.to(torch.float32, memory_format=torch.contiguous_format)
    if a.group_index is not None:
        counts = rules.group_counts(a.group_index.tolist(), rows.numel())
        for group, smooth in zip(x.flatten(0, -2).split(counts), a.smooth_scales.float(), strict=True):
            group *= smooth
    elif a.smooth_scales is not None:
        x *= a.smooth_scales.float()
    y, scale = quantize_rows(x, kind)
    return [_pack_int4(y) if kind == "int4" else y, scale]


define(
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)',
    _plan_dynamic,
    _dynamic,
    note="FP8 needs the 950. Missing: hifloat8, `dst_type_max`, and any other `quant_mode` than `pertoken`",
)


def _plan_static(a: Arguments) -> list[Spec]:
    return [rules.plan_quantize(a.self, a.scales, a.zero_points, rules.static_type(a.dtype), a.axis)]


def _static(a: Arguments) -> list[Tensor]:
    def along_axis(values: Tensor) -> Tensor:
        shape = [1] * a.self.ndim
        if values.numel() != 1:
            shape[a.axis] = values.numel()
        return values.float().reshape(shape)

    y = a.self.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    y = y.div_(along_axis(a.scales)) if a.div_mode else y.mul_(along_axis(a.scales))
    return [saturate(y if a.zero_points is None else y.add_(along_axis(a.zero_points)), rules.static_type(a.dtype))]


define(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) "
    "-> Tensor",
    _plan_static,
    _static,
    note="FP8 needs the 950. Missing: int4 and hifloat8",
)

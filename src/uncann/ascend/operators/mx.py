"""`npu_dynamic_mx_quant` and `npu_anti_mx_quant`."""

import torch
from torch import Tensor

from uncann.ascend.operators.adapter import Arguments, allocate, define
from uncann.ascend.rules import check_given, choose_dtype
from uncann.ascend.rules.mx import MX_FORMATS, Quantizer, plan_anti_mx_quant, plan_dynamic_mx_quant
from uncann.ascend.settings import ONLY_950
from uncann.mx import paired, reference, vendor_modes
from uncann.mx.formats import BLOCK, FormatName
from uncann.mx.quantize import mx_quantize
from uncann.mx.tensor import unwrap
from uncann.runtime.definition import Spec

_VALUE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def _plan_quant(a: Arguments) -> list[Spec]:
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    return plan_dynamic_mx_quant(a.input, quantizer, a.axis, a.block_size, a.dst_type_max, a.max_low_bound)


def _quant(a: Arguments) -> list[Tensor]:
    quantizer = Quantizer.of(a.dst_type, a.round_mode, a.scale_alg)
    fmt, rule, rounding = quantizer.fmt, quantizer.scale_rule, quantizer.round_mode
    x, axis, size = a.input, a.axis % a.input.ndim, a.block_size

    if quantizer.scale_alg == 2:
        codes, scales = vendor_modes.quantize_up_to(x, rounding, axis, a.dst_type_max or 6)
    elif a.max_low_bound:
        codes, scales = vendor_modes.quantize_with_least_amax(x, fmt, axis, size, a.max_low_bound)
    elif size != BLOCK:
        codes, scales = reference.mx_quantize(x, fmt, rule, rounding, axis, size)
    elif axis != x.ndim - 1:
        codes, scales = unwrap("y", mx_quantize(x, fmt, scale_rule=rule, rounding=rounding, axis=axis), fmt, axis)
    else:
        y, mxscale = allocate(x, a.specs)
        mx_quantize(x, fmt, scale_rule=rule, rounding=rounding, out=paired.as_output(y, mxscale, fmt))
        return [y, mxscale]

    (mxscale,) = allocate(x, a.specs[1:])
    paired.pair_into(mxscale, scales, axis)
    return [codes.contiguous().view(a.specs[0].dtype), mxscale]


define(
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32, '
    "int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)",
    _plan_quant,
    _quant,
    chips=ONLY_950,
    note="`max_low_bound`, blocks longer than 32, and `scale_alg=2` but for bfloat16 with `dst_type_max` 0 or 6, "
    "run in plain PyTorch",
)


def _source_format(a: Arguments) -> FormatName:
    return "e2m1" if a.src_type is None else choose_dtype("src_type", a.src_type, MX_FORMATS)


def _plan_anti(a: Arguments) -> list[Spec]:
    check_given(x=a.x, mxscale=a.mxscale)
    fmt = _source_format(a)
    dtype = torch.bfloat16 if a.dst_type is None else choose_dtype("dst_type", a.dst_type, _VALUE_DTYPES)
    return [plan_anti_mx_quant(a.x, a.mxscale, a.axis, fmt, dtype)]


define(
    "npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int axis=-1, int? dst_type=15, int? src_type=292) -> Tensor",
    _plan_anti,
    lambda a: [paired.as_input(a.x, a.mxscale.view(torch.uint8), _source_format(a)).dequantize(a.specs[0].dtype)],
    chips=ONLY_950,
)

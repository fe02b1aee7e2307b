"""aclnnAddRmsNormDynamicMxQuant."""

import math

import torch

from uncann.ascend.aclnn.executors import NOTHING, Arguments, Plan
from uncann.ascend.aclnn.tensors import Descriptor
from uncann.ascend.dtypes import GE_NUMBERS
from uncann.ascend.rules import check_chip, check_dtype, check_given, check_rank, check_shape
from uncann.ascend.rules import norm as rules
from uncann.ascend.rules.mx import MX_FORMATS, Quantizer
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, TILING, Refusal
from uncann.mx import paired
from uncann.mx.formats import FORMATS
from uncann.mx.norm_quant import AddRMSNormMXQuantResult, add_rms_norm_mx_quant
from uncann.runtime.transfer import move_bits

_FP4 = {GE_NUMBERS[name]: name for name, fmt in MX_FORMATS.items() if FORMATS[fmt].bits == 4}


def _as_in_c(y: Descriptor, scales: Descriptor, dst_type: int) -> None:
    """PyTorch holds FP4 as bytes, of its own dtype or of uint8, and scales often as uint8."""
    if (
        y.tensor is not None
        and y.shape
        and (y.type_name in _FP4.values() or (y.dtype == torch.uint8 and dst_type in _FP4))
    ):
        y.type_name = _FP4[dst_type] if y.dtype == torch.uint8 else y.type_name
        y.shape = (*y.shape[:-1], 2 * y.shape[-1])
    if scales.tensor is not None and scales.dtype == torch.uint8:
        scales.type_name = "float8_e8m0fnu"


def _check(given: Arguments, rstd: Descriptor | None) -> Quantizer:
    x, y, total, scales = (given[name] for name in ("x1", "yOut", "xOut", "mxscaleOut"))
    rules.check_fused_inputs("x1", x, given["x2"], given["gamma"], given["beta"])
    _as_in_c(y, scales, given["dstType"])
    if y.type_name not in MX_FORMATS:
        raise Refusal(INVALID, f"yOut must have one of the dtypes {', '.join(MX_FORMATS)}, got {y.type_name}")
    check_dtype("xOut", total, (x.dtype,))
    check_dtype("mxscaleOut", scales, (torch.float8_e8m0fnu,))
    if rstd:
        check_dtype("rstdOut", rstd, (torch.float32,))

    round_mode = "rint" if given["roundMode"] is None else given["roundMode"]
    quantizer = Quantizer(MX_FORMATS[y.type_name], round_mode, given["scaleAlg"])  # type: ignore[arg-type]
    try:
        rules.check_fused_options("x1", x, quantizer)
    except Refusal as refusal:  # which has torch_npu's names
        message = refusal.message.replace("round_mode", "roundMode").replace("scale_alg", "scaleAlg")
        raise Refusal(refusal.status, message) from None
    if given["dstType"] != (number := GE_NUMBERS[y.type_name]):
        raise Refusal(TILING, f"dstType must be the aclDataType of yOut, {number}, got {given['dstType']}")

    check_rank("mxscaleOut", scales, len(x.shape) + 1, status=TILING)
    check_shape("mxscaleOut", scales, paired.paired_shape(x.shape, -1), status=TILING)
    if rstd:
        check_shape("rstdOut", rstd, rules.rstd_spec(x.shape).shape, status=TILING)
    check_shape("xOut", total, x.shape, status=TILING)
    check_shape("yOut", y, x.shape, status=TILING)
    return quantizer


def add_rms_norm_dynamic_mx_quant(given: Arguments) -> Plan:
    inputs, outputs = ["x1", "x2", "gamma"], ["yOut", "xOut", "mxscaleOut", *["rstdOut"] * bool(given["outputRstd"])]
    check_given(**{name: given[name] for name in inputs + outputs})
    check_chip("the operator", ONLY_950)
    if rules.has_no_rows(given["x1"]):
        return NOTHING
    rstd = given["rstdOut"] if given["outputRstd"] else None
    fmt, rounding, _ = quantizer = _check(given, rstd)
    inputs += ["beta"] * (given["beta"] is not None and not given["beta"].empty)
    if given["x1"].empty:
        return Plan((), outputs, lambda: rstd and rstd.view("rstdOut").fill_(math.nan))

    def run() -> None:
        x, *others = (given[name].view(name) for name in inputs)
        y, total = given["yOut"], given["xOut"].view("xOut")
        scales = given["mxscaleOut"].view("mxscaleOut").view(torch.uint8)
        statistic = rstd.view("rstdOut") if rstd else x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
        direct = y.packed_view("yOut") if FORMATS[fmt].bits == 4 else y.view("yOut")
        codes = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8) if direct is None else direct
        dense = scales if scales.is_contiguous() else scales.new_empty(scales.shape)
        out = AddRMSNormMXQuantResult(paired.as_input(codes, dense, fmt), total, statistic)
        options = {"fmt": fmt, "scale_rule": quantizer.scale_rule, "rounding": rounding}
        add_rms_norm_mx_quant(x, *others, eps=given["epsilon"], out=out, **options)  # type: ignore[arg-type]
        paired.as_output(codes, dense, fmt)  # the spare entries, now that nothing can be refused
        if dense is not scales:
            move_bits(scales, dense, False)
        if direct is None:
            y.write_nibbles("yOut", codes)

    return Plan(inputs, outputs, run, (("xOut", "x1"), ("xOut", "x2")))

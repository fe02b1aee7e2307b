"""The rules of the MX quantiser, the dequantiser and SwiGLU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from uncann.ascend.rules import (
    FLOATS,
    HALVES,
    Operand,
    check_axis,
    check_dtype,
    check_not_empty,
    check_operand,
    check_option,
    check_rank,
    check_shape,
    choose_dtype,
)
from uncann.ascend.status import INVALID, Refusal, Status
from uncann.mx.formats import BLOCK, FORMATS, ROUNDINGS, FormatName, Rounding, ScaleRule, logical_shape
from uncann.mx.paired import paired_shape
from uncann.runtime.definition import Spec

MX_FORMATS: dict[str, FormatName] = {
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
    "float4_e2m1fn_x2": "e2m1",
    "float4_e1m2fn_x2": "e1m2",
}
"""By the vendor's names."""

SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
MAX_MX_RANK, MAX_BLOCK, MAX_GROUPS = 7, 1024, 256


class Quantizer(NamedTuple):
    """The options of every operator that quantises."""

    fmt: FormatName
    round_mode: Rounding
    scale_alg: int

    @classmethod
    def of(cls, dst_type: int, round_mode: Rounding, scale_alg: int | None) -> "Quantizer":
        """From torch_npu's arguments."""
        return cls(choose_dtype("dst_type", dst_type, MX_FORMATS), round_mode, scale_alg or 0)

    @property
    def scale_rule(self) -> ScaleRule:
        """The core's name for `scale_alg`. Rule 2 of E2M1 has none."""
        return "rceil" if self.scale_alg else "floor"


class Activation(NamedTuple):
    """Those of SwiGLU's own options that have rules."""

    activate_dim: int
    swiglu_mode: int
    clamp_limit: float
    glu_alpha: float
    glu_bias: float


def check_quantizer(
    quantizer: Quantizer, fp8_rules: Sequence[int] = (0, 1), e2m1_rules: Sequence[int] = (0,), status: Status = INVALID
) -> None:
    fmt, round_mode, scale_alg = quantizer
    fp8, case = FORMATS[fmt].bits == 8, f"for {fmt.upper()}"
    check_option("round_mode", round_mode, ("rint",) if fp8 else ROUNDINGS, case, status=status)
    scale_algs = fp8_rules if fp8 else e2m1_rules if fmt == "e2m1" else (0,)
    check_option("scale_alg", scale_alg, scale_algs, case, status=status)


def check_packs(name: str, width: int, fmt: str, status: Status = INVALID) -> None:
    if FORMATS[fmt].bits == 4 and width % 2:
        raise Refusal(status, f"{name} must have an even last dimension for {fmt.upper()}, got {width}")


def quantized_specs(shape: Sequence[int], fmt: str, axis: int = -1, size: int = BLOCK) -> list[Spec]:
    """The codes, as PyTorch holds them, and the scales of values of this shape."""
    form = FORMATS[fmt]
    codes = Spec((*shape[:-1], shape[-1] // (8 // form.bits)), form.dtype)
    return [codes, Spec(paired_shape(shape, axis, size), torch.uint8)]


def plan_dynamic_mx_quant(
    x: Operand, quantizer: Quantizer, axis: int, block_size: int, dst_type_max: float, max_low_bound: float
) -> list[Spec]:
    check_operand("input", x, FLOATS, 1, MAX_MX_RANK)
    check_axis("axis", axis, x)
    if block_size % BLOCK or not BLOCK <= block_size <= MAX_BLOCK:
        raise Refusal(INVALID, f"block_size must be a multiple of 32 from 32 to {MAX_BLOCK}, got {block_size}")
    if x.dtype == torch.float32:
        check_option("block_size", block_size, (BLOCK,), "for float32 input")
    if quantizer.scale_alg == 2:
        check_option("block_size", block_size, (BLOCK,), "with scale_alg=2")
    check_packs("input", x.shape[-1], quantizer.fmt)
    check_quantizer(quantizer, e2m1_rules=(0, 2))
    if not max_low_bound >= 0:
        raise Refusal(INVALID, f"max_low_bound must be 0 or more, got {max_low_bound}")
    if quantizer.scale_alg != 1:
        check_option("max_low_bound", max_low_bound, (0,), "unless scale_alg=1")
    if not (dst_type_max == 0 or 6 <= dst_type_max <= 12):
        raise Refusal(INVALID, f"dst_type_max must be 0 or from 6 to 12, got {dst_type_max}")
    return quantized_specs(x.shape, quantizer.fmt, axis, block_size)


def plan_anti_mx_quant(x: Operand, mxscale: Operand, axis: int, fmt: str, dtype: torch.dtype) -> Spec:
    check_rank("x", x, 1, MAX_MX_RANK)
    check_option("axis", axis, (-1, len(x.shape) - 1), "(the last)")
    if x.dtype != FORMATS[fmt].dtype:
        expected = f"{FORMATS[fmt].dtype} where src_type is {fmt.upper()}"
        raise Refusal(INVALID, f"x must have dtype {expected}, got {x.dtype}")
    shape = logical_shape(x.shape, fmt)
    check_dtype("mxscale", mxscale, SCALE_DTYPES)
    check_shape("mxscale", mxscale, paired_shape(shape, -1))
    return Spec(shape, dtype)


def _check_activation(x: Operand, activation: Activation) -> None:
    dim, rank = activation.activate_dim, len(x.shape)
    check_option("activate_dim", dim, (-2, -1, rank - 2, rank - 1))
    if x.shape[dim] % 2:
        raise Refusal(INVALID, f"x must have an even length along activate_dim={dim}, got {x.shape[dim]}")
    check_option("swiglu_mode", activation.swiglu_mode, (0, 1))
    if activation.swiglu_mode == 1:
        check_option("activate_dim", dim, (-1, rank - 1), "with swiglu_mode=1")
    if not 0 < activation.clamp_limit < math.inf:
        raise Refusal(INVALID, f"clamp_limit must be finite and positive, got {activation.clamp_limit}")
    for name, value in (("glu_alpha", activation.glu_alpha), ("glu_bias", activation.glu_bias)):
        if not math.isfinite(value):
            raise Refusal(INVALID, f"{name} must be finite, got {value}")


def plan_swiglu_mx_quant(
    x: Operand, group_index: Operand | None, activation: Activation, quantizer: Quantizer, axis: int
) -> list[Spec]:
    check_operand("x", x, HALVES, 2, MAX_MX_RANK)
    check_not_empty("x", x)
    _check_activation(x, activation)
    shape, rank = list(x.shape), len(x.shape)
    shape[activation.activate_dim] //= 2
    check_option("axis", axis, (-2, -1, rank - 2, rank - 1))
    check_quantizer(quantizer, fp8_rules=(0, 1, 2))
    check_packs("the activation of x", shape[-1], quantizer.fmt)
    codes, scales = quantized_specs(shape, quantizer.fmt, axis)
    if group_index is None:
        return [codes, scales]

    check_operand("group_index", group_index, (torch.int32, torch.int64), 1)
    groups = group_index.shape[0]
    if not 1 <= groups <= MAX_GROUPS:
        raise Refusal(INVALID, f"group_index must have 1 to {MAX_GROUPS} entries, got {groups}")
    if rank > 2 and rank - 2 in (axis % rank, activation.activate_dim % rank):
        expected = "rank 2 where group_index is given and activate_dim or axis is -2"
        raise Refusal(INVALID, f"x must have {expected}, got shape {tuple(x.shape)}")
    if axis % rank == rank - 2:
        scales = Spec((shape[0] // (2 * BLOCK) + groups, shape[1], 2), torch.uint8)
    return [codes, scales]


def check_group_counts(counts: Sequence[int], rows: int) -> None:
    """Our own rule: the vendor's checks run on the host, which cannot see the counts."""
    if min(counts) < 0 or sum(counts) > rows:
        expected = f"row counts of 0 or more that add up to at most {rows}"
        raise Refusal(INVALID, f"group_index must hold {expected}, got {list(counts)}")

"""The rules of `npu_dynamic_quant` and `npu_quantize`."""

import itertools
import math
import reprlib
from collections.abc import Collection, Sequence

import torch

from uncann.ascend.dtypes import CONSTANTS, dtype_name
from uncann.ascend.rules import (
    FLOATS,
    HALVES,
    MAX_RANK,
    Operand,
    check_axis,
    check_chip,
    check_dtype,
    check_given,
    check_operand,
    check_shape,
    choose_dtype,
    refuse_missing,
)
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec

INT4_PER_WORD = 8

_FP8 = ("float8_e4m3fn", "float8_e5m2")

# By PyTorch's numbers for qint8, quint8, qint32 and quint4x2. The vendor reads the last as signed.
_QUANTIZED = {12: "int8", 13: "uint8", 14: "int32", 16: "int4"}


def _choose(operator: str, name: str, number: int, choices: Collection[str], missing: Collection[str]) -> str:
    number = CONSTANTS[_QUANTIZED[number]] if number in _QUANTIZED else number
    if dtype_name(number) in missing:
        refuse_missing(operator, f"{name}={dtype_name(number)}")
    chosen = choose_dtype(name, number, {choice: choice for choice in (*choices, *_FP8)})
    if chosen in _FP8:
        check_chip(f"{operator} with {name}={chosen}", ONLY_950)
    return chosen


def dynamic_type(dst_type: int | None) -> str:
    if dst_type is None:
        return "int8"
    return _choose("npu_dynamic_quant", "dst_type", dst_type, ("int8", "int4"), ("hifloat8",))


def static_type(dtype: int) -> str:
    return _choose("npu_quantize", "dtype", dtype, ("int8", "uint8", "int32"), ("int4", "hifloat8"))


def plan_dynamic_quant(x: Operand, smooth_scales: Operand | None, group_index: Operand | None, kind: str) -> list[Spec]:
    check_operand("input", x, HALVES, 2, MAX_RANK)
    *rows, width = x.shape
    groups: Sequence[int] = ()
    if group_index is not None:
        check_operand("group_index", group_index, (torch.int32,), 1)
        if smooth_scales is None:
            raise Refusal(INVALID, "group_index must come with smooth_scales, got smooth_scales=None")
        groups = group_index.shape
    if smooth_scales is not None:
        check_dtype("smooth_scales", smooth_scales, FLOATS)
        check_shape("smooth_scales", smooth_scales, (*groups, width))
    if kind != "int4":
        return [Spec(x.shape, getattr(torch, kind)), Spec(rows, torch.float32)]
    if width % INT4_PER_WORD:
        raise Refusal(INVALID, f"input must have a last dimension that is a multiple of 8 for int4, got {width}")
    return [Spec((*rows, width // INT4_PER_WORD), torch.int32), Spec(rows, torch.float32)]


def group_counts(totals: Sequence[int], rows: int) -> list[int]:
    """Our own rule: the vendor's checks run on the host, which cannot see the totals."""
    counts = [stop - start for start, stop in itertools.pairwise([0, *totals])]
    if min(counts, default=0) < 0 or sum(counts) != rows:
        expected = f"running totals that never fall and end at the {rows} rows of input"
        raise Refusal(INVALID, f"group_index must hold {expected}, got {reprlib.repr(totals)}")
    return counts


def plan_quantize(x: Operand, scales: Operand, zero_points: Operand | None, kind: str, axis: int) -> Spec:
    check_given(self=x, scales=scales)
    check_dtype("self", x, FLOATS)
    zero_dtypes = (*FLOATS, torch.int8, torch.uint8, torch.int32)
    for name, operand, dtypes in (("scales", scales, FLOATS), ("zero_points", zero_points, zero_dtypes)):
        if operand is None:
            continue
        check_dtype(name, operand, dtypes)
        if (count := math.prod(operand.shape)) == 1:
            continue
        check_axis("axis", axis, x)
        if count != x.shape[axis] or not any(size == count for size in operand.shape):
            expected = f"one value, or {x.shape[axis]} along one dimension for axis={axis}"
            raise Refusal(INVALID, f"{name} must hold {expected}, got shape {tuple(operand.shape)}")
    return Spec(x.shape, getattr(torch, kind))

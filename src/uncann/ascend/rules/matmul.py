"""The rules of a quantised matrix product, int8 or MX, which `npu_quant_matmul` and `npu_grouped_matmul` share."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.ascend.dtypes import CONSTANTS, dtype_name, torch_name
from uncann.ascend.rules import (
    FLOATS,
    HALVES,
    check_chip,
    check_dtype,
    check_given,
    check_rank,
    check_shape,
    choose_dtype,
    refuse_missing,
)
from uncann.ascend.rules.mx import MX_FORMATS, SCALE_DTYPES
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, Refusal
from uncann.mx.formats import BLOCK, FORMATS, FormatName
from uncann.mx.paired import paired_shape
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec

MAX_MATMUL_RANK = 6

_E8M0 = "float8_e8m0fnu"
_MX_OPERANDS = {name: fmt for name, fmt in MX_FORMATS.items() if fmt != "e1m2"}
_GROUP_SIZES = ([1, 1, BLOCK], [0, 0, BLOCK])


class Factor(NamedTuple):
    """One side of a product, with its scales."""

    name: str
    values: Tensor
    dtype: int | None
    """The argument `<name>_dtype`, which says what the bytes of `values` hold."""
    scale_name: str
    scale: Tensor | None
    scale_dtype: int | None
    k_dim: int
    """-1 for `[..., M, K]`, and -2 for `[..., K, N]`."""


class Layout(NamedTuple):
    """What a factor holds."""

    size: int
    """M or N."""
    depth: int
    """K."""
    fmt: FormatName | None = None
    along_k: bool = True
    """Whether neighbours in memory, and so the two FP4 codes of a byte, are neighbours along K."""


def _declared(tensor: Tensor, number: int | None) -> str:
    return torch_name(tensor.dtype) if number is None else dtype_name(number) or str(number)


def is_mx(*factors: Factor) -> bool:
    """E8M0 scales select the mode. Bytes that were not declared so count too, so that the refusal can say it."""
    return any(
        (factor.scale is not None and factor.scale.dtype in SCALE_DTYPES)
        or (factor.scale_dtype is not None and dtype_name(factor.scale_dtype) == _E8M0)
        for factor in factors
    )


def choose_output(number: int | None, default: torch.dtype, choices: Collection[torch.dtype], case: str) -> torch.dtype:
    if number is not None:
        return choose_dtype(f"output_dtype, {case},", number, {torch_name(dtype): dtype for dtype in choices})
    if default not in choices:
        expected = either(map(torch_name, choices))
        raise Refusal(INVALID, f"output_dtype, {case}, must be {expected}, got None, which means {torch_name(default)}")
    return default


def _mx_format(factor: Factor) -> FormatName:
    name, values = factor.name, factor.values
    if factor.dtype is None:
        if torch_name(values.dtype) not in _MX_OPERANDS:
            expected = f"be FP8, or uint8 with {name}_dtype={CONSTANTS['float4_e2m1fn_x2']} for FP4"
            raise Refusal(INVALID, f"{name} must {expected}, got {values.dtype} and {name}_dtype=None")
        return _MX_OPERANDS[torch_name(values.dtype)]
    fmt = choose_dtype(f"{name}_dtype", factor.dtype, _MX_OPERANDS)
    check_dtype(name, values, (getattr(torch, _declared(values, factor.dtype)), torch.uint8))
    return fmt


def _is_transposed(tensor: Tensor, dim: int) -> bool | None:
    """Whether `dim` and the next one are swapped in memory. None if both readings fit."""
    steps = tensor.stride(dim), tensor.stride(dim + 1)
    if tensor.shape[dim] <= 1 or tensor.shape[dim + 1] <= 1 or 0 in steps:
        return None
    return bool(steps[0] < steps[1])


def mx_layout(factor: Factor) -> Layout:
    name, values, _, scale_name, scale, scale_dtype, k_dim = factor
    fmt, size_dim = _mx_format(factor), -3 - k_dim
    check_given(**{scale_name: scale})
    assert scale is not None
    check_dtype(scale_name, scale, SCALE_DTYPES)
    if _declared(scale, scale_dtype) != _E8M0:
        expected = f"{_E8M0} ({CONSTANTS[_E8M0]}) for MX scales"
        raise Refusal(INVALID, f"{scale_name}_dtype must be {expected}, got {scale_dtype}")
    check_rank(scale_name, scale, values.ndim + 1)

    size, depth, transposed = values.shape[size_dim], values.shape[k_dim], _is_transposed(values, -2)
    # Strides say nothing of a single row or column. Then the scales tell whether FP4 halved K or the other size.
    along_k = bool(scale.shape[size_dim - 1] == size) if transposed is None else transposed == (k_dim == -2)
    per_byte = 8 // FORMATS[fmt].bits
    size, depth = (size, depth * per_byte) if along_k else (size * per_byte, depth)
    matrix = (size, depth) if k_dim == -1 else (depth, size)
    check_shape(scale_name, scale, (*values.shape[:-2], *paired_shape(matrix, k_dim)))
    if {transposed, _is_transposed(scale, -3)} == {True, False}:
        came = f"strides {values.stride()} and {scale.stride()}"
        raise Refusal(INVALID, f"{name} and {scale_name} must be both transposed views or both not, got {came}")
    return Layout(size, depth, fmt, along_k)


def plain_layout(factor: Factor) -> Layout:
    return Layout(factor.values.shape[-3 - factor.k_dim], factor.values.shape[factor.k_dim])


def check_depths(x: Factor, weight: Factor, left: Layout, right: Layout) -> None:
    if left.depth != right.depth:
        shapes = f"shapes {tuple(x.values.shape)} and {tuple(weight.values.shape)}"
        packing = "; FP4 is packed along the dimension of stride 1" * ("e2m1" in (left.fmt, right.fmt))
        came = f"{left.depth} and {right.depth}, from {shapes}{packing}"
        raise Refusal(INVALID, f"{x.name} and {weight.name} must have the same K, got {came}")


def is_mixed(left: Layout, right: Layout) -> bool:
    return (left.fmt == "e2m1") != (right.fmt == "e2m1")


def plan_mx(operator: str, x: Factor, weight: Factor, output_dtype: int | None) -> tuple[Layout, Layout, torch.dtype]:
    check_chip(f"{operator} with MX operands", ONLY_950)
    left, right = mx_layout(x), mx_layout(weight)
    names, mixed = f"{x.name} and {weight.name}", is_mixed(left, right)
    if mixed and left.fmt != "e4m3":
        came = " and ".join(str(side.fmt).upper() for side in (left, right))
        raise Refusal(INVALID, f"{names} must be both FP8, both E2M1, or E4M3 and E2M1, got {came}")
    if mixed and not right.along_k:
        came = f"strides {weight.values.stride()}"
        raise Refusal(INVALID, f"{weight.name} must be a transposed view for E4M3 with E2M1, got {came}")
    check_depths(x, weight, left, right)
    if mixed and left.depth % 8:
        raise Refusal(INVALID, f"{names} must have a K that is a multiple of 8 for E4M3 with E2M1, got {left.depth}")
    if left.fmt == "e2m1" and left.depth <= 2:
        raise Refusal(INVALID, f"{names} must have a K above 2 for E2M1, got {left.depth}")
    choices, case = (HALVES, "for E4M3 with E2M1") if mixed else (FLOATS, "for MX operands")
    return left, right, choose_output(output_dtype, torch.int8, choices, case)


def check_undisguised(operator: str, *factors: Factor) -> None:
    """Outside MX, a dtype argument may only repeat its tensor's dtype."""
    for name, values, dtype, scale_name, scale, scale_dtype, _ in factors:
        for argument, tensor, number in ((name, values, dtype), (scale_name, scale, scale_dtype)):
            if tensor is not None and (declared := _declared(tensor, number)) != torch_name(tensor.dtype):
                refuse_missing(operator, f"{argument}_dtype={declared} on {tensor.dtype} without MX scales")


def plan_int8(operator: str, x: Factor, weight: Factor, output_dtype: int | None) -> tuple[Layout, Layout, torch.dtype]:
    """All but the shape of the weight's scales."""
    check_undisguised(operator, x, weight)
    for name, values, *_ in (x, weight):
        if values.dtype in (torch.int32, torch.float8_e4m3fn, torch.float8_e5m2):  # int32 holds int4
            refuse_missing(operator, f"{name} of {values.dtype} without MX scales")
        check_dtype(name, values, (torch.int8,))
    if output_dtype is not None and dtype_name(output_dtype) == "int32":
        refuse_missing(operator, "output_dtype=int32")
    left, right = plain_layout(x), plain_layout(weight)
    check_depths(x, weight, left, right)
    check_given(**{weight.scale_name: weight.scale})
    assert weight.scale is not None
    check_dtype(weight.scale_name, weight.scale, (torch.float32, torch.bfloat16, torch.int64, torch.uint64))
    if x.scale is not None:
        check_dtype(x.scale_name, x.scale, (torch.float32,))
        check_shape(x.scale_name, x.scale, (left.size,))
    return left, right, choose_output(output_dtype, torch.int8, (torch.int8, *FLOATS), "for int8 operands")


def _batches(x1: Tensor, x2: Tensor) -> Sequence[int]:
    first, second = x1.shape[:-2], x2.shape[:-2]
    if any(a != b and a != 1 and b != 1 for a, b in zip(reversed(first), reversed(second), strict=False)):
        raise Refusal(INVALID, f"x1 and x2 must have batches that broadcast, got {tuple(first)} and {tuple(second)}")
    return torch.broadcast_shapes(first, second) if second else first


def plan_quant_matmul(
    x1: Factor, x2: Factor, bias: Tensor | None, output_dtype: int | None, group_sizes: Sequence[int] | None
) -> tuple[Layout, Layout, Spec]:
    operator = "npu_quant_matmul"
    check_given(x1=x1.values, x2=x2.values, scale=x2.scale)
    assert x2.scale is not None
    for factor in (x1, x2):
        check_rank(factor.name, factor.values, 2, MAX_MATMUL_RANK)
    if mx := is_mx(x1, x2):
        left, right, dtype = plan_mx(operator, x1, x2, output_dtype)
        if group_sizes and list(group_sizes) not in _GROUP_SIZES:
            raise Refusal(INVALID, f"group_sizes must be {either(_GROUP_SIZES)} for MX operands, got {group_sizes}")
    else:
        left, right, dtype = plan_int8(operator, x1, x2, output_dtype)
        if group_sizes and any(group_sizes):
            refuse_missing(operator, f"group_sizes={group_sizes} without MX scales")
        check_shape("scale", x2.scale, (right.size,), (1,))

    batches = _batches(x1.values, x2.values)
    bias_dtypes: Sequence[torch.dtype] = (torch.float32,) if mx else (torch.int32, *FLOATS)
    bias_shapes = [(right.size,), *[(*batches, 1, right.size)] * (len(batches) == 1)]
    if is_mixed(left, right):
        for factor in (x1, x2):
            check_rank(f"{factor.name}, for E4M3 with E2M1,", factor.values, 2)
        bias_dtypes, bias_shapes = (dtype,), [(1, right.size)]
    if bias is not None:
        check_dtype("bias", bias, bias_dtypes)
        check_shape("bias", bias, *bias_shapes)
    return left, right, Spec((*batches, left.size, right.size), dtype)

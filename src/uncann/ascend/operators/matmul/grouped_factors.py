"""The checks of one group's product: which kind its operands make it, and the shapes of their scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, HALVES, Operands
from uncann.ascend.contract.checks import check_dtype, check_rank, check_shape, has_shape
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.matmul import factors
from uncann.ascend.operators.matmul.factors import E2M1, INTEGERS, PACKED, Matrix, Product, Side
from uncann.ascend.operators.quant.mx_options import SCALE_DTYPES
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import INVALID, NULL, Refusal
from uncann.mx.formats import BLOCK

TILE = 128
"""The side of a block of FP8 or hifloat8 codes that share a float32 scale."""

FP4, E1M2 = ("e2m1", "e1m2"), "float4_e1m2fn_x2"

Named = tuple[str, Any]


class Extras(NamedTuple):
    """What may come with each weight, by role."""

    bias: Named
    offset: Named
    antiquant_scale: Named
    antiquant_offset: Named


class GroupSetting(NamedTuple):
    groups: int
    cuts_depth: bool
    is_fused: bool
    """Whether a further step takes the sums, which then stay in float32."""


def _scale(side: Side) -> Named:
    return side.scale_name, side.scale


def _check_absent(case: str, *tensors: Named) -> None:
    for name, tensor in tensors:
        if tensor is not None:
            raise Refusal(INVALID, f"{name} must be None {case}, got a tensor")


def _require(case: str, named: Named) -> Tensor:
    if named[1] is None:
        raise Refusal(NULL, f"{named[0]} must be a tensor {case}, got None")
    return named[1]


def _antiquantized(weight: Side, extras: Extras) -> Side:
    """The weight with `antiquant_scale` for its scales."""
    name, scale = extras.antiquant_scale
    return weight._replace(scale_name=name, scale=scale, dtype_roles=("weight_dtype", "antiquant_scale_dtype"))


def _by_channel_or_run(weight: Side, matrix: Matrix) -> Matrix:
    """Check the scales of int4: `[N]`, or `[G, N]` for G equal runs of K."""
    scale = _require("for int4", _scale(weight))
    if scale.ndim != weight.values.ndim:
        check_shape(weight.scale_name, scale, (*weight.values.shape[:-2], matrix.size))
        return matrix
    if not 0 < (runs := scale.shape[-2]) <= matrix.depth or matrix.depth % runs:
        raise Refusal(INVALID, f"{weight.scale_name} must have rows that divide K, {matrix.depth}, got {runs}")
    return factors.in_blocks(weight, matrix, (1, matrix.depth // runs))


def _plan_floats(given: Operands, x: Side, weight: Side, extras: Extras) -> Product:
    check_dtype(x.name, x.values, FLOATS)
    check_dtype(weight.name, weight.values, (dtype := x.values.dtype,))
    for role in ("x_dtype", "weight_dtype"):
        if given[role] is not None:
            given.choose_dtype(role, {torch_name(dtype): dtype})
    _check_absent("for float operands", _scale(weight), _scale(x), *extras[1:])
    left, right = factors.plain_matrices(x, weight)
    return Product(left, right, factors.choose_output(given, dtype, FLOATS, "for float operands"))


def _plan_antiquant(given: Operands, x: Side, weight: Side, extras: Extras) -> Product:
    case = "for a float x and a quantised weight"
    _check_absent(case, _scale(weight), _scale(x), extras.offset)
    weight, scale = _antiquantized(weight, extras), _require(case, extras.antiquant_scale)
    left, right, dtype = factors.plan_antiquant(given, x, weight, extras.antiquant_offset)
    check_dtype(weight.scale_name, scale, SCALE_DTYPES if right.kind == E2M1 else (dtype,))
    if right.kind == E2M1:
        right = factors.in_blocks(weight, right, (1, BLOCK))
    elif right.kind == "int4":
        right = _by_channel_or_run(weight, right)
    else:
        check_shape(weight.scale_name, scale, (*weight.values.shape[:-2], right.size))
    return Product(left, right, factors.choose_output(given, dtype, (dtype,), case))


def scales_of_rows(scale: Tensor, rows: int, count: int) -> Tensor:
    """Where K is cut, the `count` scales of each row of x, as `[M, count, ...]`. They may also come as they are stored.

    Where both readings fit, they are as stored unless they are a transposed view, as x is.
    """
    if has_shape(scale, (count, rows, *scale.shape[2:])) and (count != rows or not factors.is_transposed(scale, 0)):
        return scale.transpose(0, 1)
    return scale


def _as_if_uncut(side: Side, groups: int) -> Side:
    """A side without the spare rows that MX scales have where K is cut, so that each group starts a pair of blocks."""
    scale, depth = _require("for MX operands", _scale(side)), side.values.shape[side.k_dim]
    check_rank(side.scale_name, scale, 3)
    count, dim = depth // (2 * BLOCK) + groups, 2 + side.k_dim
    if side.k_dim == -1:
        scale = scales_of_rows(scale, scale.shape[1] if scale.shape[0] == count else scale.shape[0], count)
    if scale.shape[dim] != count:
        expected = f"K // 64 + groups = {count} pairs of blocks where K is cut"
        raise Refusal(INVALID, f"{side.scale_name} must have {expected}, got shape {list(scale.shape)}")
    return side._replace(scale=scale.narrow(dim, 0, (depth + 2 * BLOCK - 1) // (2 * BLOCK)))


def _plan_pairs(given: Operands, *sides: Side) -> Product:
    """`factors.plan_mx`. Here E1M2 may stand wherever E2M1 may."""
    roles = [side.dtype_roles[0] for side in sides]
    names = [
        given.element_type(role.removesuffix("_dtype")) if given.in_c else given.dtype_name(role) for role in roles
    ]
    is_e1m2 = [name == E1M2 and side.values.itemsize == 1 for name, side in zip(names, sides, strict=True)]
    x, weight = (
        side._replace(values=side.values.view(torch.float4_e2m1fn_x2), dtype_roles=("", side.dtype_roles[1]))
        if is_other
        else side
        for side, is_other in zip(sides, is_e1m2, strict=True)
    )
    left, right, dtype = factors.plan_mx(given, x, weight)
    left, right = (
        m._replace(fmt="e1m2") if is_other else m for m, is_other in zip((left, right), is_e1m2, strict=True)
    )
    return Product(left, right, dtype)


def _is_mixed(product: Product) -> bool:
    return (product.left.fmt in FP4) != (product.right.fmt in FP4)


def _plan_mx(given: Operands, x: Side, weight: Side, extras: Extras, setting: GroupSetting) -> Product:
    _check_absent("for MX operands", extras.offset, extras.antiquant_offset)
    if extras.antiquant_scale[1] is not None:
        _check_absent(f"beside {extras.antiquant_scale[0]} of E8M0", _scale(weight))
        weight = _antiquantized(weight, extras)
    if setting.cuts_depth:
        x, weight = _as_if_uncut(x, setting.groups), _as_if_uncut(weight, setting.groups)
    product = _plan_pairs(given, x, weight)
    if not _is_mixed(product):
        _check_absent("unless E4M3 meets FP4", extras.antiquant_scale)
    for side, matrix in zip((x, weight), product[:2], strict=True):
        if setting.cuts_depth and matrix.fmt in FP4 and matrix.along_k:
            got = f"strides {side.values.stride()}"
            raise Refusal(INVALID, f"{side.name} must not pack its FP4 codes along a K that is cut, got {got}")
    return product


def _plan_int4(
    given: Operands, x: Side, weight: Side, extras: Extras, setting: GroupSetting, product: Product
) -> Matrix:
    """Check a product with an int4 weight, and return the weight's matrix."""
    left, right, _ = product
    case, experts = f"for {left.kind} with int4", weight.values.shape[:-2]
    if x.scale is not None:
        check_shape(x.scale_name, x.scale, (left.size,), (left.size, 1))
    if left.kind == "int8" and extras.antiquant_scale[1] is not None:
        if given.chip != ASCEND_950:
            _check_absent(f"{case} on the {given.chip}", extras.antiquant_scale)
        _check_absent(f"beside {extras.antiquant_scale[0]}", extras.offset)
        check_dtype(*extras.antiquant_scale, (torch.float16,))
        check_dtype(*_scale(weight), (torch.float32,))
        check_shape(*_scale(weight), (*experts, right.size))
        return _by_channel_or_run(_antiquantized(weight, extras), right)
    _check_absent(case, extras.antiquant_scale, *((extras.bias, extras.offset) if left.kind == "int4" else ()))
    check_dtype(*_scale(weight), (*PACKED, torch.float32) if setting.is_fused else PACKED)
    if left.kind == "int8":
        _require(f"{case}, and hold 8 * (weight * scale).sum(K)", extras.bias)
    if extras.offset[1] is not None:
        check_dtype(*extras.offset, (torch.float32,))
        check_shape(*extras.offset, (*experts, 1, right.size), (*experts, right.size))
    return _by_channel_or_run(weight, right)


def _in_tiles(x: Side, weight: Side, product: Product, setting: GroupSetting) -> Product | None:
    """The product with a scale for each 1 x 128 of x and each 128 x 128 of the weight, if the scales' ranks say so."""
    left, right, dtype = product
    if x.scale is None or weight.scale is None or left.kind in INTEGERS or weight.scale.ndim != weight.values.ndim:
        return None
    if setting.cuts_depth:
        count = left.depth // TILE + setting.groups
        fits = has_shape(weight.scale, (count, (right.size + TILE - 1) // TILE))
        if not (fits and any(has_shape(x.scale, shape) for shape in ((left.size, count), (count, left.size)))):
            return None
        left, right = left._replace(block=(1, TILE)), right._replace(block=(TILE, TILE))
    else:
        left, right = factors.in_blocks(x, left, (1, TILE)), factors.in_blocks(weight, right, (TILE, TILE))
    for side in (x, weight):
        check_dtype(*_scale(side), (torch.float32,))
    return Product(left, right, dtype)


def _plan_scaled(given: Operands, x: Side, weight: Side, extras: Extras, setting: GroupSetting) -> Product:
    bias, outputs = ((extras.bias[0], None), HALVES) if setting.is_fused else (extras.bias, None)
    left, right, dtype = product = factors.plan_scaled(given, x, weight, bias, outputs)
    case = f"for {left.kind} with {right.kind}"
    if right.kind == E2M1:
        raise Refusal(INVALID, f"{x.scale_name} and {weight.scale_name} must be E8M0 {case}, got float scales")
    if setting.cuts_depth and left.kind in INTEGERS:
        raise given.refusal("group_type", f"must not cut K {case}", given["group_type"])
    _check_absent(case, extras.antiquant_offset)
    if right.kind == "int4":
        return product._replace(right=_plan_int4(given, x, weight, extras, setting, product))
    _check_absent(case, extras.offset, extras.antiquant_scale, *([bias] if left.kind != "int8" else []))
    if tiled := _in_tiles(x, weight, product, setting):
        return tiled

    groups = setting.groups
    experts = (groups,) if setting.cuts_depth else tuple(weight.values.shape[:-2])
    if weight.scale is not None:
        takes_one = given.chip == ASCEND_950 and dtype != torch.int8
        check_shape(*_scale(weight), (*experts, right.size), *([(*experts, 1), experts] if takes_one else []))
    if x.scale is not None:
        by_group: Sequence[Sequence[int]] = [(groups,), (groups, 1)] if left.kind != "int8" else []
        check_shape(*_scale(x), (groups, left.size) if setting.cuts_depth else (left.size,), *by_group)
    return product


def plan_product(given: Operands, x: Side, weight: Side, extras: Extras, setting: GroupSetting) -> Product:
    antiquant_scale = extras.antiquant_scale[1]
    if x.values.is_floating_point() and x.values.itemsize > 1:
        is_plain = antiquant_scale is None and weight.values.itemsize > 1 and weight.values.dtype != torch.int32
        product = (_plan_floats if is_plain else _plan_antiquant)(given, x, weight, extras)
        if setting.cuts_depth and not is_plain:
            raise given.refusal("group_type", "must not cut K for an antiquantised weight", given["group_type"])
        bias_dtypes = [x.values.dtype, torch.float32]
    elif factors.is_mx(given, x, weight) or (antiquant_scale is not None and antiquant_scale.dtype in SCALE_DTYPES):
        product = _plan_mx(given, x, weight, extras, setting)
        bias_dtypes = [product.dtype if _is_mixed(product) else torch.float32]
    else:
        product = _plan_scaled(given, x, weight, extras, setting)
        bias_dtypes = [torch.float32] if product.right.kind == "int4" else [torch.int32, *FLOATS]
    if setting.cuts_depth:
        _check_absent("where K is cut", extras.bias)
    if extras.bias[1] is not None:
        check_dtype(*extras.bias, FLOATS if setting.is_fused else bias_dtypes)
        check_shape(*extras.bias, (*weight.values.shape[:-2], product.right.size))
    return product._replace(dtype=torch.float32) if setting.is_fused else product

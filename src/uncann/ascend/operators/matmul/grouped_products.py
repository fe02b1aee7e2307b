"""The products of all groups, written into given tensors. The arguments have been checked."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.operators.matmul import products
from uncann.ascend.operators.matmul.elements import antiquantized, decoded
from uncann.ascend.operators.matmul.factors import INTEGERS, Matrix
from uncann.ascend.operators.matmul.grouped_factors import TILE, Extras, scales_of_rows
from uncann.ascend.operators.matmul.grouping import ROWS, Grouping, listed
from uncann.ascend.operators.matmul.trans_quant_param import pack, unpack_scales
from uncann.ascend.settings import ASCEND_910B
from uncann.mx.formats import BLOCK

ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: F.relu,
    2: partial(F.gelu, approximate="tanh"),
    4: lambda sums: sums * torch.sigmoid(1.702 * sums),
    5: F.silu,
}
"""The activations, by `act_type`."""

_ROLES = ("scale", *Extras._fields)


def _as_int8(matrix: Matrix) -> Matrix:
    return Matrix(matrix.size, matrix.depth, kind="int8")


def _sums_in_float16(x: Tensor, weight: Tensor, scale: Tensor, matrix: Matrix) -> Tensor:
    """(x @ weight) * scale, for int4. The chip scales the sums of each run of K, and adds the runs in float16."""
    codes, runs = decoded(weight, matrix), scale.reshape(-1, matrix.size)
    total, part = x.new_zeros((2, len(x), matrix.size), dtype=torch.float16)
    for left, right, factor in zip(x.tensor_split(len(runs), 1), codes.tensor_split(len(runs)), runs, strict=True):
        products.multiply(left, None, right, factor, _as_int8(matrix), None, part)
        total += part
    return total.float()


def _multiply_int4(
    x: Tensor, left: Matrix, token_scale: Tensor | None, weight: Tensor, right: Matrix, own: dict[str, Any], out: Tensor
) -> None:
    if own["antiquant_scale"] is not None:  # the weight becomes int8 first
        values = antiquantized(weight, own["antiquant_scale"], None, right, torch.float16)
        codes = values.nan_to_num_(0).round_().clamp_(-128, 127).to(torch.int8)
        products.multiply(x, token_scale, codes, own["scale"], _as_int8(right), own["bias"], out)
        return
    if left.kind == "int4":
        total = _sums_in_float16(x, weight, own["scale"], right)
    else:
        # x - 8 = 16 * high + low, both of which are int4. The bias makes up for the 8.
        high, low = _sums_in_float16(torch.cat([x >> 4, (x & 15) - 8]), weight, own["scale"], right).chunk(2)
        total = high.mul_(16).add_(low).add_(own["bias"])
        if own["offset"] is not None:
            total += x.sum(1, keepdim=True) * own["offset"]
    products.finish(total, token_scale, None, None, out)


def _folded(scale: Any, token_scale: Tensor | None, matrix: Matrix, bias: Tensor | None) -> tuple[Any, Tensor | None]:
    """The two scales, where x has one for all rows or none. If the weight has one too, the chip packs their product."""
    is_single = matrix.kind and not matrix.block and scale is not None and scale.numel() == 1 and matrix.size > 1
    if not is_single or scale.dtype != torch.float32 or (bias is not None and bias.is_floating_point()):
        return scale, token_scale
    return unpack_scales(pack(scale.reshape(1) if token_scale is None else scale * token_scale.reshape(1))), None


def multiply_rows(given: Operands, grouping: Grouping, spans: Sequence[slice], y: Sequence[Tensor]) -> None:
    """The products of all groups, where K is not cut. Rows that are in no group are not written."""
    x, weight, x_scales = (listed(given, role) for role in ("x", "weight", "per_token_scale"))
    lists, is_stacked = {role: listed(given, role) for role in _ROLES}, weight[0].ndim == 3
    left, activation = grouping.lefts[0], ACTIVATIONS.get(given["act_type"])
    values = [products.activations(t, x_scales[i] if x_scales else None, grouping.lefts[i]) for i, t in enumerate(x)]
    x_scales = [] if left.fmt or left.block else x_scales
    by_token = bool(x_scales) and len(x_scales[0]) == left.size and (x_scales[0].ndim == 1 or left.kind in INTEGERS)

    for group, (rows, codes, out) in enumerate(grouping.views(spans, values, weight, y)):
        if not out.numel():
            continue
        right, token_scale = grouping.rights[group % len(grouping.rights)], None
        own: dict[str, Any] = {
            role: (tensors[0][group] if is_stacked else tensors[group]) if tensors else None
            for role, tensors in lists.items()
        }
        if x_scales:
            token_scale = x_scales[0][spans[group] if by_token else group] if grouping.cut == ROWS else x_scales[group]
        if left.kind and right.kind == "int4":
            _multiply_int4(rows, left, token_scale, codes, right, own, out)
        elif right.kind and rows.dtype == torch.bfloat16 and given.chip == ASCEND_910B:  # which has no bfloat16 sums
            wide = antiquantized(codes, own["antiquant_scale"], own["antiquant_offset"], right, torch.float32)
            products.multiply_floats(rows, wide.bfloat16(), own["bias"], out)
        else:
            scale = own["scale"] if own["antiquant_scale"] is None else own["antiquant_scale"]
            if not by_token:
                scale, token_scale = _folded(scale, token_scale, right, own["bias"])
            sums = torch.empty_like(out, dtype=torch.float32) if activation else out
            products.multiply(rows, token_scale, codes, scale, right, own["bias"], sums, own["antiquant_offset"])
            if activation:
                out.copy_(activation(sums))


def multiply_depth(given: Operands, grouping: Grouping, group: int, span: slice, out: Tensor) -> None:
    """One group's product, where K is cut."""
    (x,), weights, depth = listed(given, "x"), listed(given, "weight"), span.stop - span.start
    if not depth or not out.numel():
        out.zero_()
        return
    weight = weights[0][span] if len(weights) == 1 else weights[group]
    left, right = grouping.lefts[0], grouping.rights[group % len(weights)]
    x_scale: Any
    scale: Any
    x_scale, scale = (next(iter(listed(given, role)), None) for role in ("per_token_scale", "scale"))
    if left.fmt or left.block:
        # A group's blocks start afresh, at the row start // step + group of the scales.
        step = 2 * BLOCK if left.fmt else TILE
        blocks = slice(first := span.start // step + group, first + (depth + step - 1) // step)
        x_scale, scale = scales_of_rows(x_scale, left.size, len(scale))[:, blocks], scale[blocks]
    elif left.kind:
        x_scale, scale = None if x_scale is None else x_scale[group], scale[group]
        if x_scale is None or x_scale.numel() == 1:
            scale, x_scale = _folded(scale, x_scale, right, None)
    values = products.activations(x[:, span], x_scale, left._replace(depth=depth))
    products.multiply(values, None if left.block else x_scale, weight, scale, right._replace(depth=depth), None, out)

"""The rules of `npu_grouped_matmul`: which groups its lists describe, and what each holds."""

import itertools
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.rules import (
    FLOATS,
    check_dtype,
    check_operand,
    check_option,
    check_rank,
    check_shape,
    check_unused,
    matmul,
    refuse_missing,
)
from uncann.ascend.rules.matmul import MAX_MATMUL_RANK, Factor, Layout
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec

NAME = "npu_grouped_matmul"

UNCUT, ROWS, DEPTH = -1, 0, 2
"""`group_type`: what `group_list` cuts."""

_TOTALS, _COUNTS, _PAIRS = range(3)

MISSING = (
    "offset",
    "antiquant_scale",
    "antiquant_offset",
    "activation_input",
    "activation_quant_scale",
    "activation_quant_offset",
)


class Plan(NamedTuple):
    cut: int
    groups: int
    xs: Sequence[tuple[Factor, Layout]]
    """One for each tensor in `x`."""
    weights: Sequence[tuple[Factor, Layout]]
    """One for each tensor in `weight`."""
    dtype: torch.dtype
    joined: bool
    """Whether the groups' results are one tensor."""

    def results(self, counts: Sequence[int]) -> list[Spec]:
        """`counts`, the groups' rows, matters only where one x gives a tensor for each group."""
        rows, widths = [layout.size for _, layout in self.xs], [layout.size for _, layout in self.weights]
        widths *= self.groups // len(widths)
        shapes: list[Sequence[int]]
        if self.cut == DEPTH:
            shapes = [(self.groups, rows[0], widths[0])] if self.joined else [(rows[0], width) for width in widths]
        elif self.joined:
            shapes = [(sum(rows), widths[0])]
        elif self.cut == ROWS:
            shapes = list(zip(counts, widths, strict=True))
        else:
            shapes = [(*x.values.shape[:-2], m, n) for (x, _), m, n in zip(self.xs, rows, widths, strict=True)]
        return [Spec(shape, self.dtype) for shape in shapes]


def _each(name: str, tensors: Sequence[Tensor] | None, owner: str, count: int) -> Sequence[Any]:
    if tensors and len(tensors) != count:
        raise Refusal(INVALID, f"{name} must hold as many tensors as {owner}, {count}, got {len(tensors)}")
    return tensors or [None] * count


def _factors(a: Any, name: str, scale_name: str, k_dim: int) -> list[Factor]:
    tensors, options = getattr(a, name), (getattr(a, f"{name}_dtype"), getattr(a, f"{scale_name}_dtype"))
    if not tensors:
        raise Refusal(INVALID, f"{name} must hold at least one tensor, got an empty list")
    for tensor in tensors:
        check_dtype(f"every tensor in {name}", tensor, (tensors[0].dtype,))
    scales = _each(scale_name, getattr(a, scale_name), name, len(tensors))
    pairs = zip(tensors, scales, strict=True)
    return [Factor(name, tensor, options[0], scale_name, scale, options[1], k_dim) for tensor, scale in pairs]


def _plan_floats(x: Factor, weight: Factor, output_dtype: int | None) -> tuple[Layout, Layout, torch.dtype]:
    check_dtype("x", x.values, FLOATS)
    matmul.check_undisguised(NAME, x, weight)
    if weight.values.dtype.itemsize == 1 or weight.values.dtype == torch.int32:
        refuse_missing(NAME, f"weight of {weight.values.dtype} with a float x")
    check_dtype("weight", weight.values, (x.values.dtype,))
    for factor in (weight, x):
        if factor.scale is not None:
            raise Refusal(INVALID, f"{factor.scale_name} must be None for float operands, got a tensor")
    left, right = matmul.plain_layout(x), matmul.plain_layout(weight)
    matmul.check_depths(x, weight, left, right)
    return left, right, matmul.choose_output(output_dtype, x.values.dtype, FLOATS, "for float operands")


def _plan_product(
    x: Factor, weight: Factor, bias: Tensor | None, output_dtype: int | None
) -> tuple[Layout, Layout, torch.dtype]:
    bias_dtypes: Sequence[torch.dtype]
    if x.values.is_floating_point() and x.values.itemsize > 1:
        left, right, dtype = _plan_floats(x, weight, output_dtype)
        bias_dtypes = (x.values.dtype, torch.float32)
    elif matmul.is_mx(x, weight):
        left, right, dtype = matmul.plan_mx(NAME, x, weight, output_dtype)
        bias_dtypes = (dtype if matmul.is_mixed(left, right) else torch.float32,)
    else:
        left, right, dtype = matmul.plan_int8(NAME, x, weight, output_dtype)
        assert weight.scale is not None
        check_shape("scale", weight.scale, (*weight.values.shape[:-2], right.size))
        bias_dtypes = (torch.int32, *FLOATS)
    if bias is not None:
        check_dtype("bias", bias, bias_dtypes)
        check_shape("bias", bias, (*weight.values.shape[:-2], right.size))
    return left, right, dtype


def _count_entries(group_list: Tensor | Sequence[int] | None, kind: int) -> int | None:
    if not isinstance(group_list, Tensor):
        if group_list and kind == _PAIRS:
            raise Refusal(INVALID, "group_list must be a tensor of pairs for group_list_type=2, got a list of ints")
        return len(group_list) if group_list else None
    check_operand("group_list", group_list, (torch.int64,), 2 if kind == _PAIRS else 1)
    if kind == _PAIRS:
        check_shape("group_list", group_list, (group_list.shape[0], 2))
    return group_list.shape[0]


def _choose_cut(a: Any, entries: int | None, listed: bool) -> int:
    group_type = a.group_type
    if listed and group_type is None:
        group_type = ROWS
    check_option("group_type", group_type, (UNCUT, ROWS, DEPTH))
    if group_type != DEPTH:
        return ROWS if group_type == ROWS and len(a.x) == 1 and entries is not None else UNCUT
    if len(a.x) > 1 or len(a.weight) > 1:
        refuse_missing(NAME, "group_type=2 with several tensors in x or weight")
    if a.x[0].dtype not in FLOATS or a.bias:
        refuse_missing(NAME, f"group_type=2 with {'bias' if a.bias else f'x of {a.x[0].dtype}'}")
    if entries is None:
        raise Refusal(INVALID, "group_list must be given for group_type=2, got None")
    return DEPTH


def plan(a: Any, *, listed: bool) -> Plan:
    """`a` has the arguments as attributes. `listed` is the overload whose `group_list` is a list of ints."""
    check_unused(NAME, a, *MISSING, "act_type")
    split_item, kind = a.split_item or 0, a.group_list_type or _TOTALS
    check_option("split_item", split_item, range(4))
    check_option("group_list_type", kind, (_TOTALS, _COUNTS, _PAIRS))
    xs, weights = _factors(a, "x", "per_token_scale", -1), _factors(a, "weight", "scale", -2)
    entries, joined = _count_entries(a.group_list, kind), split_item >= 2
    cut = _choose_cut(a, entries, listed)

    for x in xs:
        check_rank("x", x.values, 2, MAX_MATMUL_RANK if cut == UNCUT and not joined else 2)
    for weight in weights:
        check_rank("weight", weight.values, 2, 3 if len(weights) == 1 and cut != DEPTH else 2)
    groups = a.weight[0].shape[0] if a.weight[0].ndim == 3 else len(weights)
    groups = entries if cut == DEPTH and entries is not None else groups
    if groups == 0:
        raise Refusal(INVALID, f"{'group_list' if cut == DEPTH else 'weight'} must hold at least one group, got none")
    if entries is not None and (entries > groups if kind == _PAIRS else entries != groups):
        raise Refusal(INVALID, f"group_list must have an entry for each of the {groups} weights, got {entries}")
    if cut == UNCUT and len(xs) != groups:
        expected = f"a tensor for each of the {groups} weights, or one for group_list to cut under group_type=0"
        raise Refusal(INVALID, f"x must hold {expected}, got {len(xs)}")

    biases, count = _each("bias", a.bias, "weight", len(weights)), max(len(xs), len(weights))
    lefts, rights, dtypes = zip(
        *(
            _plan_product(xs[i % len(xs)], weights[i % len(weights)], biases[i % len(weights)], a.output_dtype)
            for i in range(count)
        ),
        strict=True,
    )
    if joined and any(right.size != rights[0].size for right in rights):
        came = reprlib.repr([right.size for right in rights])
        raise Refusal(INVALID, f"weight must have one N in all groups for split_item={split_item}, got {came}")
    sides = (list(zip(factors, layouts, strict=False)) for factors, layouts in ((xs, lefts), (weights, rights)))
    return Plan(cut, groups, next(sides), next(sides), dtypes[0], joined)


def spans(plan: Plan, group_list: Tensor | Sequence[int] | None, kind: int | None) -> list[slice]:
    """Each group's part of the rows of all of x, or of K.

    The refusals are our own: the vendor's checks run on the host, which cannot see a tensor's values.
    """
    entries: Any = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    sizes = [layout.depth if plan.cut == DEPTH else layout.size for _, layout in plan.xs]

    def refuse(expected: str) -> Refusal:
        return Refusal(INVALID, f"group_list must {expected}, got {reprlib.repr(entries)}")

    if plan.cut == UNCUT and not entries:
        pairs = list(enumerate(sizes))
    elif kind == _PAIRS:
        pairs = [(group, count) for group, count in entries if count]
        if len({group for group, _ in pairs if 0 <= group < plan.groups}) < len(pairs):
            raise refuse(f"give rows to groups from 0 to {plan.groups - 1}, and to each only once")
    else:
        pairs = list(enumerate(entries if kind == _COUNTS else (b - a for a, b in itertools.pairwise([0, *entries]))))

    found, start = [slice(0, 0)] * plan.groups, 0
    for group, count in pairs:
        found[group], start = slice(start, start + count), start + count
        if count < 0 or start > sum(sizes):
            meaning = "counts of 0 or more that add up to" if kind else "running totals that never fall and reach"
            raise refuse(f"hold {meaning} at most {sum(sizes)}, for group_list_type={kind or 0}")
    if plan.cut == UNCUT and [span.stop - span.start for span in found] != sizes:
        raise refuse(f"agree with the rows of the tensors in x, {reprlib.repr(sizes)}")
    return found

"""Which groups the lists of `npu_grouped_matmul` describe, and what each holds."""

import itertools
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, Operands, Spec
from uncann.ascend.operators.matmul.factors import E2M1, MAX_MATMUL_RANK, Matrix, Side
from uncann.ascend.operators.matmul.grouped_factors import E1M2, Extras, GroupSetting, plan_product
from uncann.ascend.operators.quant.mx_options import E8M0
from uncann.ascend.status import INVALID, Refusal

UNCUT, ROWS, DEPTH = -1, 0, 2
"""`group_type`: what `group_list` cuts."""

_TOTALS, _COUNTS, _PAIRS = range(3)


class Grouping(NamedTuple):
    cut: int
    groups: int
    lefts: Sequence[Matrix]
    """A matrix for each tensor in `x`."""
    rights: Sequence[Matrix]
    """A matrix for each tensor in `weight`."""
    dtype: torch.dtype
    joined: bool
    """Whether the groups' results are one tensor."""

    def results(self, x: Sequence[Tensor], counts: Sequence[int]) -> list[Spec]:
        """The results' specs. `counts`, the groups' rows, matters only where one x gives a tensor for each group."""
        rows, widths = [left.size for left in self.lefts], [right.size for right in self.rights]
        widths *= self.groups // len(widths)
        shapes: list[Sequence[int]]
        if self.cut == DEPTH:
            shapes = [(self.groups, rows[0], widths[0])] if self.joined else [(rows[0], width) for width in widths]
        elif self.joined:
            shapes = [(sum(rows), widths[0])]
        elif self.cut == ROWS:
            shapes = list(zip(counts, widths, strict=True))
        else:
            shapes = [(*tensor.shape[:-2], m, n) for tensor, m, n in zip(x, rows, widths, strict=True)]
        return [Spec(shape, self.dtype) for shape in shapes]

    def spans(self, given: Operands) -> list[slice]:
        """Each group's part of the rows of all of x, or of K. It reads the values of `group_list`.

        For a tensor, the refusals are our own: the vendor's checks run on the host, which cannot see its values.
        """
        role, kind = list_role(given), given["group_list_type"] or _TOTALS
        entries: Any = given[role].tolist() if isinstance(given[role], Tensor) else given[role]
        sizes = [left.depth if self.cut == DEPTH else left.size for left in self.lefts]

        def refusal(expected: str) -> Refusal:
            return given.refusal(role, f"must {expected}", reprlib.repr(entries))

        own = [right.depth for right in self.rights] if self.cut == DEPTH else sizes
        has_own = self.cut == UNCUT or (self.cut == DEPTH and len(own) > 1)
        if has_own and not entries:
            pairs = list(enumerate(own))
        elif kind == _PAIRS:
            pairs = [(group, count) for group, count in entries if count]
            if len({group for group, _ in pairs if 0 <= group < self.groups}) < len(pairs):
                raise refusal(f"give rows to groups from 0 to {self.groups - 1}, and to each only once")
        else:
            counts = entries if kind == _COUNTS else (b - a for a, b in itertools.pairwise([0, *entries]))
            pairs = list(enumerate(counts))

        found, start = [slice(0, 0)] * self.groups, 0
        for group, count in pairs:
            found[group], start = slice(start, start + count), start + count
            if count < 0 or start > sum(sizes):
                meaning = "counts of 0 or more that add up to" if kind else "running totals that never fall and reach"
                raise refusal(f"hold {meaning} at most {sum(sizes)}, for {given.name('group_list_type')}={kind}")
        if has_own and lengths(found) != own:
            raise refusal(
                f"agree with the rows of the tensors in {'weight' if self.cut == DEPTH else 'x'}, {reprlib.repr(own)}"
            )
        return found

    def views(
        self, spans: Sequence[slice], x: Sequence[Tensor], weight: Sequence[Tensor], y: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's part of these three, which may just as well be their gradients."""
        for group, span in enumerate(spans):
            if self.cut == DEPTH:
                yield x[0][:, span], weight[0][span] if len(weight) == 1 else weight[group], of_expert(y, group, 2)
            else:
                rows = x[0][span] if self.cut == ROWS else x[group]
                yield rows, of_expert(weight, group, 2), y[0][span] if self.joined else y[group]


def lengths(spans: Sequence[slice]) -> list[int]:
    return [span.stop - span.start for span in spans]


def beyond(spans: Sequence[slice]) -> slice:
    """The rows that are in no group."""
    return slice(max(span.stop for span in spans), None)


def of_expert(tensors: Sequence[Tensor] | None, group: int, rank: int) -> Any:
    """One expert's tensor of this rank, from a list of them, or from a list of one with the experts in front."""
    if not tensors:
        return None
    return tensors[0][group] if tensors[0].ndim > rank else tensors[group]


def list_role(given: Operands) -> str:
    """The role in which this form takes `group_list`: as a tensor, or as ints."""
    return "group_ints" if given["group_ints"] is not None or not given.has("group_list") else "group_list"


def listed(given: Operands, role: str) -> list[Tensor]:
    """A role's tensors. Operators that take only one have it outside a list."""
    return [value] if isinstance(value := given[role], Tensor) else value or []


def unsign_bytes(call: Any, given: Operands) -> None:
    """View int8 as uint8 where a dtype argument says what the bytes hold."""
    for role in ("x", "weight", "scale", "per_token_scale"):
        if given[f"{role}_dtype"] is not None and given.dtype_name(f"{role}_dtype") in (E2M1, E1M2, E8M0):
            tensors = [t if t is None or t.dtype != torch.int8 else t.view(torch.uint8) for t in listed(given, role)]
            setattr(call, role, tensors[0] if isinstance(given[role], Tensor) else tensors)


def _beside(given: Operands, role: str, owner: str) -> list[tuple[str, Any]]:
    """A role's tensor for each one in `owner`, with its name. It is None if the list is empty."""
    named, count = list(given.tensors([role])), len(listed(given, owner))
    if named and len(named) != count:
        raise given.refusal(role, f"must hold as many tensors as {owner}, {count}", len(named))
    return named or [(given.name(role), None)] * count


def _sides(given: Operands, role: str, scale_role: str, k_dim: int) -> list[Side]:
    if not (tensors := listed(given, role)):
        raise given.refusal(role, "must hold at least one tensor", "an empty list")
    given.check_dtype((tensors[0].dtype,), role)
    pairs = zip(given.tensors([role]), _beside(given, scale_role, role), strict=True)
    return [Side(*values, *scale, (f"{role}_dtype", f"{scale_role}_dtype"), k_dim) for values, scale in pairs]


def _count_entries(given: Operands, kind: int) -> int | None:
    entries = given[role := list_role(given)]
    if not isinstance(entries, Tensor):
        if entries and kind == _PAIRS:
            raise given.refusal(role, "must be a tensor of pairs for group_list_type=2", "a list of ints")
        return len(entries) if entries else None
    given.check_dtype((torch.int64,), role)
    given.check_rank((2 if kind == _PAIRS else 1,), role)
    if kind == _PAIRS:
        given.check_shape(role, (entries.shape[0], 2))
    return entries.shape[0]


def _choose_cut(given: Operands, entries: int | None) -> int:
    x, group_type = listed(given, "x"), given["group_type"]
    ignores_uncut = given["group_ints"] and not given.in_c and len(given["weight"]) > 1
    if (group_type is None and not given.has("group_list")) or (group_type == UNCUT and ignores_uncut):
        group_type = ROWS
    elif group_type not in (UNCUT, ROWS, DEPTH):  # in the words that the vendor's tests look for
        opening = "Requires manual passing group_type, as" if group_type is None else "The group type must be"
        raise Refusal(INVALID, f"{opening} -1, 0 or 2, got {given.name('group_type')}={group_type}")
    if group_type != DEPTH:
        return ROWS if group_type == ROWS and len(x) == 1 and entries is not None else UNCUT
    if len(x) > 1:
        raise given.refusal("x", f"must hold one tensor for {given.name('group_type')}=2", len(x))
    if entries is None and len(listed(given, "weight")) == 1:
        raise given.refusal(list_role(given), f"must be given for {given.name('group_type')}=2", None)
    return DEPTH


def _parts_of_depth(given: Operands, x: Side, weights: Sequence[Side], joined: bool) -> list[Side]:
    """Where each group of K has a weight of its own: a part of x that is as deep as each."""
    if joined:
        raise given.refusal("split_item", "must be 0 or 1 where K is cut for several weights", given["split_item"])
    given.check_dtype(FLOATS, "x")
    if (depth := sum(weight.values.shape[0] for weight in weights)) > x.values.shape[1]:
        raise given.refusal("weight", f"must have at most the K of x, {x.values.shape[1]}, in all its rows", depth)
    return [x._replace(values=x.values[:, : weight.values.shape[0]]) for weight in weights]


def plan_grouping(given: Operands, *, is_fused: bool = False) -> Grouping:
    for role, choices in (("split_item", range(4)), ("group_list_type", (_TOTALS, _COUNTS, _PAIRS))):
        if given[role] is not None:
            given.check_option(role, choices)
    kind, joined, listing = given["group_list_type"] or _TOTALS, (given["split_item"] or 0) >= 2, list_role(given)
    xs, weights = _sides(given, "x", "per_token_scale", -1), _sides(given, "weight", "scale", -2)
    cut = _choose_cut(given, entries := _count_entries(given, kind))

    given.check_rank((2, MAX_MATMUL_RANK if cut == UNCUT and not joined else 2), "x")
    given.check_rank((2, 3 if len(weights) == 1 and cut != DEPTH else 2), "weight")
    groups = weights[0].values.shape[0] if weights[0].values.ndim == 3 else len(weights)
    groups = entries if cut == DEPTH and len(weights) == 1 and entries is not None else groups
    if groups == 0:
        raise given.refusal(listing if cut == DEPTH else "weight", "must hold at least one group", "none")
    if entries is not None and (entries > groups if kind == _PAIRS else entries != groups):
        raise given.refusal(listing, f"must have an entry for each of the {groups} weights", entries)
    if cut == UNCUT and len(xs) != groups:
        cutting = f"{given.name(listing)} to cut under {given.name('group_type')}=0"
        raise given.refusal("x", f"must hold a tensor for each of the {groups} weights, or one for {cutting}", len(xs))

    extras = [
        Extras(*named) for named in zip(*(_beside(given, role, "weight") for role in Extras._fields), strict=True)
    ]
    parts = _parts_of_depth(given, xs[0], weights, joined) if cut == DEPTH and len(weights) > 1 else xs
    setting = GroupSetting(groups, cut == DEPTH, is_fused)
    lefts, rights, dtypes = zip(
        *(
            plan_product(given, parts[i % len(parts)], weights[i % len(weights)], extras[i % len(weights)], setting)
            for i in range(max(len(xs), len(weights)))
        ),
        strict=True,
    )
    if parts is not xs:
        lefts = (Matrix(*xs[0].values.shape),)
    elif len(xs) > 1 and any(
        x.scale is not None and x.scale.shape[0] != left.size for x, left in zip(xs, lefts, strict=True)
    ):
        raise given.refusal("per_token_scale", "must have a scale for each row where x holds several tensors", "others")
    if len({matrix.block is None for matrix in lefts}) > 1:
        raise given.refusal("scale", "must have one rank in all groups", "several")
    if joined and any(right.size != rights[0].size for right in rights):
        got = reprlib.repr([right.size for right in rights])
        raise given.refusal("weight", f"must have one N in all groups for a {given.name('split_item')} of 2 or 3", got)
    return Grouping(cut, groups, lefts[: len(xs)], rights[: len(weights)], dtypes[0], joined)

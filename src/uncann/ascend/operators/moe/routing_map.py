"""What the operators with a routing map share. The map is `[T, E]`, and says whether a token chose an expert."""

import torch
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.contract.checks import check_indices, may_read
from uncann.ascend.operators.moe import copies
from uncann.ascend.status import TILING

MAP_DTYPES = (torch.bool, torch.int8)


def count_slots(given: Operands, role: str, rows: int, tokens: int) -> int:
    """k, where `role` says that there are so many rows."""
    if (k := rows // tokens if tokens else 0) > copies.MAX_CHOICES:
        raise given.refusal(
            role, f"must give a token at most {copies.MAX_CHOICES} rows", f"{rows} for {tokens}", TILING
        )
    return k


def check_divides(given: Operands, role: str, count: int, what: str) -> None:
    """Check that the vector in `role` has the same number of elements for each of `count` tokens or experts."""
    if (size := given[role].shape[0]) and (not count or size % count):
        raise given.refusal(role, f"must have as many elements for each of the {count} {what}", size, TILING)


def chosen_experts(given: Operands, k: int) -> Tensor:
    """Each token's experts in ascending order, as `[T, k]`. The slots that it leaves unused have E."""
    chosen = given["routing_map"].bool()
    tokens, experts = chosen.shape
    if chosen.is_cpu and len(pairs := chosen.nonzero()) == tokens * k:  # usually, each token uses all its slots
        owners, ids = pairs.view(tokens, k, 2).unbind(2)
        if (owners == torch.arange(tokens, device=chosen.device)[:, None]).all():
            return ids
    counts = chosen.cumsum(1)
    if chosen.numel() and may_read(chosen) and (most := int(counts[:, -1].max())) > k:
        raise given.refusal("routing_map", f"must choose at most {k} experts for a token", most)
    slots = counts.sub_(1).masked_fill_(~chosen, k).clamp_max_(k)
    ids = torch.arange(experts, device=chosen.device).expand(tokens, -1)
    return slots.new_full((tokens, k + 1), experts).scatter_(1, slots, ids)[:, :k]


def slot_rows(given: Operands, role: str, tokens: int, count: int) -> Tensor:
    """The index in `role` as int64 `[T, k]`, once it is known to hold only -1 and rows below `count`."""
    index = given[role].long()
    check_indices(given.name(role), index.masked_fill(index == -1, 0), count)
    return index.view(tokens, len(index) // max(tokens, 1))


def pick(probs: Tensor, experts: Tensor) -> Tensor:
    """The entries of `probs` `[T, E]` for each token's `chosen_experts`, with zeros in unused slots."""
    return torch.cat([probs, probs.new_zeros(len(probs), 1)], 1).gather(1, experts)


def place(values: Tensor, experts: Tensor, out: Tensor) -> None:
    """The transpose of `pick`."""
    out.copy_(values.new_zeros(len(out), out.shape[1] + 1).scatter_(1, experts, values)[:, :-1])


def by_expert(rows: Tensor, experts: int) -> Tensor:
    """A vector with `capacity` entries for each expert in turn, as `[capacity, E]`, to index a map's columns with."""
    return rows.view(experts, len(rows) // max(experts, 1)).T

"""Sorting the tokens' copies by expert, and moving their rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, TILING
from uncann.runtime.transfer import as_bits

ID_DTYPES = (torch.int32, torch.int64)
MAX_INT32 = 2**31 - 1
MAX_CHOICES = 512
"""The most experts that one token may choose, where the 910B permutes."""


def choices(ids: Tensor) -> int:
    """How many experts each token chooses. `ids` holds one for each token, or a row of them."""
    return ids.shape[1] if ids.ndim == 2 else 1


def check_not_padded(given: Operands) -> None:
    """Refuse the padded mode, which no chip has. The 950 says so before it tiles."""
    given.check_option("padded_mode", (False,), status=INVALID if given.chip in ONLY_950 else TILING)


def invert(order: Tensor, inverse: Tensor) -> None:
    inverse.scatter_(0, order, torch.arange(len(order), dtype=inverse.dtype, device=order.device))


def gather_rows(values: Tensor, rows: Tensor, out: Tensor) -> None:
    torch.index_select(as_bits(values), 0, rows, out=as_bits(out))


class Routes(NamedTuple):
    """Where each row of a result comes from."""

    tokens: Tensor
    experts: Tensor
    """Each row's expert. That of an unused row may be out of range."""
    unused: Tensor | None
    """The rows that no copy fills, unless there are known to be none."""
    padded: bool
    """Whether each expert has unused rows of its own. Otherwise they all come last."""
    totals: Tensor
    """The running totals of the copies that chose each expert in range."""

    @property
    def counts(self) -> Tensor:
        return self.totals.diff(prepend=self.totals.new_zeros(1))

    def gather(self, values: Tensor, out: Tensor) -> None:
        """Fill `out` with each row's token, from `values`, which has a row for each token."""
        gather_rows(values, self.tokens, out)
        self.clear_unused(out)

    def clear_unused(self, out: Tensor) -> None:
        if self.unused is not None and out.is_cpu and not self.padded:
            as_bits(out)[len(out) - int(self.unused.sum()) :] = 0
        elif self.unused is not None:  # without waiting for the count
            as_bits(out).movedim(0, -1).masked_fill_(self.unused, 0)


def _sorted(expert_idx: Tensor, experts: range | None) -> tuple[Tensor, Tensor, Tensor, int]:
    """The sorted ids, their order, the running totals, and the id that stands for all that are out of range."""
    first, end = (experts.start, experts.stop) if experts else (0, MAX_INT32)
    ids = expert_idx.flatten()
    ids, order = ids.masked_fill(ids < first, MAX_INT32).sort(stable=True)
    ids.clamp_max_(end)
    listed = torch.arange(first, end if experts else first, dtype=ids.dtype, device=ids.device)
    return ids, order, torch.searchsorted(ids, listed, right=True), end


def route(expert_idx: Tensor, experts: range | None, rows: int, index: Tensor, *, by_row: bool = False) -> Routes:
    """Route the first `rows` of the sorted copies.

    `index` gets each copy's row, or -1, or else `by_row` each row's copy.
    """
    ids, order, totals, end = _sorted(expert_idx, experts)
    if by_row:
        index.copy_(order)
    else:
        invert(order, index)
    unused = None
    if len(ids) and (not ids.is_cpu or int(ids[-1]) == end):
        dropped = ids == end
        if not by_row:
            index.masked_fill_(dropped[index], -1)
        unused = dropped[:rows]
    return Routes(order[:rows] // choices(expert_idx), ids[:rows], unused, padded=False, totals=totals)


def route_to_capacity(expert_idx: Tensor, expert_num: int, capacity: int, index: Tensor) -> Routes:
    """Each expert gets `capacity` rows, for its first copies. `index` gets each copy's row, or -1."""
    ids, order, totals, _ = _sorted(expert_idx, range(expert_num))
    ids, starts = ids.long(), torch.cat([totals.new_zeros(1), totals])
    ranks = torch.arange(len(ids), device=ids.device) - starts[ids]
    rows = (ids * capacity + ranks).masked_fill_((ids == expert_num) | (ranks >= capacity), -1)
    index.scatter_(0, order, rows.to(index.dtype))
    places = starts[:-1, None] + torch.arange(capacity, device=ids.device)
    unused = (places >= totals[:, None]).flatten()
    places = places.flatten().masked_fill_(unused, 0)
    return Routes(order[places] // choices(expert_idx), ids[places], unused, padded=True, totals=totals)

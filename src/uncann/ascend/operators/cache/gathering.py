"""What the operators that copy sequences out of paged caches share."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, VendorOperator, normal
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.cache import layouts, paged
from uncann.ascend.settings import ASCEND_910B


class Gathering(VendorOperator):
    in_place: ClassVar = {"new_key": ("key",), "new_value": ("value",)}

    key_cache: Tensor
    value_cache: Tensor
    block_tables: Tensor
    seq_lens: Tensor
    seq_offset: Tensor | None = None
    is_seq_lens_cumsum: bool = False

    def check_tables(self, given: Operands) -> None:
        given.check_dtype((torch.int32,) if self.chip == ASCEND_910B else layouts.INDICES, "block_tables")
        given.check_dtype(layouts.INDICES, "seq_lens", "seq_offset")
        given.check_rank((2,), "block_tables")
        given.check_rank((1,), "seq_lens", "seq_offset")
        sequences = self.seq_lens.shape[0] - self.is_seq_lens_cumsum
        for role in ("block_tables", "seq_offset"):
            if given[role] is not None and given[role].shape[0] < sequences:
                expected = f"must have an entry for each of {sequences} sequences"
                raise given.refusal(role, expected, f"shape {list(given[role].shape)}")

    def check_tokens(self, given: Operands, choices: Sequence[str]) -> None:
        """Of the roles `key` and `value`, which the caller brings."""
        given.check_rank((2, 3), "key", "value")
        for role in ("key", "value"):
            layouts.check_elements(given, role, f"{role}_cache")
        widths = {f"{role}_cache": math.prod(given[role].shape[1:]) for role in ("key", "value")}
        self.layouts = layouts.fitting(given, widths, choices)

    def lengths(self, given: Operands, numbers: list[int]) -> list[int]:
        """Of each sequence, from the values of `seq_lens`."""
        lengths = [end - start for start, end in pairwise(numbers)] if self.is_seq_lens_cumsum else numbers
        if min(lengths, default=0) < 0:
            raise given.refusal("seq_lens", "must give no sequence a negative length", numbers)
        return lengths

    def places(self, room: int) -> tuple[Tensor, Tensor]:
        """The block and the row of each token, checked. There may be `room` tokens."""
        given, device = self.given, self.key_cache.device
        blocks, block_size = layouts.pages_of(self.key_cache, layouts.chosen(self.layouts, self.key_cache)).shape[:2]
        lengths, width = self.lengths(given, self.seq_lens.tolist()), self.block_tables.shape[1]
        if (total := sum(lengths)) > room:
            raise given.refusal("seq_lens", f"must add up to at most the {room} tokens of the results", total)
        offsets = [0] * len(lengths) if self.seq_offset is None else self.seq_offset.tolist()
        shifts, start = [], 0  # from a token's place in the results to that in the flattened table
        for sequence, (length, offset) in enumerate(zip(lengths, offsets, strict=False)):
            if length and not 0 <= offset < width * block_size and self.seq_offset is not None:
                raise given.refusal("seq_offset", f"must be from 0 to {width * block_size - 1}", offset)
            skipped = offset - offset % block_size if length and block_size else 0
            if length > (most := width * block_size - skipped):
                expected = f"must be at most the {most} tokens that {given.name('block_tables')} has blocks for"
                raise given.refusal("seq_lens", expected, length)
            shifts.append(sequence * width * block_size + skipped - start)
            start += length
        shift, counts = (torch.tensor(each, dtype=torch.int64, device=device) for each in (shifts, lengths))
        tokens = torch.arange(total, device=device) + shift.repeat_interleave(counts, output_size=total)
        found = self.block_tables.flatten()[tokens // block_size].long()
        check_indices(given.name("block_tables"), found, blocks)
        return found, tokens % block_size

    def read(self, places: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        layout = layouts.chosen(self.layouts, self.key_cache)
        for cache, out in ((self.key_cache, key), (self.value_cache, value)):
            paged.read(layouts.pages_of(cache, layout), *places, out[: len(places[0])])


def sample_caches() -> Mapping[str, Any]:
    """Sequences of 3 and 2 tokens."""
    tables = {"block_tables": torch.tensor([[2, 0], [1, 9]]).int(), "seq_lens": torch.tensor([3, 2]).int()}
    return {"key_cache": normal(3, 2, 1, 16), "value_cache": normal(3, 2, 1, 32), **tables}

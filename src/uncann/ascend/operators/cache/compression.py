"""Writes in which each head keeps only some tokens of its sequence."""

import itertools

import torch
from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.operators.cache.paged import as_bits
from uncann.ascend.operators.quant import hifloat8

MODES = ("Alibi", "Rope", "Omni")


def _mean(x: Tensor) -> Tensor:
    """The bits of the mean of the rows of `x`. That of integers is truncated."""
    if x.dtype == torch.bits8:  # as C's hifloat8 comes
        return hifloat8.encode(hifloat8.decode(x).mean(0))
    mean = x.float().mean(0) if x.is_floating_point() else x.long().sum(0).div(len(x), rounding_mode="trunc")
    return as_bits(mean.to(x.dtype))


class Compression:
    """What each head keeps, and where. Making one checks the lengths and the offsets."""

    def __init__(self, given: Operands, mode: str) -> None:
        key, lengths = given["key"], given["seq_lens"].tolist()
        if key.ndim == 4:
            starts = [sequence * key.shape[1] for sequence in range(len(lengths))]
            if not all(0 <= length <= key.shape[1] for length in lengths):
                raise given.refusal("seq_lens", f"must be from 0 to {key.shape[1]}", lengths)
        else:
            starts = [0, *itertools.accumulate(lengths)]
            if min(lengths, default=0) < 0 or starts[-1] > len(key):
                raise given.refusal("seq_lens", f"must be 0 or more, and add up to at most {len(key)}", lengths)
        firsts, counts = (given[role].flatten().tolist() for role in ("slot_mapping", "compress_lens"))
        offsets = [0] * len(firsts) if mode == "Alibi" else given["compress_seq_offsets"].flatten().tolist()

        kept: list[tuple[int, int, int]] = []
        merged_slots: list[int] = []
        self._merged: list[tuple[slice, int]] = []
        for place, (slot, count, offset) in enumerate(zip(firsts, counts, offsets, strict=True)):
            if slot < 0:
                continue
            sequence, head = divmod(place, key.shape[-2])
            start, length = starts[sequence], lengths[sequence]
            if not -1 <= offset <= length:
                raise given.refusal("compress_seq_offsets", f"must be from -1 to the length, {length}", offset)
            offset, count = (0, 0) if offset == -1 else (offset, count)
            if not 0 <= count <= length - offset:
                raise given.refusal("compress_lens", f"must be from 0 to the {length - offset} tokens left", count)
            gap = slice(start + offset, start + (length - count if mode == "Alibi" else offset + count))
            kept += zip(range(start, gap.start), itertools.repeat(head), itertools.count(slot))
            slot += offset
            if mode == "Rope" and count:
                self._merged.append((gap, head))
                merged_slots.append(slot)
                slot += 1
            kept += zip(range(gap.stop, start + length), itertools.repeat(head), itertools.count(slot))

        slots = [min(slot, 2**63 - 1) for slot in (*(slot for _, _, slot in kept), *merged_slots)]
        self.slots = torch.tensor(slots, dtype=torch.int64, device=key.device)
        self._kept = torch.tensor([each[:2] for each in kept], dtype=torch.int64, device=key.device).view(-1, 2)

    def rows(self, x: Tensor) -> Tensor:
        """The bits of one head's row for each of `slots`."""
        x = x.flatten(0, -3)
        means = (_mean(x[tokens, head])[None] for tokens, head in self._merged)
        return torch.cat([as_bits(x)[self._kept.unbind(1)], *means])

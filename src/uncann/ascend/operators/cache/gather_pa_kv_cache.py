"""Copies sequences out of paged caches."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.cache import layouts, paged
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID

_SCHEMA = (
    "(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor{} key, Tensor{} value, *, "
    "Tensor? seq_offset=None, bool is_seq_lens_cumsum=False)"
)
_LAYOUTS = {None: ("ND", "NZ"), "Norm": ("ND",), "PA_NZ": ("NZ",)}


@vendor(
    Torch(
        f"npu_gather_pa_kv_cache{_SCHEMA.format('(a!)', '(b!)')} -> ()",
        returns=(),
        **paged.in_place(key="key", value="value"),
    ),
    Torch(f"npu_gather_pa_kv_cache_functional{_SCHEMA.format('', '')} -> (Tensor, Tensor)"),
    C(
        "GatherPaKvCache(keyCache, valueCache, blockTables, seqLens, aclTensor* keyRef, aclTensor* valueRef, "
        "seqOffsetOptional, const char* cacheMode, bool isSeqLensCumsum)",
        private_formats=("key_cache", "value_cache"),
        **paged.in_place(key="keyRef", value="valueRef"),
    ),
)
class GatherPaKvCache(VendorOperator):
    """Packs the first `seq_lens[b]` tokens of each sequence into `key` and `value`. Further rows stay as they are.

    Token `s` of sequence `b` is row `s % block_size` of block `block_tables[b, first + s // block_size]`, where `first`
    is `seq_offset[b] // block_size`. So an offset skips **whole blocks**, and its remainder is dropped. With
    `is_seq_lens_cumsum`, `seq_lens` holds the running totals, starting with 0.

    `key` and `value` are [T, N, D] or [T, N * D], each with the dtype of its cache. Those are the dtypes of
    `npu_scatter_pa_kv_cache`, less FP4. The caches are ND or NZ. In C, `cacheMode` says which, as `"Norm"` or
    `"PA_NZ"`. In PyTorch, caches whose shapes fit both are NZ if `key_cache` has the format FRACTAL_NZ.

    The tables are int32, or on the 950 also int64. A block that is used must lie within the cache, and the tokens must
    fit in the results. The vendor's reference gives zeros or drops tokens instead, where uncann raises.

    ```python
    cache, table = torch.randn(3, 4, 1, 16).half().npu(), torch.tensor([[2, 0]]).int().npu()
    key, value = torch.empty(2, 5, 1, 16).half().npu()
    torch_npu.npu_gather_pa_kv_cache(cache, cache, table, torch.tensor([5]).int().npu(), key, value)
    assert torch.equal(key[4], cache[0, 0])
    ```
    """

    sources = (
        "op-plugin: test/test_custom_ops/test_npu_gather_pa_kv_cache.py",
        "ops-transformer: attention/gather_pa_kv_cache/docs/aclnnGatherPaKvCache.md at 107749eb",
    )
    in_place: ClassVar = {"new_key": ("key",), "new_value": ("value",)}

    key_cache: Tensor
    value_cache: Tensor
    block_tables: Tensor
    seq_lens: Tensor
    key: Tensor
    value: Tensor
    seq_offset: Tensor | None = None
    is_seq_lens_cumsum: bool = False
    cache_mode: str | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.cache_mode is not None:
            given.check_option("cache_mode", ("Norm", "PA_NZ"))
        given.check_rank((2, 3), "key", "value")
        for role in ("key", "value"):
            layouts.check_elements(given, role, f"{role}_cache")
        widths = {f"{role}_cache": math.prod(given[role].shape[1:]) for role in ("key", "value")}
        self.layouts = layouts.fitting(given, widths, _LAYOUTS[self.cache_mode])
        given.check_dtype((torch.int32,) if self.chip == ASCEND_910B else layouts.INDICES, "block_tables")
        given.check_dtype(layouts.INDICES, "seq_lens", "seq_offset")
        given.check_rank((2,), "block_tables")
        given.check_rank((1,), "seq_lens", "seq_offset")
        sequences = self.seq_lens.shape[0] - (1 if self.is_seq_lens_cumsum else 0)
        for role in ("block_tables", "seq_offset"):
            if given[role] is not None and given[role].shape[0] < sequences:
                expected = f"must have an entry for each of {sequences} sequences"
                raise given.refusal(role, expected, f"shape {list(given[role].shape)}")
        return {"new_key": paged.updated(given, "key"), "new_value": paged.updated(given, "value")}

    def _places(self, layout: str, room: int) -> tuple[Tensor, Tensor]:
        """The block and the row of each token, checked. There may be `room` tokens."""
        given, device = self.given, self.key_cache.device
        blocks, block_size = layouts.pages_of(self.key_cache, layout).shape[:2]
        numbers, width = self.seq_lens.tolist(), self.block_tables.shape[1]
        lengths = [end - start for start, end in pairwise(numbers)] if self.is_seq_lens_cumsum else numbers
        if min(lengths, default=0) < 0:
            raise given.refusal("seq_lens", "must give no sequence a negative length", numbers)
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

    def compute(self, new_key: Tensor, new_value: Tensor) -> None:
        layout = layouts.chosen(self.layouts, self.key_cache)
        blocks, rows = self._places(layout, min(len(new_key), len(new_value)))
        for cache, old, new in ((self.key_cache, self.key, new_key), (self.value_cache, self.value, new_value)):
            paged.read(layouts.pages_of(cache, layout), blocks, rows, paged.start_from(old, new)[: len(rows)])

    @staticmethod
    def samples() -> Iterator[Sample]:
        nd = {"key_cache": normal(3, 2, 1, 16), "value_cache": normal(3, 2, 1, 32)}
        nd |= {"block_tables": torch.tensor([[2, 0], [1, 9]]).int(), "seq_lens": torch.tensor([3, 2]).int()}
        nd |= {"key": normal(6, 1, 16), "value": normal(6, 1, 32)}
        yield Sample(nd, in_c={"cache_mode": "Norm"})
        yield Sample(nd, key_cache=normal(3, 1, 2, 16), value_cache=normal(3, 2, 2, 16), in_c={"cache_mode": "PA_NZ"})
        yield Sample(nd, seq_offset=torch.tensor([0, 2]).int(), refused=(INVALID, "block_tables"))
        yield Sample(nd, value=normal(4, 1, 32), refused=(INVALID, "seq_lens"))

"""Copies sequences out of paged caches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.cache import gathering, paged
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
class GatherPaKvCache(gathering.Gathering):
    """Packs the first `seq_lens[b]` tokens of each sequence into `key` and `value`. Further rows stay as they are.

    Token `s` of sequence `b` is row `s % block_size` of block `block_tables[b, first + s // block_size]`, where `first`
    is `seq_offset[b] // block_size`. So an offset skips **whole blocks**, and its remainder is dropped. With
    `is_seq_lens_cumsum`, `seq_lens` holds the running totals, starting with 0.

    `key` and `value` are [T, N, D] or [T, N * D], each with the dtype of its cache. Those are the dtypes of
    `npu_scatter_pa_kv_cache`, less FP4. The caches are ND or NZ. In C, `cacheMode` says which, as `"Norm"` or
    `"PA_NZ"`. In PyTorch, caches whose shapes fit both are NZ if `key_cache` has the format FRACTAL_NZ.

    The tables are int32, or on the 950 also int64. A block that is used must lie within the cache, and the tokens must
    fit in the results. The chip gives zeros for the first, and drops tokens for the second, where uncann raises.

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

    key: Tensor
    value: Tensor
    cache_mode: str | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.cache_mode is not None:
            given.check_option("cache_mode", ("Norm", "PA_NZ"))
        self.check_tokens(given, _LAYOUTS[self.cache_mode])
        self.check_tables(given)
        return {"new_key": paged.updated(given, "key"), "new_value": paged.updated(given, "value")}

    def compute(self, new_key: Tensor, new_value: Tensor) -> None:
        places = self.places(min(len(new_key), len(new_value)))
        self.read(places, paged.start_from(self.key, new_key), paged.start_from(self.value, new_value))

    @staticmethod
    def samples() -> Iterator[Sample]:
        nd = {**gathering.sample_caches(), "key": normal(6, 1, 16), "value": normal(6, 1, 32)}
        yield Sample(nd, in_c={"cache_mode": "Norm"})
        yield Sample(nd, key_cache=normal(3, 1, 2, 16), value_cache=normal(3, 2, 2, 16), in_c={"cache_mode": "PA_NZ"})
        yield Sample(nd, seq_offset=torch.tensor([0, 2]).int(), refused=(INVALID, "block_tables"))
        yield Sample(nd, value=normal(4, 1, 32), refused=(INVALID, "seq_lens"))

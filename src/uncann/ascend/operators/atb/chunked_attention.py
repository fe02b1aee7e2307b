"""Chunked prefill: each sequence has several queries, and its keys are in a paged cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.atb.attending import NAMES, PackedAttention, sample_paged
from uncann.ascend.status import INVALID

_CACHES = "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table"
_OPTIONS = "int num_kv_heads, int num_heads, float scale_value"
_SPLITFUSE = f"{_CACHES}, Tensor context_lens, Tensor mask, Tensor seq_len, {_OPTIONS}"
_NAMES: dict[str, Any] = {"key": "key_cache", "value": "value_cache", "returns": (), **NAMES}
_NAMES |= {"query_lengths": "seq_len", "key_lengths": "context_lens"}
_COMPRESSED = 5


class _Chunks(PackedAttention):
    value: Tensor
    block_table: Tensor
    query_lengths: Tensor
    key_lengths: Tensor
    mask: Tensor

    def plan_chunks(self, given: Operands) -> Outputs:
        given.check_rank((1,), "query_lengths")
        return self.plan_paged(given, self.query_lengths.shape[0])


def _sample(**arguments: Any) -> Sample:
    return Sample(
        {**sample_paged(), "value": normal(3, 2, 2, 4), "query_lengths": torch.tensor([2, 0]).int()}, **arguments
    )


@vendor(Torch(f"_npu_paged_attention_splitfuse({_SPLITFUSE}, Tensor(a!) out) -> ()", **_NAMES))
class PagedAttentionSplitfuse(_Chunks):
    """The `seq_len[b]` queries of each sequence attend to its first `context_lens[b]` tokens in the caches.

    `query` is [T, N, D] and `out` is [T, N, Dv]. `mask` has the dtype of `query`, a row for each of the T queries, and
    a column for each key of the longest sequence. It is added to the scores, so -10000 or -inf hides a key.

    ```python
    query, cache = torch.randn(2, 4, 16).half().npu(), torch.randn(3, 4, 2, 16).half().npu()
    table, mask = torch.tensor([[2, 0]]).int().npu(), torch.full((2, 6), -1e4).triu(5).half().npu()
    keys, queries, out = torch.tensor([6]).int(), torch.tensor([2]).int(), torch.empty_like(query)
    torch_npu._npu_paged_attention_splitfuse(query, cache, cache, table, keys, mask, queries, 2, 4, 0.25, out)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/PagedAttentionSplitfuse.cpp",
        "op-plugin: test/test_custom_ops/test_atb_paged_attention_splitfuse.py",
    )

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((self.query.dtype,), "mask")
        given.check_rank((2,), "mask")
        return self.plan_chunks(given)

    def compute(self, out: Tensor) -> None:
        queries = self.query_lengths.tolist()
        segments = self.segments(queries, keys := self.paged_lengths(len(queries)))
        if self.mask.shape[0] < sum(queries) or self.mask.shape[1] < max(keys, default=0):
            raise self.given.refusal(
                "mask", f"shape must be at least {[sum(queries), max(keys)]}", list(self.mask.shape)
            )
        masks = [self.mask[each.first_query : each.first_query + each.queries, : each.keys] for each in segments]
        self.fill(out, self.value, segments, masks)

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield _sample(mask=normal(2, 4))
        yield _sample(mask=normal(2, 2), refused=(INVALID, "mask"))


@vendor(
    Torch(
        f"_npu_flash_attention_qlens({_CACHES}, Tensor mask, Tensor seq_len, Tensor context_lens, {_OPTIONS}, "
        "Tensor(a!) out) -> ()",
        **_NAMES,
    ),
    Torch(
        f"_npu_paged_attention_splitfuse_v2({_SPLITFUSE}, *, int? mask_type={_COMPRESSED}, Tensor(a!) out) -> ()",
        **_NAMES,
    ),
)
class PrefixAttention(_Chunks):
    """Causal attention of each sequence's last `seq_len[b]` tokens to all its `context_lens[b]` tokens in the caches.

    `query` is [T, N, D] and `out` is [T, N, Dv]. `mask` is a compressed one: a triangle that stands for the causal mask
    of any length, and whose values uncann does not read. It is [128, 128], and for `splitfuse_v2` [2048, 2048], with
    or without leading dimensions of 1, or those in NZ. `mask_type` can only be 5, which means that mask.

    ```python
    query, cache = torch.randn(2, 4, 16).half().npu(), torch.randn(3, 4, 2, 16).half().npu()
    table, mask = torch.tensor([[2, 0]]).int().npu(), torch.full((128, 128), -1e4).triu(1).half().npu()
    keys, queries, out = torch.tensor([6]).int(), torch.tensor([2]).int(), torch.empty_like(query)
    torch_npu._npu_flash_attention_qlens(query, cache, cache, table, mask, queries, keys, 2, 4, 0.25, out)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/SelfAttentionQlensAtb.cpp",
        "op-plugin: op_plugin/ops/atb/PagedAttentionSplitfuseV2.cpp",
        "op-plugin: test/test_custom_ops/test_atb_flash_attention_qlens.py",
        "op-plugin: test/test_custom_ops/test_atb_paged_attention_splitfuse_v2.py",
    )

    mask_type: int | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.mask_type is not None:
            given.check_option("mask_type", (_COMPRESSED,))
        self.check_triangle(given, 128, 2048)
        return self.plan_chunks(given)

    def compute(self, out: Tensor) -> None:
        queries = self.query_lengths.tolist()
        self.fill(out, self.value, self.segments(queries, self.paged_lengths(len(queries)), is_causal=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield _sample(mask=normal(128, 128))
        yield _sample(mask=normal(2, 3), refused=(INVALID, "mask"))

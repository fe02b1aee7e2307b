"""One step of decoding: each sequence has one query, and its keys are in a paged cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.operators.atb.attending import NAMES, PackedAttention, sample_paged
from uncann.ascend.status import INVALID

_OPTIONS = "int num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor context_lens"
_PARAMETERS = f"Tensor query, Tensor key_cache, Tensor value_cache, {_OPTIONS}, Tensor(a!) out"
_NAMES: dict[str, Any] = {"key": "key_cache", "key_lengths": "context_lens", **NAMES}
_SOURCES = (
    "op-plugin: op_plugin/ops/atb/PagedAttentionAtb.cpp",
    "op-plugin: test/test_custom_ops/test_atb_paged_attention.py",
    "atb: src/ops/ops_infer/paged_attention",
)


class _Decoding(PackedAttention):
    block_table: Tensor
    key_lengths: Tensor

    def decode(self, out: Tensor, value: Tensor | None) -> None:
        self.fill(out, value, self.segments([1] * len(self.query), self.paged_lengths(len(self.query))))

    def plan_step(self, given: Operands) -> Outputs:
        given.check_rank((2, 3), "query")
        return self.plan_paged(given)


@vendor(
    Torch(
        f"_npu_paged_attention({_PARAMETERS}, *, Tensor? workspace=None) -> ()",
        returns=(),
        value="value_cache",
        **_NAMES,
    )
)
class PagedAttention(_Decoding):
    """Query `b` attends to the first `context_lens[b]` tokens of sequence `b` in the caches.

    `query` is [B, N, D] and `out` is [B, N, Dv]. The table and the lengths may have further entries. `workspace` is not
    used.

    ```python
    query, cache = torch.randn(1, 4, 16).half().npu(), torch.randn(3, 4, 2, 16).half().npu()
    table, lengths, out = torch.tensor([[2, 0]]).int().npu(), torch.tensor([6]).int(), torch.empty_like(query)
    torch_npu._npu_paged_attention(query, cache, cache, 2, 4, 0.25, table, lengths, out)
    ```
    """

    sources = _SOURCES

    value: Tensor
    workspace: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        return self.plan_step(given)

    def compute(self, out: Tensor) -> None:
        self.decode(out, self.value)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {**sample_paged(), "value": normal(3, 2, 2, 4)}
        yield Sample(common)
        yield Sample(common, key_lengths=torch.tensor([3, 3]).int(), refused=(INVALID, "block_table"))
        yield Sample(common, key_lengths=torch.tensor([5, 1]).int(), refused=(INVALID, "key_lengths"))
        yield Sample(common, key_heads=3, refused=(INVALID, "key_heads"))


@vendor(Torch(f"_npu_paged_attention_get_workspace({_PARAMETERS}) -> Tensor", value="value_cache", **_NAMES))
class PagedAttentionWorkspace(_Decoding):
    """The workspace for `_npu_paged_attention`, whose other arguments it takes and checks.

    It is an empty uint8 tensor, since uncann needs none. `out` is not written.

    ```python
    query, cache = torch.randn(1, 4, 16).half().npu(), torch.randn(3, 4, 2, 16).half().npu()
    table, lengths, out = torch.tensor([[2, 0]]).int().npu(), torch.tensor([6]).int(), torch.empty_like(query)
    workspace = torch_npu._npu_paged_attention_get_workspace(query, cache, cache, 2, 4, 0.25, table, lengths, out)
    ```
    """

    sources = _SOURCES

    value: Tensor
    out: Tensor

    def plan(self, given: Operands) -> Outputs:
        self.plan_step(given)
        return {"workspace": Spec((0,), torch.uint8)}

    def compute(self, workspace: Tensor) -> None:
        """Do nothing: the workspace is empty."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(sample_paged(), value=normal(3, 2, 2, 4))


@vendor(
    Torch(
        f"_npu_paged_attention_mla(Tensor query, Tensor key_cache, {_OPTIONS}, int mla_vheadsize, "
        "Tensor(a!) out) -> ()",
        returns=(),
        **_NAMES,
    )
)
class PagedAttentionMla(_Decoding):
    """`_npu_paged_attention` for latent attention, where a value is the first `mla_vheadsize` elements of its key.

    The cache has one head, and `out` is [B, N, mla_vheadsize].

    ```python
    query, cache = torch.randn(1, 4, 48).half().npu(), torch.randn(3, 4, 1, 48).half().npu()
    table, lengths, out = torch.tensor([[2, 0]]).int().npu(), torch.tensor([6]).int(), query.new_empty(1, 4, 32)
    torch_npu._npu_paged_attention_mla(query, cache, 1, 4, 0.25, table, lengths, 32, out)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/PagedAttentionMlaAtb.cpp",
        "op-plugin: test/test_custom_ops/test_atb_paged_attention_mla.py",
        _SOURCES[2],
    )

    mla_vheadsize: int

    def plan(self, given: Operands) -> Outputs:
        self.check_heads(given)
        given.check_option("key_heads", (1,))
        tokens, width = self.sizes_of(given, "query", self.heads)
        given.check_between("mla_vheadsize", 1, width)
        self.plan_out(given, tokens, self.mla_vheadsize)
        return self.plan_step(given)

    def compute(self, out: Tensor) -> None:
        self.decode(out, None)

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(sample_paged(), key=normal(3, 2, 1, 8), key_heads=1, mla_vheadsize=4)
        yield Sample(sample_paged(), mla_vheadsize=4, refused=(INVALID, "key_heads"))

"""Attention within packed sequences, which have no cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.atb.attending import NAMES, PackedAttention
from uncann.ascend.operators.attention.problem import Segment
from uncann.ascend.status import INVALID

_OPTIONS = "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads"
_UNMASKED = f"Tensor query, Tensor key, Tensor value, {_OPTIONS}"
_MASKED = f"Tensor query, Tensor key, Tensor value, Tensor mask, {_OPTIONS}"
_NAMES: dict[str, Any] = {"query_lengths": "seq_len", "returns": (), **NAMES}
_COMPRESSED = 3


@vendor(
    Torch(f"_npu_flash_attention({_MASKED}, Tensor(a!) out) -> ()", **_NAMES),
    Torch(f"_npu_flash_attention_v3({_MASKED}, *, int? mask_type={_COMPRESSED}, Tensor(a!) out) -> ()", **_NAMES),
    Torch(f"_npu_flash_attention_unpad({_UNMASKED}, Tensor(a!) out) -> ()", **_NAMES),
    Torch(f"_npu_flash_attention_unpad_v2({_UNMASKED}, *, int? kernel_type=0, Tensor(a!) out) -> ()", **_NAMES),
)
class SelfAttention(PackedAttention):
    """Each of the packed sequences attends to itself.

    `query` is [T, N, D], `key` [T, Nkv, D], `value` [T, Nkv, Dv] and `out` [T, N, Dv]. Each may have its heads joined,
    or T split into B and a length. `seq_len` is [B], or [2, B] with the lengths of the queries and then of the keys.

    | Form | Mask |
    |---|---|
    | `_npu_flash_attention` | [S, S], [B, S, S] or [B, 1, S, S], where B may be 1 and no sequence is longer than S |
    | `_v3` | Causal. `mask` is a triangle of [128, 128] or [2048, 2048], or that in NZ, whose values are not read |
    | `_unpad`, `_unpad_v2` | None |

    The first form's mask has the dtype of `query`, and **its meaning depends on that**. A float16 one is added to the
    scores, so -10000 hides a key. In bfloat16, 1 hides a key and 0 shows it. uncann takes all but 0 for 1.

    `mask_type` can only be 3. `kernel_type` is 0, or 2 for the 310P's approximate exponential, which is exact here.

    ```python
    query, key, value, out = torch.randn(4, 5, 2, 16).half().npu()
    mask, lengths = torch.full((3, 3), -1e4).triu(1).half().npu(), torch.tensor([3, 2]).int()
    torch_npu._npu_flash_attention(query, key, value, mask, lengths, 0.25, 2, 2, out)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/SelfAttention*.cpp",
        "op-plugin: test/test_custom_ops/test_atb_flash_attention*.py",
        "atb: src/ops/ops_infer/self_attention",
        "atb: tests/apitest/kernelstest/mix/test_flash_attention.py",
    )

    value: Tensor
    query_lengths: Tensor
    mask: Tensor | None = None
    mask_type: int | None = None
    kernel_type: int | None = None

    def plan(self, given: Operands) -> Outputs:
        for role, choices in (("mask_type", (_COMPRESSED,)), ("kernel_type", (0, 2))):
            if given[role] is not None:
                given.check_option(role, choices)
        self.check_heads(given)
        tokens, width = self.sizes_of(given, "query", self.heads)
        (keys, key_width), (values, value_width) = (self.sizes_of(given, r, self.key_heads) for r in ("key", "value"))
        if key_width != width:
            raise given.refusal("key", f"must have heads of the size of query's, {width}", key_width)
        if values != keys:
            raise given.refusal("value", f"must have as many tokens as key, {keys}", values)
        given.check_rank((1, 2), "query_lengths")
        sequences = self.query_lengths.shape[-1]
        given.check_shape("query_lengths", (sequences,), (2, sequences))
        self.is_causal = given.has("mask_type")
        if self.is_causal:
            self.check_triangle(given, 128, 2048)
        elif self.mask is not None:
            given.check_dtype((self.query.dtype,), "mask")
            given.check_rank((2, 4), "mask")
            outer = [(), (1,), (sequences,), (1, 1), (sequences, 1)]
            given.check_shape("mask", *((*each, *self.mask.shape[-2:]) for each in outer))
        return self.plan_out(given, tokens, value_width)

    def added(self, mask: Tensor) -> Tensor:
        return mask.masked_fill(mask != 0, -torch.inf) if mask.dtype == torch.bfloat16 else mask

    def _masks(self, mask: Tensor, segments: list[Segment]) -> list[Tensor]:
        """Each sequence's own part of `mask`."""
        rows, columns = max(each.queries for each in segments), max(each.keys for each in segments)
        if mask.shape[-2] < rows or mask.shape[-1] < columns:
            raise self.given.refusal("mask", f"shape must end in at least {[rows, columns]}", list(mask.shape))
        masks = (mask[:, 0] if mask.ndim == 4 else mask).expand(len(segments), -1, -1)
        return [own[: each.queries, : each.keys] for own, each in zip(masks, segments, strict=True)]

    def compute(self, out: Tensor) -> None:
        queries, keys = self.query_lengths.expand(2, -1).tolist()
        segments = self.segments(queries, keys, is_causal=self.is_causal)
        is_added = self.mask is not None and not self.is_causal and segments
        self.fill(out, self.value, segments, self._masks(self.given["mask"], segments) if is_added else None)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"query": normal(3, 2, 8), "key": normal(3, 1, 8), "value": normal(3, 1, 4), "out": normal(3, 2, 4)}
        common |= {"query_lengths": torch.tensor([2, 1]).int()}
        options = {"heads": 2, "key_heads": 1, "scale": 0.3}
        yield Sample(common | options)
        yield Sample(common | options, mask=torch.ones(128, 128).triu(1).bfloat16())
        yield Sample(common | options, query_lengths=torch.tensor([2, 2]).int(), refused=(INVALID, "query_lengths"))

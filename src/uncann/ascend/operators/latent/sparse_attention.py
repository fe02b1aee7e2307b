"""Latent attention over the keys that each query has chosen, and its backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Placeholder, Sample, Torch, like, normal, vendor
from uncann.ascend.operators.latent import sparse_steps as steps
from uncann.ascend.operators.latent.sequences import (
    BACKWARD_MASK,
    C_MASK,
    WINDOW,
    Chosen,
    by_token,
    gather,
    is_flat,
    scatter_add,
)
from uncann.ascend.status import TILING

SEQUENCES = "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None"
OPTIONS = (
    f'int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3, {WINDOW}, '
    "int attention_mode=0"
)
NAMES: dict[str, Any] = {
    "query_lengths": "actual_seq_lengths_query",
    "key_lengths": "actual_seq_lengths_kv",
    "layout_key": "layout_kv",
}
C_LENGTHS = "actualSeqLengthsQueryOptional, actualSeqLengthsKvOptional"
C_OPTIONS = (
    f"int64_t sparseBlockSizeOptional, const char* layoutQueryOptional, const char* layoutKvOptional, {C_MASK}, "
    "int64_t attentionMode"
)
_C_LENGTH_NAMES: dict[str, Any] = dict(zip(("query_lengths", "key_lengths"), C_LENGTHS.split(", "), strict=True))
C_NAMES: dict[str, Any] = _C_LENGTH_NAMES | {"layout_key": "layoutKvOptional"}

_LARGEST_BLOCK = 128
_DIFFERENTIATED = ("query", "key", "value", "query_rope", "key_rope")


def _in_c(version: str, further: str) -> C:
    return C(
        f"SparseFlashAttention{version}(query, key, value, sparseIndices, blockTableOptional, {C_LENGTHS}, "
        f"queryRopeOptional, keyRopeOptional, {further}double scaleValue, {C_OPTIONS}, bool returnSoftmaxLse, "
        "attentionOut, softmaxMax?, softmaxSum?)",
        **C_NAMES,
    )


@vendor(
    Torch(
        "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, "
        f"*, {SEQUENCES}, Tensor? query_rope=None, Tensor? key_rope=None, {OPTIONS}, bool return_softmax_lse=False, "
        "Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
        **NAMES,
    ),
    _in_c("", ""),
    _in_c("V2", "sinksOptional, "),
)
class SparseFlashAttention(steps.SparseAttentionBase):
    """`softmax(scale_value * (query @ key.T + query_rope @ key_rope.T)) @ value`, over each query's chosen keys.

    `query` has at most 128 heads of 512, in float16 or bfloat16 like `key` and `value`. The rotary parts have heads of
    64, and may both be None. `attention_mode` must be 2, although its default is 0. Pass the same tensor as `key` and
    `value`: the chip may read one for the other, where uncann reads each.

    On the 910B, `sparse_block_size` may be a power of two up to 128, and index `i` then stands for that many keys from
    `i * sparse_block_size`. On the 950, `sinks`, float32 [N], gives each head one more score, whose value is zero.

    The results are the output, in the shape of `query`, and with `return_softmax_lse` two statistics, which are
    otherwise empty: the largest score, and the sum of `exp(score - largest)`. They are float32 [B, 1, S, N] or
    [1, T, N], and count the sink. A query without keys gives zeros, but for its sink.

    The output's gradient needs `return_softmax_lse`, and keys that are not paged. `sinks` gets none.

    ```python
    query, kv = torch.randn(1, 1, 2, 512).half().npu(), torch.randn(1, 4, 1, 512).half().npu()
    indices = torch.tensor([[[[2, -1]]]]).int().npu()
    out, _, _ = torch_npu.npu_sparse_flash_attention(query, kv, kv, indices, 0.04, attention_mode=2)
    assert torch.equal(out[0, 0, 0], kv[0, 2, 0])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/SparseFlashAttentionKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_sparse_flash_attention.md",
        "ops-transformer: attention/sparse_flash_attention/tests/pytest at 3b9c5d73",
        "vllm-ascend: csrc/attention/sparse_flash_attention",
    )

    value: Tensor
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    attention_mode: int
    return_softmax_lse: bool = False

    def plan(self, given: Operands) -> Outputs:
        self.check_forward(given, _LARGEST_BLOCK)
        self.check_unquantized(given)
        statistic = self.statistics_spec() if self.return_softmax_lse else Placeholder((0,), torch.float32)
        return {"attention": like(self.query), "softmax_max": statistic, "softmax_sum": statistic}

    def stored(self, tile: Chosen) -> tuple[list[Tensor], Tensor | None]:
        tensors = [self.value, *self.parts("key")]
        if all(is_flat(tensor) and tensor.stride(-1) == 1 for tensor in tensors):  # each token is a page
            return [by_token(tensor)[:, None] for tensor in tensors], tile.slots.int()
        return [gather(tensor, tile.slots)[:, None] for tensor in tensors], None

    def compute(self, attention: Tensor, softmax_max: Tensor | None, softmax_sum: Tensor | None) -> None:
        statistics = (found for found in (softmax_max, softmax_sum) if found is not None)
        self.attend(self.parts("query"), attention, *statistics)

    def gradient(
        self, grad_attention: Tensor, attention: Tensor, softmax_max: Tensor, softmax_sum: Tensor
    ) -> dict[str, Tensor]:
        self.given.check_option("return_softmax_lse", (True,), "for a backward pass", status=TILING)
        self.given.check_option("layout_key", self.layouts[:1], "for a backward pass", status=TILING)
        grads = torch.ops.npu.npu_sparse_flash_attention_grad(
            *(self.query, self.key, self.value, self.sparse_indices, grad_attention, attention),
            *(softmax_max, softmax_sum, self.scale_value, self.sparse_block_size, self.query_rope, self.key_rope),
            *(self.query_lengths, self.key_lengths, self.layout_query, self.sparse_mode),
        )
        return dict(zip(_DIFFERENTIATED, grads, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        call = steps.sample() | steps.sample_lengths() | {"value": normal(4, 1, steps.LATENT), "layout_key": "TND"}
        yield Sample(call, attention_mode=2, return_softmax_lse=True)
        yield Sample(call, attention_mode=0, refused=(TILING, "attention_mode"))


def _grad_in_c(version: str, sinks: str, d_sinks: str) -> C:
    return C(
        f"SparseFlashAttentionGrad{version}(query, key, value?, sparseIndices, dOut, out, softmaxMax, softmaxSum, "
        f"{sinks}{C_LENGTHS}, queryRopeOptional, keyRopeOptional, double scaleValue, int64_t sparseBlockSize, "
        f"const char* layoutOptional, {C_MASK}, bool deterministic, dQueryOut, dKeyOut, dValueOut?, "
        f"dQueryRopeOutOptional, dKeyRopeOutOptional{d_sinks})",
        layout_query="layoutOptional",
        **_C_LENGTH_NAMES,
    )


@vendor(
    Torch(
        "npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, Tensor d_out, "
        "Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, int sparse_block_size, "
        "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, "
        f'str? layout="BSND", {BACKWARD_MASK}, int? attention_mode=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)',
        returns=[f"d_{role}" for role in _DIFFERENTIATED],
        layout_query="layout",
        query_lengths="actual_seq_qlen",
        key_lengths="actual_seq_kvlen",
    ),
    _grad_in_c("", "", ""),
    _grad_in_c("V2", "sinksOptional, ", ", dSinksOptional"),
)
class SparseFlashAttentionGrad(steps.SparseAttentionBase):
    """The gradients of `query`, `key`, `value`, `query_rope` and `key_rope`, from `d_out` and the forward results.

    The last two are empty without the rotary parts. `attention_mode` and `deterministic` change nothing. In C, a null
    `value` stands for `key`, whose gradient is then the sum of both. There, version 2 also gives that of `sinks`.

    ```python
    query, kv = torch.randn(1, 1, 2, 512).half().npu(), torch.randn(1, 4, 1, 512).half().npu()
    tensors = query, kv, kv, torch.tensor([[[[2, -1]]]]).int().npu()
    results = torch_npu.npu_sparse_flash_attention(*tensors, 0.04, attention_mode=2, return_softmax_lse=True)
    d_value = torch_npu.npu_sparse_flash_attention_grad(*tensors, torch.ones_like(query), *results, 0.04, 1)[2]
    assert d_value[0, :, 0, 0].tolist() == [0, 0, 2, 0]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/SparseFlashAttentionGradKernelNpuOpApi.cpp",
        "ops-transformer: attention/sparse_flash_attention_grad/docs at a9ef48bf",
    )

    value: Tensor | None
    d_out: Tensor
    out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    attention_mode: int | None = 0
    deterministic: bool = False

    def plan(self, given: Operands) -> Outputs:
        self.check_attention(given)
        self.check_block(given, _LARGEST_BLOCK)
        self.check_unquantized(given)
        self.check_statistics(given)
        given.check_matches(like(self.query), "d_out", "out")
        absent = Placeholder((0,), self.query.dtype)
        return {
            f"d_{role}": absent if given[role] is None else like(given[role]) for role in (*_DIFFERENTIATED, "sinks")
        }

    def compute(
        self,
        d_query: Tensor,
        d_key: Tensor,
        d_value: Tensor | None,
        d_query_rope: Tensor | None,
        d_key_rope: Tensor | None,
        d_sinks: Tensor | None,
    ) -> None:
        tiles, d_out, out = self.tiles(), by_token(self.d_out), by_token(self.out)
        most, total = (found.reshape(-1, out.shape[1], 1) for found in (self.softmax_max, self.softmax_sum))
        d_queries = [by_token(part.zero_()) for part in (d_query, d_query_rope) if part is not None]
        sums = {
            part: torch.zeros_like(part, dtype=torch.float32)
            for part in (d_key, d_key_rope, d_value)
            if part is not None
        }
        if d_sinks is not None:
            d_sinks.zero_()
        for tile, queries, keys in tiles:
            rows, grad = tile.rows, d_out[tile.rows].float()
            values = keys[0] if self.value is None else gather(self.value, tile.slots).float()
            p = steps.probabilities(self.scores(queries, keys), tile.skipped[:, None], most[rows], total[rows])
            scatter_add(sums[d_key if d_value is None else d_value], tile.slots, p.mT @ grad)
            # d_scores = p * (d_out @ value.T - sum(d_out * out))
            mean = (grad * out[rows]).sum(-1, keepdim=True)
            d_scores = (grad @ values.mT).sub_(mean).mul_(p).mul_(self.scale_value)
            for query, key, of_query, of_key in zip(queries, keys, d_queries, sums.values(), strict=False):
                of_query[rows] = d_scores @ key
                scatter_add(of_key, tile.slots, d_scores.mT @ query)
            if d_sinks is not None and self.sinks is not None:
                d_sinks -= ((self.sinks[:, None] - most[rows]).exp_() / total[rows] * mean).sum((0, 2))
        for part, summed in sums.items():
            part.copy_(summed)

    @staticmethod
    def samples() -> Iterator[Sample]:
        call = steps.sample(statistics=True) | steps.sample_lengths() | {"sparse_block_size": 1}
        call |= {"value": normal(4, 1, steps.LATENT), "out": normal(2, 2, steps.LATENT)}
        yield Sample(call, d_out=normal(2, 2, steps.LATENT))
        yield Sample(call, d_out=call["out"], sparse_block_size=3, refused=(TILING, "sparse_block_size"))

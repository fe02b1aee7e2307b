"""The lightning indexer, which chooses each query's keys, in 16 and in 8 bits."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Placeholder, Sample, Spec, Torch, normal, vendor
from uncann.ascend.operators.latent import elements
from uncann.ascend.operators.latent.sequences import C_MASK, PAGED, WINDOW, OverSequences, by_token, gather
from uncann.ascend.operators.quant.codes import decode
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import TILING

HEAD_SIZE, MAX_HEADS = 128, 64
LENGTHS: dict[str, Any] = {"query_lengths": "actual_seq_lengths_query", "key_lengths": "actual_seq_lengths_key"}

_KEYWORDS = (
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, "
    f'str layout_query="BSND", str layout_key="BSND", int sparse_count=2048, int sparse_mode=3, {WINDOW}'
)
_C_TENSORS = "actualSeqLengthsQueryOptional, actualSeqLengthsKeyOptional, blockTableOptional"
_C_OPTIONS = f"const char* layoutQueryOptional, const char* layoutKeyOptional, int64_t sparseCount, {C_MASK}"
_C_LENGTHS: dict[str, Any] = {
    "query_lengths": "actualSeqLengthsQueryOptional",
    "key_lengths": "actualSeqLengthsKeyOptional",
}
_COUNT = 2048
_INT8_SHRINK = 1024


def check_weights(given: Operands, query: str) -> None:
    given.check_dtype((given[query].dtype, torch.float32), "weights", status=TILING)
    given.check_shape("weights", given[query].shape[:-1], status=TILING)


def _best(scores: Tensor, unseen: Tensor, count: int) -> Tensor:
    """The places of each row's largest, in order, and the earlier of equals first. It is a stable `topk`."""
    bits = (scores.float() + 0).view(torch.int32)  # which has no -0
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32
    ordered += torch.arange(scores.shape[1], 0, -1, device=scores.device)
    return ordered.masked_fill_(unseen, torch.iinfo(torch.int64).min).topk(count).indices


class _Indexer(OverSequences):
    weights: Tensor
    sparse_count: int = _COUNT

    def _shape(self, given: Operands) -> tuple[int, ...]:
        """The shape of the results."""
        self.check_layouts(given, MAX_HEADS)
        self.check_head_size(given, HEAD_SIZE, "query", "key")
        return (*self.query.shape[:-2], 1, self.sparse_count)

    def _keys(self, slots: Tensor) -> tuple[Tensor, ...]:
        """What `_scores` needs of a sequence's keys."""
        raise NotImplementedError

    def _scores(self, query: Tensor, weights: Tensor, *keys: Tensor) -> Tensor:
        """The scores, [queries, keys], from [queries, N, D] and [queries, N, 1]."""
        raise NotImplementedError

    def _choose(self, weights: Tensor, indices: Tensor, values: Tensor | None) -> None:
        spans, query, device = self.spans(), by_token(self.query), indices.device
        weights, indices = by_token(weights[..., None]), indices.fill_(-1).flatten(0, -2)
        values = None if values is None else values.fill_(-math.inf).flatten(0, -2)
        for span in spans:
            positions, seen = torch.arange(span.keys, device=device), span.seen(device)
            keys = self._keys(span.slots(positions))
            for own, rows in span.tiles(query.shape[1] * span.keys, device):
                width = span.keys - (span.queries - own.stop if span.is_causal else 0)
                scores = self._scores(query[rows], weights[rows], *(part[:width] for part in keys))
                unseen, count = positions[:width] >= seen[own], min(width, self.sparse_count)
                order = _best(scores, unseen, count)
                if values is not None:
                    values[rows, :count] = scores.gather(1, order).masked_fill_(unseen[:, :count], -math.inf)
                indices[rows, :count] = order.masked_fill_(unseen[:, :count], -1)


@vendor(
    Torch(
        f"npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, {_KEYWORDS}, bool return_value=False)"
        " -> (Tensor, Tensor)",
        **LENGTHS,
    ),
    C(
        f"LightningIndexer(query, key, weights, {_C_TENSORS}, {_C_OPTIONS}, bool returnValues, sparseIndicesOut, "
        "sparseValuesOut?)",
        return_value="returnValues",
        **_C_LENGTHS,
    ),
)
class LightningIndexer(_Indexer):
    """Scores the keys that each query sees, and returns the indices of the best `sparse_count`, and their scores.

    `score[j] = sum(weights[n] * relu(query[n] @ key[j]) for n in heads)`. `query` has at most 64 heads of 128, in
    float16 or bfloat16 like `key`. `weights` has one value for each head of each query, in that dtype or float32.
    `sparse_count` is from 1 to 2048, or a multiple of 1024 up to 8192.

    Both results have [1, sparse_count] in place of a query's [N, D]. The best key comes first, and of equal ones the
    earlier. Where the keys run out, and for a query beyond its sequence's length, the index is -1 and the score is
    -inf. The scores have the dtype of `query`, and are empty without `return_value`. They have a gradient, unless the
    keys are paged.

    ```python
    query, key = torch.ones(1, 2, 8, 128).half().npu(), torch.ones(1, 3, 1, 128).half().npu()
    indices, _ = torch_npu.npu_lightning_indexer(query, key, query[..., 0], sparse_count=3)
    assert indices[0, :, 0].tolist() == [[0, 1, -1], [0, 1, 2]]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/LightningIndexerKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_lightning_indexer.md",
        "vllm-ascend: csrc/attention/lightning_indexer",
    )

    return_value: bool = False

    def plan(self, given: Operands) -> Outputs:
        shape, count = self._shape(given), self.sparse_count
        given.check_dtype(HALVES, "query", status=TILING)
        given.check_dtype((self.query.dtype,), "key", status=TILING)
        check_weights(given, "query")
        if not (0 < count <= _COUNT or count in range(3072, 8193, 1024)):
            expected = "must be from 1 to 2048, or a multiple of 1024 up to 8192"
            raise given.refusal("sparse_count", expected, count, TILING)
        values = Spec(shape, self.query.dtype) if self.return_value else Placeholder((0,), self.query.dtype)
        return {"sparse_indices": Spec(shape, torch.int32), "sparse_values": values}

    def _keys(self, slots: Tensor) -> tuple[Tensor, ...]:
        return (gather(self.key, slots).float(),)

    def _scores(self, query: Tensor, weights: Tensor, *keys: Tensor) -> Tensor:
        return (query.float() @ keys[0].T).relu_().mul_(weights.float()).sum(1)

    def compute(self, sparse_indices: Tensor, sparse_values: Tensor | None) -> None:
        self._choose(self.weights, sparse_indices, sparse_values)

    def has_gradient(self, output: str) -> bool:
        return self.return_value

    def gradient(self, grad_sparse_values: Tensor, sparse_indices: Tensor) -> dict[str, Tensor]:
        self.given.check_option("layout_key", self.layouts[:1], "for a backward pass", status=TILING)
        tensors = self.query, self.key, grad_sparse_values, sparse_indices, self.weights
        options = self.query_lengths, self.key_lengths, self.layout_query, self.sparse_mode
        grads = torch.ops.npu.npu_lightning_indexer_grad(*tensors, *options)
        return dict(zip(("query", "key", "weights"), grads, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        call = {"query": normal(1, 3, 8, 128), "key": normal(1, 4, 1, 128), "weights": normal(1, 3, 8)}
        yield Sample(call, sparse_count=2, return_value=True)
        pages = {"key": normal(2, 16, 1, 128), "layout_key": PAGED, "block_table": torch.tensor([[1, 0]]).int()}
        yield Sample(call | pages, key_lengths=torch.tensor([18]).int(), sparse_count=20)
        yield Sample(call, sparse_count=2049, refused=(TILING, "sparse_count"))


@vendor(
    Torch(
        "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale, "
        f"Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode, *, {_KEYWORDS}, int? query_dtype=None, "
        "int? key_dtype=None) -> Tensor",
        **LENGTHS,
    ),
    C(
        f"QuantLightningIndexer(query, key, weights, queryDequantScale, keyDequantScale, {_C_TENSORS}, "
        f"int64_t queryQuantMode, int64_t keyQuantMode, {_C_OPTIONS}, out)",
        **_C_LENGTHS,
    ),
)
class QuantLightningIndexer(_Indexer):
    """The indices of `npu_lightning_indexer`, for a `query` and a `key` of 8 bits, each with its scales.

    Each head's weight is multiplied by its `query_dequant_scale`, and each key's score by its `key_dequant_scale`. A
    scale has its tensor's shape without the last dimension. Both `*_quant_mode` are 0, and `sparse_count` is from 1 to
    2048.

    On the 910B, the two tensors are int8, and `weights` and the scales are float16. The 950 also takes E4M3, and
    hifloat8 as uint8 with `torch_npu.hifloat8` as `query_dtype` and `key_dtype`. There `weights` may be bfloat16, with
    float32 scales.

    Close scores are ranked as in the vendor's reference. For int8, each head's weight times its scale, and its
    `relu(query @ key) / 1024`, are rounded to float16. For the other two, the score is rounded to bfloat16.

    ```python
    query, key = torch.ones(1, 1, 8, 128).char().npu(), torch.ones(1, 3, 1, 128).char().npu()
    ones, key_scale = torch.ones(1, 1, 8).half().npu(), torch.tensor([[[2], [1], [3]]]).half().npu()
    indices = torch_npu.npu_quant_lightning_indexer(query, key, ones, ones, key_scale, 0, 0, sparse_count=2)
    assert indices.flatten().tolist() == [2, 0]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/QuantLightningIndexerKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_quant_lightning_indexer.md",
        "ops-transformer: attention/quant_lightning_indexer/tests/pytest at 50b0a38b",
    )

    query_dequant_scale: Tensor
    key_dequant_scale: Tensor
    query_quant_mode: int
    key_quant_mode: int
    query_dtype: int | None = None
    key_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        shape = self._shape(given)
        self.kind = elements.check_pair(given, "query", "key")
        given.check_between("sparse_count", 1, _COUNT, status=TILING)
        is_950 = self.chip == ASCEND_950
        given.check_dtype(HALVES if is_950 else (torch.float16,), "weights", status=TILING)
        given.check_shape("weights", self.query.shape[:-1], status=TILING)
        for role in ("query", "key"):
            scale, dtypes = f"{role}_dequant_scale", (torch.float16, torch.float32) if is_950 else (torch.float16,)
            given.check_option(f"{role}_quant_mode", (0,), status=TILING)
            given.check_dtype(dtypes, scale, status=TILING)
            given.check_shape(scale, given[role].shape[:-1], status=TILING)
        return {"out": Spec(shape, torch.int32)}

    def _keys(self, slots: Tensor) -> tuple[Tensor, ...]:
        scales = gather(self.key_dequant_scale[..., None], slots)
        return decode(gather(self.key, slots), self.kind), scales[:, 0].float()

    def _scores(self, query: Tensor, weights: Tensor, *keys: Tensor) -> Tensor:
        products = (decode(query, self.kind) @ keys[0].T).relu_()
        if self.kind == elements.INT8:
            products, weights = products.div_(_INT8_SHRINK).half().float(), weights.half().float()
        scores = (weights.mT @ products)[:, 0].mul_(keys[1])
        return scores if self.kind == elements.INT8 else scores.bfloat16()

    def compute(self, out: Tensor) -> None:
        self._choose(self.weights.float() * self.query_dequant_scale, out, None)

    @staticmethod
    def samples() -> Iterator[Sample]:
        call: dict[str, Any] = {"weights": normal(1, 3, 8).half(), "query_quant_mode": 0, "key_quant_mode": 0}
        for role, shape in {"query": (1, 3, 8), "key": (1, 4, 1)}.items():
            call |= {role: (normal(*shape, 128) * 20).char(), f"{role}_dequant_scale": torch.rand(shape).half()}
        yield Sample(call, sparse_count=3)
        yield Sample(call, key=normal(1, 4, 1, 128), refused=(TILING, "key"))

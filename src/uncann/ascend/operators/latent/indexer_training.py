"""Training the lightning indexer: its backward pass, alone and fused with the loss that makes it follow attention."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Spec, Torch, like, normal, vendor
from uncann.ascend.operators.latent import indexer, sparse_steps
from uncann.ascend.operators.latent.sequences import (
    BACKWARD_MASK,
    C_MASK,
    CAUSAL,
    Chosen,
    OverSequences,
    by_token,
    gather,
    scatter_add,
)
from uncann.ascend.status import TILING

_LEAST_PROBABILITY = 1e-8
_LEAST_MASS = 1e-30


class _Backward:
    """The indexer's gradients, a tile at a time: `scores`, then `add` with their gradient, and at the end `finish`."""

    def __init__(self, query: Tensor, key: Tensor, weights: Tensor, *outputs: Tensor) -> None:
        self.query, self.key, self.weights = by_token(query), key, by_token(weights[..., None])
        d_query, self.d_key, d_weights = outputs
        self.d_query, self.d_weights = by_token(d_query.zero_()), by_token(d_weights.zero_()[..., None])
        self.total = key.new_zeros(key.shape, dtype=torch.float32)

    def scores(self, tile: Chosen) -> Tensor:
        """A tile's scores, [queries, 1, keys]."""
        self.tile, self.keys = tile, gather(self.key, tile.slots).float()
        self.products = (self.query[tile.rows].float() @ self.keys.mT).relu_()
        return self.weights[tile.rows].float().mT @ self.products

    def add(self, grad: Tensor) -> None:
        rows, grad = self.tile.rows, grad.masked_fill(self.tile.skipped[:, None], 0)
        self.d_weights[rows] = self.products @ grad.mT
        d_products = self.products.sign_().mul_(grad).mul_(self.weights[rows].float())
        self.d_query[rows] = d_products @ self.keys
        scatter_add(self.total, self.tile.slots, d_products.mT @ self.query[rows].float())

    def finish(self) -> None:
        self.d_key.copy_(self.total)


@vendor(
    Torch(
        "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights, "
        'Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str? layout="BSND", '
        f"{BACKWARD_MASK}) -> (Tensor, Tensor, Tensor)",
        layout_query="layout",
        **indexer.LENGTHS,
    ),
    C(
        "LightningIndexerGrad(query, key, dy, sparseIndices, weights, actualSeqQLenOptional, actualSeqKvLenOptional, "
        f"int64_t headNum, const char* inputLayout, {C_MASK}, bool deterministic, dqOut, dkOut, dweightsOut)",
        layout_query="inputLayout",
        query_lengths="actualSeqQLenOptional",
        key_lengths="actualSeqKvLenOptional",
    ),
)
class LightningIndexerGrad(OverSequences):
    """The gradients of `query`, `key` and `weights`, from `dy`, which is that of the indexer's scores.

    `dy` has the shape of `sparse_indices`, whose dimension of size 1 may be left out. C's `headNum` and `deterministic`
    change nothing.

    ```python
    query, key = torch.ones(1, 1, 8, 128).half().npu(), torch.ones(1, 3, 1, 128).half().npu()
    dy, indices = torch.ones(1, 1, 2).half().npu(), torch.tensor([[[2, -1]]]).int().npu()
    _, dk, _ = torch_npu.npu_lightning_indexer_grad(query, key, dy, indices, query[..., 0])
    assert dk[0, :, 0, 0].tolist() == [0, 0, 8]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/LightningIndexerGradKernelNpuOpApi.cpp",
        "ops-transformer: attention/lightning_indexer_grad/docs at 049ed36e",
    )

    dy: Tensor
    sparse_indices: Tensor
    weights: Tensor
    head_num: int = 0
    deterministic: bool = False

    def plan(self, given: Operands) -> Outputs:
        self.check_layouts(given, indexer.MAX_HEADS)
        self.check_head_size(given, indexer.HEAD_SIZE, "query", "key")
        given.check_dtype(HALVES, "query")
        given.check_dtype((self.query.dtype,), "key", "dy")
        indexer.check_weights(given, "query")
        self.check_indices(given, ((1,), ()))
        lead, count = self.query.shape[:-2], self.sparse_indices.shape[-1]
        given.check_shape("dy", (*lead, 1, count), (*lead, count), status=TILING)
        return {"dq": like(self.query), "dk": like(self.key), "dweights": like(self.weights)}

    def compute(self, dq: Tensor, dk: Tensor, dweights: Tensor) -> None:
        tiles, dy = self.chosen(self.sparse_indices, indexer.HEAD_SIZE), self.dy.reshape(-1, 1, self.dy.shape[-1])
        backward = _Backward(self.query, self.key, self.weights, dq, dk, dweights)
        for tile in tiles:
            backward.scores(tile)
            backward.add(dy[tile.rows, :, : tile.slots.shape[1]].float())
        backward.finish()

    @staticmethod
    def samples() -> Iterator[Sample]:
        call = {"query": normal(1, 2, 8, 128), "key": normal(1, 4, 1, 128), "weights": normal(1, 2, 8)}
        call |= {"sparse_indices": torch.tensor([[[2, -1], [3, 2]]]).int()}
        yield Sample(call, dy=normal(1, 2, 2))
        yield Sample(call, dy=normal(1, 2, 3), refused=(TILING, "dy"))


def _lengths_if_packed(call: Any, given: Operands) -> None:
    if call.layout_query != "TND":
        call.query_lengths = call.key_lengths = None


def _in_c(version: str, further: str) -> C:
    return C(
        f"SparseLightningIndexerGradKLLoss{version}(query, key, queryIndex, keyIndex, weight, sparseIndices, "
        "softmaxMax, softmaxSum, queryRopeOptional, keyRopeOptional, const aclIntArray* actualSeqLengthsQueryOptional, "
        f"const aclIntArray* actualSeqLengthsKeyOptional, {further}double scaleValue, const char* layout, {C_MASK}, "
        "bool deterministic, dQueryIndex, dKeyIndex, dWeight, loss)",
        headers=[f"aclnn_sparse_lightning_indexer_grad_kl_loss{version and '_v2'}.h"],
        adapt=_lengths_if_packed,
        weights="weight",
        d_weights="dWeight",
        layout_query="layout",
        query_lengths="actualSeqLengthsQueryOptional",
        key_lengths="actualSeqLengthsKeyOptional",
    )


@vendor(
    Torch(
        "npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index, "
        "Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *, "
        "Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, "
        f"SymInt[]? actual_seq_klen=None, str? layout='BSND', {BACKWARD_MASK}, Tensor? sinks=None)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        adapt=_lengths_if_packed,
        layout_query="layout",
        query_lengths="actual_seq_qlen",
        key_lengths="actual_seq_klen",
    ),
    _in_c("", ""),
    _in_c("V2", "sinksOptional, "),
)
class SparseLightningIndexerGradKlLoss(sparse_steps.SparseAttentionBase):
    """The loss that trains the indexer to follow attention, with its gradients. Each query counts its chosen keys only.

    The target `p` is attention's probabilities, summed over the heads and divided by their number. They are recomputed
    from `query`, `key`, the rotary parts, and the `softmax_max` and `softmax_sum` of `npu_sparse_flash_attention`. With
    `sinks`, which need the 950, the divisor leaves out the sinks' probabilities. The prediction `q` is the softmax of
    the scores that `npu_lightning_indexer` gives for `query_index`, `key_index` and `weights`.

    `loss`, float32 [1], is the sum over all queries of `p * (log(p) - log(q))`, where a logarithm reads at least 1e-8.
    The scores' gradient is `q - p`. The results are the gradients of `query_index`, `key_index` and `weights`, and then
    the loss. `sparse_mode` is 3. The lengths are lists of ints, which only TND reads.

    ```python
    query, key = torch.zeros(1, 1, 32, 512).half().npu(), torch.zeros(1, 2, 1, 512).half().npu()
    indices, zeros = torch.tensor([[[[0, 1]]]]).int().npu(), torch.zeros(1, 1, 1, 32).npu()
    index = query[..., :128], key[..., :128], query[..., 0]
    *_, loss = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(query, key, *index, indices, zeros, zeros + 2, 1.0)
    assert loss.item() == 0
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/SparseLightningIndexerGradKLLossKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_sparse_lightning_indexer_grad_kl_loss.md",
        "ops-transformer: attention/sparse_lightning_indexer_grad_kl_loss/op_kernel/arch35 at 05b84991",
    )

    query_index: Tensor
    key_index: Tensor
    weights: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    deterministic: bool = False

    def plan(self, given: Operands) -> Outputs:
        self.check_attention(given)
        self.check_unquantized(given)
        self.check_statistics(given)
        if self.sparse_mode is not None:
            given.check_option("sparse_mode", (CAUSAL,), status=TILING)
        given.check_dtype((self.query.dtype,), "query_index", "key_index")
        given.check_rank((self.query.ndim,), "query_index", status=TILING)
        self.check_heads(given, "query_index", indexer.MAX_HEADS)
        heads = (self.query_index.shape[-2], indexer.HEAD_SIZE)
        given.check_shape("query_index", (*self.query.shape[:-2], *heads), status=TILING)
        given.check_shape("key_index", (*self.key.shape[:-1], indexer.HEAD_SIZE), status=TILING)
        indexer.check_weights(given, "query_index")
        grads = {f"d_{role}": like(given[role]) for role in ("query_index", "key_index", "weights")}
        return grads | {"loss": Spec((1,), torch.float32)}

    def compute(self, d_query_index: Tensor, d_key_index: Tensor, d_weights: Tensor, loss: Tensor) -> None:
        tiles, heads = self.tiles(), self.query.shape[-2]
        backward = _Backward(self.query_index, self.key_index, self.weights, d_query_index, d_key_index, d_weights)
        most, total = (found.reshape(-1, heads, 1) for found in (self.softmax_max, self.softmax_sum))
        summed = loss.new_zeros(1, dtype=torch.float64)
        for tile, queries, keys in tiles:
            skipped, statistics = tile.skipped[:, None], (most[tile.rows], total[tile.rows])
            scores = self.scores(queries, keys)
            target = sparse_steps.probabilities(scores, skipped, *statistics).sum(1, keepdim=True)
            if self.sinks is None:
                target /= heads
            else:
                sunk = ((self.sinks[:, None] - statistics[0]).exp() / statistics[1]).sum(1, keepdim=True)
                target /= (heads - sunk).clamp_(min=_LEAST_MASS)
            predicted = backward.scores(tile).masked_fill_(skipped, -math.inf).softmax(-1).masked_fill_(skipped, 0)
            log_target, log_predicted = (found.clamp(min=_LEAST_PROBABILITY).log_() for found in (target, predicted))
            summed += (target * (log_target - log_predicted)).sum()
            backward.add(predicted - target)
        backward.finish()
        loss.copy_(summed)

    @staticmethod
    def samples() -> Iterator[Sample]:
        call = sparse_steps.sample(statistics=True)
        call |= {"query_index": normal(2, 8, 128) / 8, "key_index": normal(4, 1, 128), "weights": normal(2, 8)}
        call |= {"query_lengths": [2], "key_lengths": [4]}
        yield Sample(call)
        yield Sample(call, sparse_mode=0, refused=(TILING, "sparse_mode"))

"""Summing the experts' results for each token by a routing map, and its backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.moe import routing_map as maps
from uncann.ascend.operators.moe import sums
from uncann.ascend.status import INVALID, NULL

_PARAMETERS = (
    "(Tensor permuted_tokens, Tensor sorted_indices, SymInt[] restore_shape, *, Tensor? probs=None, "
    "Tensor? routing_map=None, bool drop_and_pad=False)"
)


class _UnpermutingByMap(VendorOperator):
    """What the two passes share."""

    probs: Tensor | None = None
    routing_map: Tensor | None = None
    drop_and_pad: bool = False
    restore_shape: list[int] | None = None

    def _check_routing(self, given: Operands, index: str, tokens: int) -> None:
        """Check the routing. `index` is the role that has an entry for each row."""
        given.check_dtype(FLOATS, "probs")
        if not self.drop_and_pad:
            maps.check_divides(given, index, tokens, "tokens")
            maps.count_slots(given, index, given[index].shape[0], tokens)
        if self.probs is None:
            return
        given.check_rank((2,), "probs")
        given.check_shape("probs", shape := (tokens, self.probs.shape[1]))
        if self.drop_and_pad:
            maps.check_divides(given, index, shape[1], "experts")
        else:
            given.require("routing_map", why=f" with {given.name('probs')}")
            given.check_dtype(maps.MAP_DTYPES, "routing_map")
            given.check_shape("routing_map", shape)

    def _row_probs(self, tokens: Tensor) -> Tensor | None:
        """With `drop_and_pad`, a column of each row's probability, from each row's token."""
        if self.probs is None:
            return None
        return self.probs.gather(0, maps.by_expert(tokens, self.probs.shape[1])).T.reshape(len(tokens), 1)


@vendor(
    Torch(f"npu_moe_token_unpermute_with_routing_map{_PARAMETERS} -> Tensor", returns=("unpermuted_tokens",)),
    Torch(f"_npu_moe_token_unpermute_with_routing_map{_PARAMETERS} -> (Tensor, Tensor, Tensor, Tensor)"),
    C(
        "MoeTokenUnpermuteWithRoutingMap(permutedTokens, sortedIndices, routingMapOptional, probsOptional, "
        "bool paddedMode, const aclIntArray* restoreShapeOptional, aclTensor* unpermutedTokens, aclTensor* outIndex, "
        "aclTensor* permuteTokenId, aclTensor* permuteProbs?)",
        drop_and_pad="paddedMode",
    ),
)
class MoeTokenUnpermuteWithRoutingMap(_UnpermutingByMap):
    """Sums each token's rows of `permuted_tokens`, each times its entry of `probs` `[T, E]` if that is given.

    `sorted_indices`, `routing_map` and `drop_and_pad` are as in `npu_moe_token_permute_with_routing_map`. The map is
    needed only for `probs` without `drop_and_pad`. `restore_shape` is the result's, `[T, H]`. The sum is in float32,
    and is rounded once. Both `permuted_tokens` and `probs` have a gradient.

    The form with the underscore returns three more vectors. With `drop_and_pad`, the first two are the order that
    sorts `sorted_indices`, and its sorted values. Otherwise they are zeros here, and the chip leaves them unwritten.
    The last has the probability that goes with each entry of `sorted_indices`, and is None without `probs`.

    ```python
    tokens, chosen = torch.randn(2, 16).npu(), torch.tensor([[0, 1, 1], [1, 0, 1]]).bool().npu()
    rows, _, index = torch_npu.npu_moe_token_permute_with_routing_map(tokens, chosen, num_out_tokens=4)
    y = torch_npu.npu_moe_token_unpermute_with_routing_map(rows, index, [2, 16], probs=chosen / 2, routing_map=chosen)
    assert torch.equal(y, tokens)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeTokenUnpermuteWithRoutingMapKernelOpApi.cpp",
        "op-plugin: test/test_custom_ops/test_npu_moe_token_unpermute_with_routing_map.py",
        "ops-transformer: moe/moe_token_unpermute_with_routing_map/docs at 11af889a",
    )

    permuted_tokens: Tensor
    sorted_indices: Tensor

    def _count_tokens(self, given: Operands, width: int) -> int:
        if (shape := self.restore_shape) is None and self.probs is not None and self.probs.ndim:
            return self.probs.shape[0]
        if shape is None or len(shape) != 2 or shape[0] < 0 or shape[1] != width:
            raise given.refusal("restore_shape", f"must be the number of tokens, and {width}", shape)
        return shape[0]

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "permuted_tokens")
        given.check_dtype((torch.int32,), "sorted_indices")
        given.check_rank((2,), "permuted_tokens")
        rows, width = self.permuted_tokens.shape
        given.check_shape("sorted_indices", (rows,))
        self._check_routing(given, "sorted_indices", tokens := self._count_tokens(given, width))
        index = (Spec if self.drop_and_pad else Placeholder)((rows,), torch.int32)
        is_declined = given.in_c and given["permute_probs"] is None
        return {
            "unpermuted_tokens": Spec((tokens, width), self.permuted_tokens.dtype),
            "out_index": index,
            "permute_token_id": index,
            "permute_probs": None if self.probs is None or is_declined else Spec((rows,), self.probs.dtype),
        }

    def compute(
        self,
        unpermuted_tokens: Tensor,
        out_index: Tensor | None,
        permute_token_id: Tensor | None,
        permute_probs: Tensor | None,
    ) -> None:
        values, count = self.permuted_tokens, len(unpermuted_tokens)
        if out_index is not None and permute_token_id is not None:
            check_indices(self.given.name("sorted_indices"), tokens := self.sorted_indices.long(), count)
            sums.sum_kept_backward(values, tokens[:, None], probs := self._row_probs(tokens), unpermuted_tokens)
            for out, found in zip((permute_token_id, out_index), tokens.sort(stable=True), strict=True):
                out.copy_(found)
        else:
            rows = maps.slot_rows(self.given, "sorted_indices", count, len(values))
            probs = (
                None if self.probs is None else maps.pick(self.probs, maps.chosen_experts(self.given, rows.shape[1]))
            )
            sums.sum_kept(values, rows, probs, unpermuted_tokens)
        if probs is not None and permute_probs is not None:
            permute_probs.copy_(probs.flatten())

    def gradient(self, grad_unpermuted_tokens: Tensor) -> dict[str, Tensor]:
        grad, index = grad_unpermuted_tokens, self.sorted_indices
        rows = torch.arange(index.shape[0], dtype=torch.int32, device=index.device) if self.drop_and_pad else index
        found = torch.ops.npu.npu_moe_token_unpermute_with_routing_map_grad(
            grad, rows, index, self.routing_map, self.permuted_tokens, self.probs, self.drop_and_pad, grad.shape
        )
        return dict(zip(("permuted_tokens", "probs"), found, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common: dict[str, Any] = {"permuted_tokens": normal(4, 4), "sorted_indices": torch.tensor([0, 1, 1, 0]).int()}
        common |= {"restore_shape": [2, 4], "probs": normal(2, 2)}
        index = {"out_index": torch.zeros(4).int(), "permute_token_id": torch.zeros(4).int()}
        yield Sample(common, routing_map=torch.ones(2, 2).bool(), in_c=index)
        yield Sample(common, drop_and_pad=True, in_c=index)
        yield Sample(common, refused=(NULL, "routing_map"))
        yield Sample(common, restore_shape=[2, 5], refused=(INVALID, "restore_shape"))


@vendor(
    Torch(
        "npu_moe_token_unpermute_with_routing_map_grad(Tensor unpermuted_tokens_grad, Tensor out_index, "
        "Tensor permuted_token_id, Tensor? routing_map, Tensor? permuted_tokens, Tensor? probs, bool drop_and_pad, "
        "SymInt[] restore_shape) -> (Tensor, Tensor)"
    ),
    C(
        "MoeTokenUnpermuteWithRoutingMapGrad(unpermutedTokensGrad, outIndex, permuteTokenId, routingMapOptional, "
        "permutedTokensOptional, probsOptional, bool dropAndPad, const aclIntArray* restoreShapeOptional, "
        "permutedTokensGradOut, probsGradOutOptional)",
        permuted_token_id="permuteTokenId",
    ),
)
class MoeTokenUnpermuteWithRoutingMapGrad(_UnpermutingByMap):
    """The gradients of `npu_moe_token_unpermute_with_routing_map` for `permuted_tokens` and `probs`, in their dtypes.

    With `drop_and_pad`, row `out_index[i]` belongs to the token `permuted_token_id[i]`, as the forward pass returns
    them. Otherwise `out_index` is its `sorted_indices`, and the values of `permuted_token_id` are not read. Without
    `probs`, the second result is None, and `permuted_tokens` is not needed. `restore_shape` has no effect.

    ```python
    index, backward = torch.tensor([1, 2, 0, 3]).int().npu(), torch_npu.npu_moe_token_unpermute_with_routing_map_grad
    grad_rows, _ = backward(torch.ones(2, 16).npu(), index, index, None, None, None, False, [2, 16])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeTokenUnpermuteWithRoutingMapGradKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: moe/moe_token_unpermute_with_routing_map_grad/docs at 11af889a",
    )

    unpermuted_tokens_grad: Tensor
    out_index: Tensor
    permuted_token_id: Tensor
    permuted_tokens: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        grad = self.unpermuted_tokens_grad
        given.check_dtype(FLOATS, "unpermuted_tokens_grad")
        given.check_dtype((torch.int32,), "out_index", "permuted_token_id")
        given.check_rank((2,), "unpermuted_tokens_grad")
        given.check_rank((1,), "out_index")
        given.check_shape("permuted_token_id", self.out_index.shape)
        self._check_routing(given, "out_index", grad.shape[0])
        rows = Spec((self.out_index.shape[0], grad.shape[1]), grad.dtype)
        if self.probs is None:
            return {"permuted_tokens_grad": rows}
        given.require("permuted_tokens", why=f" with {given.name('probs')}")
        given.check_matches(rows, "permuted_tokens")
        return {"permuted_tokens_grad": rows, "probs_grad": like(self.probs)}

    def _padded(self, grad_rows: Tensor, probs_grad: Tensor | None) -> None:
        grad, order, ids = self.unpermuted_tokens_grad, self.out_index.long(), self.permuted_token_id.long()
        check_indices(self.given.name("out_index"), order, len(order))
        check_indices(self.given.name("permuted_token_id"), ids, len(grad))
        tokens = torch.zeros_like(ids).scatter_(0, order, ids)
        sums.sum_kept(grad, tokens[:, None], self._row_probs(tokens), grad_rows)
        if probs_grad is not None and self.permuted_tokens is not None:
            dots = sums.correlate(self.permuted_tokens, grad, tokens[:, None]).flatten().to(probs_grad.dtype)
            probs_grad.zero_().scatter_(0, *(maps.by_expert(t, probs_grad.shape[1]) for t in (tokens, dots)))

    def compute(self, permuted_tokens_grad: Tensor, probs_grad: Tensor | None) -> None:
        if self.drop_and_pad:
            self._padded(permuted_tokens_grad, probs_grad)
            return
        grad, probs = self.unpermuted_tokens_grad, None
        rows = maps.slot_rows(self.given, "out_index", len(grad), len(permuted_tokens_grad))
        if self.probs is not None and self.permuted_tokens is not None and probs_grad is not None:
            probs = maps.pick(self.probs, experts := maps.chosen_experts(self.given, rows.shape[1]))
            maps.place(sums.correlate(grad, *sums.with_spare_row(self.permuted_tokens, rows)), experts, probs_grad)
        sums.sum_kept_backward(grad, rows, probs, permuted_tokens_grad)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common: dict[str, Any] = {"unpermuted_tokens_grad": normal(2, 4), "out_index": torch.tensor([0, 2, 1, 3]).int()}
        common |= {"permuted_token_id": torch.tensor([0, 0, 1, 1]).int(), "routing_map": torch.ones(2, 2).bool()}
        common |= {"permuted_tokens": normal(4, 4), "probs": normal(2, 2), "restore_shape": [2, 4]}
        yield Sample(common, drop_and_pad=False)
        yield Sample(common, drop_and_pad=True)
        yield Sample(common, drop_and_pad=True, permuted_tokens=None, refused=(NULL, "permuted_tokens"))

"""Sorting the tokens' copies by a routing map, as Megatron does, and its backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.moe import copies, sums
from uncann.ascend.operators.moe import routing_map as maps
from uncann.ascend.status import INVALID, TILING


@vendor(
    Torch(
        "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, Tensor? probs=None, "
        "SymInt? num_out_tokens=None, bool drop_and_pad=False) -> (Tensor, Tensor, Tensor)"
    ),
    C(
        "MoeTokenPermuteWithRoutingMap(tokens, routingMap, probsOptional, int64_t numOutTokens, bool dropAndPad, "
        "aclTensor* permuteTokensOut, aclTensor* permuteProbsOutOptional, aclTensor* sortedIndicesOut)",
        permuted_tokens="permuteTokensOut",
        permuted_probs="permuteProbsOutOptional",
    ),
)
class MoeTokenPermuteWithRoutingMap(VendorOperator):
    """Sorts the copies of `tokens` `[T, H]` by expert, and returns `rows, row_probs, index`.

    `routing_map` is bool or int8 `[T, E]`, and marks each token's experts. `row_probs` has each row's entry of `probs`
    `[T, E]`, and is None without it. Both `tokens` and `probs` have a gradient. `num_out_tokens`, which defaults to T,
    is at most `T * E`.

    | `drop_and_pad` | Rows | The int32 `index` |
    |---|---|---|
    | False | `T * k`, with `k = num_out_tokens // T`, which is at most 512 | Each token's k rows |
    | True | `num_out_tokens // E` for each expert: the first tokens that chose it, then others | Each row's token |

    Without `drop_and_pad`, no token may choose more than k experts. One that chooses fewer has -1 for the rest of its
    index, and leaves unused rows at the end. They hold zeros here; do not rely on that on an NPU.

    ```python
    tokens, chosen = torch.randn(2, 16).npu(), torch.tensor([[0, 1, 1], [1, 0, 1]]).bool().npu()
    rows, _, index = torch_npu.npu_moe_token_permute_with_routing_map(tokens, chosen, num_out_tokens=4)
    assert index.tolist() == [1, 2, 0, 3]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeTokenPermuteWithRoutingMapOpApi.cpp",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: moe/moe_token_permute_with_routing_map/docs at 11af889a",
    )
    unread = ("tokens", "probs")

    tokens: Tensor
    routing_map: Tensor
    probs: Tensor | None = None
    num_out_tokens: int | None
    drop_and_pad: bool = False

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "tokens", "probs")
        given.check_dtype(maps.MAP_DTYPES, "routing_map")
        given.check_rank((2,), "tokens", "routing_map")
        tokens, experts = self.tokens.shape[0], self.routing_map.shape[1]
        given.check_shapes(routing_map=(tokens, experts), probs=(tokens, experts))
        if not 0 <= (asked := tokens if self.num_out_tokens is None else self.num_out_tokens) <= tokens * experts:
            raise given.refusal("num_out_tokens", f"must be from 0 to {tokens * experts}", asked)
        if self.drop_and_pad:
            rows = asked // experts * experts if experts else 0
        else:
            rows = maps.count_slots(given, "num_out_tokens", asked, tokens) * tokens
        return {
            "permuted_tokens": Spec((rows, self.tokens.shape[1]), self.tokens.dtype),
            "permuted_probs": None if self.probs is None else Spec((rows,), self.probs.dtype),
            "sorted_indices": Spec((rows,), torch.int32),
        }

    def compute(self, permuted_tokens: Tensor, permuted_probs: Tensor | None, sorted_indices: Tensor) -> None:
        if not (count := len(sorted_indices)):
            return
        tokens, experts = self.routing_map.shape
        if self.drop_and_pad:
            first = self.routing_map.T.bool().argsort(dim=1, descending=True, stable=True)[:, : count // experts]
            copies.gather_rows(self.tokens, sorted_indices.copy_(first.flatten()), permuted_tokens)
            if self.probs is not None and permuted_probs is not None:
                permuted_probs.copy_(self.probs.T.gather(1, first).flatten())
            return
        routes = copies.route(maps.chosen_experts(self.given, count // tokens), range(experts), count, sorted_indices)
        routes.gather(self.tokens, permuted_tokens)
        if self.probs is not None and permuted_probs is not None:
            routes.clear_unused(permuted_probs.copy_(self.probs[routes.tokens, routes.experts.clamp_max(experts - 1)]))

    def gradient(
        self, grad_permuted_tokens: Tensor, grad_permuted_probs: Tensor | None, sorted_indices: Tensor
    ) -> dict[str, Tensor]:
        tensors = grad_permuted_tokens, grad_permuted_probs, sorted_indices, self.routing_map
        tokens, experts = self.routing_map.shape
        found = torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(*tensors, experts, tokens, self.drop_and_pad)
        return dict(zip(("tokens", "probs"), found, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"tokens": normal(3, 4), "routing_map": torch.tensor([[0, 1, 1], [1, 0, 0], [1, 0, 1]]).bool()}
        yield Sample(common, probs=normal(3, 3), num_out_tokens=6)
        yield Sample(common, num_out_tokens=7, drop_and_pad=True)
        yield Sample(common, num_out_tokens=10, refused=(INVALID, "num_out_tokens"))


@vendor(
    Torch(
        "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, Tensor? probs_grad, "
        "Tensor sorted_indices, Tensor routing_map, SymInt experts_num, SymInt tokens_num, bool drop_and_pad) "
        "-> (Tensor, Tensor)",
        grad_rows="permuted_token_out_grad",
        grad_row_probs="probs_grad",
    ),
    C(
        "MoeTokenPermuteWithRoutingMapGrad(permutedTokenOutputGrad, permutedProbsOutputGradOptional, sortedIndices, "
        "routingMapOptional, int64_t numExperts, int64_t tokensNum, bool dropAndPad, aclTensor* tokensGradOut, "
        "aclTensor* probsGradOutOptional)",
        grad_rows="permutedTokenOutputGrad",
        grad_row_probs="permutedProbsOutputGradOptional",
        experts_num="numExperts",
        grad_tokens="tokensGradOut",
        grad_probs="probsGradOutOptional",
    ),
)
class MoeTokenPermuteWithRoutingMapGrad(VendorOperator):
    """The gradients of `npu_moe_token_permute_with_routing_map` for `tokens` and `probs`.

    It takes those of the rows and of their probabilities, and the index. Without the second, the second result is None.
    A token's rows are summed in float32.

    ```python
    chosen, index = torch.tensor([[0, 1, 1], [1, 0, 1]]).bool().npu(), torch.tensor([1, 2, 0, 3]).int().npu()
    backward = torch_npu.npu_moe_token_permute_with_routing_map_grad
    grad_tokens, _ = backward(torch.ones(4, 16).npu(), None, index, chosen, 3, 2, False)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeTokenPermuteWithRoutingMapGradOpApi.cpp",
        "ops-transformer: moe/moe_token_permute_with_routing_map_grad of November 2025",
    )

    grad_rows: Tensor
    grad_row_probs: Tensor | None
    sorted_indices: Tensor
    routing_map: Tensor | None
    experts_num: int
    tokens_num: int
    drop_and_pad: bool

    def plan(self, given: Operands) -> Outputs:
        tokens, experts, grad = self.tokens_num, self.experts_num, self.grad_rows
        given.check_dtype(FLOATS, "grad_rows", "grad_row_probs")
        given.check_dtype((torch.int32,), "sorted_indices")
        given.check_dtype(maps.MAP_DTYPES, "routing_map")
        given.check_rank((2,), "grad_rows")
        given.check_between("tokens_num", 0, copies.MAX_INT32)
        given.check_between("experts_num", 0, copies.MAX_INT32)
        given.check_shapes(sorted_indices=grad.shape[:1], grad_row_probs=grad.shape[:1], routing_map=(tokens, experts))
        if self.drop_and_pad:
            maps.check_divides(given, "sorted_indices", experts, "experts")
        else:
            maps.check_divides(given, "sorted_indices", tokens, "tokens")
            maps.count_slots(given, "sorted_indices", grad.shape[0], tokens)
        grad_tokens = Spec((tokens, grad.shape[1]), grad.dtype)
        if self.grad_row_probs is None or (given.in_c and given["grad_probs"] is None):
            return {"grad_tokens": grad_tokens}
        given.require("routing_map", why=f" with {given.name('grad_row_probs')}")
        return {"grad_tokens": grad_tokens, "grad_probs": Spec((tokens, experts), self.grad_row_probs.dtype)}

    def compute(self, grad_tokens: Tensor, grad_probs: Tensor | None) -> None:
        each = self.grad_row_probs
        if self.drop_and_pad:
            check_indices(self.given.name("sorted_indices"), tokens := self.sorted_indices.long(), self.tokens_num)
            sums.sum_kept_backward(self.grad_rows, tokens[:, None], None, grad_tokens)
            if each is not None and grad_probs is not None:
                grad_probs.zero_().scatter_(0, *(maps.by_expert(t, self.experts_num) for t in (tokens, each)))
            return
        rows = maps.slot_rows(self.given, "sorted_indices", self.tokens_num, len(self.grad_rows))
        if each is not None and grad_probs is not None:
            maps.place(each[rows].masked_fill_(rows < 0, 0), maps.chosen_experts(self.given, rows.shape[1]), grad_probs)
        sums.sum_kept(self.grad_rows, rows, None, grad_tokens)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common: dict[str, Any] = {
            "grad_rows": normal(4, 4),
            "grad_row_probs": normal(4),
            "routing_map": torch.ones(2, 2).bool(),
        }
        common |= {"sorted_indices": torch.tensor([0, 1, 1, 0]).int(), "experts_num": 2, "tokens_num": 2}
        yield Sample(common, drop_and_pad=False)
        yield Sample(common, drop_and_pad=True)
        odd = {"tokens_num": 3, "routing_map": torch.ones(3, 2).bool()}
        yield Sample(common | odd, drop_and_pad=False, refused=(TILING, "sorted_indices"))

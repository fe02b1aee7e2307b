"""Summing the experts' results for each token, and its backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.moe import copies, sums
from uncann.ascend.settings import ONLY_910B
from uncann.ascend.status import INVALID, NULL, TILING

_OPTIONS = "Tensor? probs=None, bool padded_mode=False, SymInt[]? restore_shape=None"
_PARAMETERS = f"(Tensor permuted_tokens, Tensor sorted_indices, {_OPTIONS})"
_C_OPTIONS = "sortedIndices, probsOptional, bool paddedMode, const aclIntArray* restoreShapeOptional"
_WITHOUT_PROBS = "_npu_moe_token_unpermute_without_probs"
_GRAD_SOURCE = "ops-transformer: moe/moe_token_unpermute_grad/op_host of November 2025"


class _Unpermuting(VendorOperator):
    """What the two passes share."""

    sorted_indices: Tensor
    probs: Tensor | None = None
    padded_mode: bool = False
    restore_shape: list[int] | None = None

    def _count_tokens(self, given: Operands) -> int:
        given.check_dtype(FLOATS, "permuted_tokens", "probs")
        given.check_dtype(copies.ID_DTYPES, "sorted_indices")
        copies.check_not_padded(given)
        given.check_rank((2,), "permuted_tokens", "probs", status=TILING)
        given.check_rank((1,), "sorted_indices", status=TILING)
        if self.probs is None:
            return self.sorted_indices.shape[0]
        given.check_shape("sorted_indices", (self.probs.numel(),), status=TILING)
        return self.probs.shape[0]

    def _rows(self, count: int) -> Tensor:
        """Each token's rows, as `[T, k]`. The 950 runs the kernel of `npu_moe_finalize_routing`, which skips -1."""
        rows = sums.checked_rows(self.given, count, 0 if self.chip in ONLY_910B else -1)
        return rows[:, None] if self.probs is None else rows.view(self.probs.shape)

    @limit("ops-transformer: moe/moe_token_unpermute/op_host of November 2025")
    def index_dtype(self, given: Operands) -> None:
        """`sorted_indices` must be int32."""
        given.check_dtype((torch.int32,), "sorted_indices")


def _without_probs(call: "MoeTokenUnpermute") -> str | None:
    """The form to trace a call without `probs` as, whose backward pass needs only the number of rows.

    That is known where there is one row for each index.
    """
    permuted, index = call.permuted_tokens, call.sorted_indices
    is_whole = permuted is not None and index is not None and permuted.shape[:1] == index.shape[:1]
    return _WITHOUT_PROBS if call.probs is None and is_whole else None


def _with_saved_tokens(permuted_tokens: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.npu.npu_moe_token_unpermute(permuted_tokens, *args, **kwargs), permuted_tokens.detach()


@vendor(
    Torch(f"npu_moe_token_unpermute{_PARAMETERS} -> Tensor", redirect=_without_probs),
    Torch(
        f"_npu_moe_token_unpermute{_PARAMETERS} -> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)",
        returns=("y", "permuted_tokens"),
        composite=_with_saved_tokens,
    ),
    C(f"MoeTokenUnpermute(permutedTokens, {_C_OPTIONS}, out)", shape_status=TILING, y="out"),
)
class MoeTokenUnpermute(_Unpermuting):
    """`y[t] = sum(probs[t, j] * permuted_tokens[sorted_indices[t * k + j]])`, in float32, and rounded once.

    `permuted_tokens` has rows of width H, and `y` is `[T, H]` in its dtype. `probs` is `[T, k]`, of any float dtype.
    Without it, k is 1, and the backward pass keeps no reference to `permuted_tokens`. An index may repeat. One that is
    past the last row, but less than `T * k`, is of a dropped copy and adds nothing. On the 950 so is -1, which routing
    gives for another device's expert. Any other that is out of range raises. No chip has `padded_mode`, so
    `restore_shape` has no effect.

    `_npu_moe_token_unpermute` returns `permuted_tokens` too, detached.

    ```python
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(torch.randn(16, 8).npu(), 2)
    rows, index = torch_npu.npu_moe_token_permute(torch.randn(16, 64).npu(), experts)
    y = torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows), index, weights)
    assert y.shape == (16, 32)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeTokenUnpermuteKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: moe/moe_token_unpermute/docs at 11af889a",
        "ops-transformer: moe/moe_token_unpermute/op_host/op_api at 576288bc",
    )

    permuted_tokens: Tensor

    def plan(self, given: Operands) -> Outputs:
        return {"y": Spec((self._count_tokens(given), self.permuted_tokens.shape[1]), self.permuted_tokens.dtype)}

    def compute(self, y: Tensor) -> None:
        rows = self._rows(len(self.permuted_tokens))
        sums.sum_kept(self.permuted_tokens, rows, self.probs, y)

    def gradient(self, grad_y: Tensor) -> dict[str, Tensor]:
        rows = (self.sorted_indices if self.permuted_tokens is None else self.permuted_tokens).shape[0]
        found = torch.ops.npu.npu_moe_token_unpermute_grad_v2(
            grad_y, self.sorted_indices, rows, grad_y.dtype, self.probs, permuted_tokens=self.permuted_tokens
        )
        return dict(zip(("permuted_tokens", "probs"), found, strict=True))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"permuted_tokens": normal(6, 70), "sorted_indices": torch.randperm(6).int()}
        yield Sample(common, probs=normal(3, 2))
        yield Sample(common, restore_shape=[1])
        yield Sample(common, sorted_indices=torch.randperm(6), exceeds="index_dtype")
        yield Sample(common, probs=normal(3, 3), refused=(TILING, "sorted_indices"))
        yield Sample(common, padded_mode=True, chip="Ascend950", refused=(INVALID, "padded_mode"))


@vendor(Torch(f"{_WITHOUT_PROBS}{_PARAMETERS} -> Tensor", private=True))
class MoeTokenUnpermuteWithoutProbs(MoeTokenUnpermute):
    __doc__ = MoeTokenUnpermute.__doc__
    unread = ("permuted_tokens",)

    @staticmethod
    def samples() -> Iterator[Sample]:
        return (sample for sample in MoeTokenUnpermute.samples() if "probs" not in sample.arguments)


@vendor(
    Torch(
        "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
        f"{_OPTIONS}) -> (Tensor, Tensor)",
        grad_y="grad_unpermuted_tokens",
    ),
    Torch(
        "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
        f"SymInt permuted_tokens_size_0, ScalarType permuted_tokens_dtype, {_OPTIONS}, Tensor? permuted_tokens=None) "
        "-> (Tensor, Tensor)",
        grad_y="grad_unpermuted_tokens",
    ),
    C(
        f"MoeTokenUnpermuteGrad(permuteTokensOptional, unpermutedTokensGrad, {_C_OPTIONS}, permutedTokensGradOut, "
        "probsGradOut?)",
        shape_status=TILING,
        permuted_tokens="permuteTokensOptional",
        grad_y="unpermutedTokensGrad",
    ),
)
class MoeTokenUnpermuteGrad(_Unpermuting):
    """The gradients of `npu_moe_token_unpermute` for `permuted_tokens` and `probs`, each in its own dtype.

    Without `probs`, the second result is None, as in the vendor's fake kernel, where the chip returns a scalar that it
    never wrote. The second form and the C form then do not need `permuted_tokens`.

    ```python
    rows, index, probs = torch.randn(8, 64).npu(), torch.randperm(8).int().npu(), torch.rand(4, 2).npu()
    grad_rows, grad_probs = torch_npu.npu_moe_token_unpermute_grad(rows, torch.ones(4, 64).npu(), index, probs)
    ```
    """

    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "ops-transformer: moe/moe_token_unpermute_grad/docs at 07d90f55",
        _GRAD_SOURCE,
    )

    grad_y: Tensor
    permuted_tokens: Tensor | None = None
    permuted_tokens_size_0: int | None = None
    permuted_tokens_dtype: torch.dtype | None = None

    def _count_rows(self, given: Operands) -> int:
        if self.permuted_tokens_size_0 is None:
            return (self.sorted_indices if self.permuted_tokens is None else self.permuted_tokens).shape[0]
        given.check_between("permuted_tokens_size_0", 0, copies.MAX_INT32, status=TILING)
        return self.permuted_tokens_size_0

    def plan(self, given: Operands) -> Outputs:
        grad = self.grad_y
        if self.probs is not None:
            given.require("permuted_tokens", why=f" with {given.name('probs')}")
        tokens = self._count_tokens(given)
        given.check_dtype(FLOATS if self.permuted_tokens is None else (self.permuted_tokens.dtype,), "grad_y")
        given.check_option("permuted_tokens_dtype", (self.permuted_tokens_dtype and grad.dtype,))
        given.check_rank((2,), "grad_y", status=TILING)
        width = (grad if self.permuted_tokens is None else self.permuted_tokens).shape[1]
        given.check_shape("grad_y", (tokens, width), status=TILING)
        given.check_shape("permuted_tokens", shape := (self._count_rows(given), width), status=TILING)
        probs_grad = None if self.probs is None else like(self.probs)
        return {"permuted_tokens_grad": Spec(shape, grad.dtype), "probs_grad": probs_grad}

    def compute(self, permuted_tokens_grad: Tensor, probs_grad: Tensor | None) -> None:
        rows = self._rows(len(permuted_tokens_grad))
        sums.sum_kept_backward(self.grad_y, rows, self.probs, permuted_tokens_grad)
        if probs_grad is not None and self.permuted_tokens is not None:
            probs_grad.copy_(sums.correlate(self.grad_y, *sums.with_spare_row(self.permuted_tokens, rows)))

    @limit(_GRAD_SOURCE, chips=ONLY_910B)
    def choice_count(self, given: Operands) -> None:
        """A token chooses at most 512 experts."""
        if self.probs is not None and self.probs.shape[1] > copies.MAX_CHOICES:
            raise given.refusal("probs", f"must have at most {copies.MAX_CHOICES} columns", self.probs.shape[1], TILING)

    @staticmethod
    def samples() -> Iterator[Sample]:
        index, numbers = torch.randperm(6).int(), {"permuted_tokens_size_0": 6, "permuted_tokens_dtype": torch.bfloat16}
        common = {"permuted_tokens": normal(6, 70), "grad_y": normal(3, 70), "sorted_indices": index}
        common |= {"probs": torch.rand(3, 2)}
        in_c = dict.fromkeys(numbers, ...)
        yield Sample(common)
        yield Sample(numbers, grad_y=normal(6, 70), sorted_indices=index, in_c=in_c)
        yield Sample(common, sorted_indices=index.long(), exceeds="index_dtype")
        many = {"grad_y": normal(1, 70), "sorted_indices": torch.zeros(513).int(), "probs": normal(1, 513)}
        yield Sample(common | many, chip="Ascend910B", exceeds="choice_count")
        yield Sample(common, grad_y=normal(3, 7), refused=(TILING, "grad_y"))
        yield Sample(common | numbers, permuted_tokens=None, in_c=in_c, refused=(NULL, "permuted_tokens"))

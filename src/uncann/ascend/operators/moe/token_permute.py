"""Sorting the tokens' copies by expert, and its backward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    MAX_RANK,
    C,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.moe import copies, quant_modes, sums
from uncann.ascend.settings import ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, TILING

_MAX_COPIES = 2**24 - 2
_C_INPUTS = "tokens, indices, int64_t numOutTokens, bool paddedMode"


@vendor(
    Torch(
        "npu_moe_token_permute(Tensor tokens, Tensor indices, SymInt? num_out_tokens=None, bool padded_mode=False) "
        "-> (Tensor, Tensor)",
        returns=("permuted_tokens", "sorted_indices"),
    ),
    C(
        f"MoeTokenPermute({_C_INPUTS}, permuteTokensOut, sortedIndicesOut)",
        shape_status=TILING,
        permuted_tokens="permuteTokensOut",
    ),
    C(
        f"MoeTokenPermuteV2({_C_INPUTS}, int64_t quantMode, permuteTokensOut, sortedIndicesOut, expandedScaleOut?)",
        shape_status=TILING,
        permuted_tokens="permuteTokensOut",
    ),
)
class MoeTokenPermute(VendorOperator):
    """Sorts the copies by expert. It returns their rows, `[T * k, H]`, and an int32 index that gives each copy's row.

    `tokens` is `[T, H]`, of any float dtype or int8. `indices` is `[T, k]` or `[T]`, int32 or int64. A positive
    `num_out_tokens` keeps so many rows at most, and a negative one drops so many from the end. The index still has all
    copies, and those that were dropped point past the last row. No chip has `padded_mode`.

    `aclnnMoeTokenPermute` also takes tokens of more dimensions. On the 950, `aclnnMoeTokenPermuteV2` quantises the rows
    as `npu_moe_init_routing_v2` does, with a `quantMode` of 2, 3 or 9. The 910B ignores `quantMode`.

    ```python
    tokens, experts = torch.randn(16, 64).npu(), torch.randint(8, (16, 2)).npu()
    rows, index = torch_npu.npu_moe_token_permute(tokens, experts)
    assert rows.shape == (32, 64) and torch.equal(rows[index[::2]], tokens)
    ```
    """

    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "op-plugin: op_plugin/config/derivatives.yaml",
        "ops-transformer: moe/moe_token_permute/docs at 3d069c62",
        "ops-transformer: moe/moe_token_permute/op_host of November 2025",
    )
    unread = ("tokens",)

    tokens: Tensor
    indices: Tensor
    num_out_tokens: int | None = 0
    padded_mode: bool = False
    quant_mode: int = quant_modes.NONE

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((*FLOATS, torch.int8), "tokens")
        given.check_dtype(copies.ID_DTYPES, "indices")
        copies.check_not_padded(given)
        given.check_rank((2, MAX_RANK if given.in_c and not given.has("quant_mode") else 2), "tokens", status=TILING)
        given.check_rank((1, 2), "indices", status=TILING)
        given.check_shape("indices", (self.tokens.shape[0], *self.indices.shape[1:]), status=TILING)
        count, asked = self.indices.numel(), self.num_out_tokens or 0
        index = Spec((count,), torch.int32)
        if asked < -count and not given.in_c:
            raise given.refusal("num_out_tokens", f"must be at least {-count}", asked)
        count = min(asked, count) if asked > 0 else max(count + asked, 0)
        if self.quant_mode == quant_modes.NONE or self.chip not in ONLY_950:
            return {
                "permuted_tokens": Spec((count, *self.tokens.shape[1:]), self.tokens.dtype),
                "sorted_indices": index,
            }
        given.check_option("quant_mode", (quant_modes.NONE, 2, 3, quant_modes.MXFP4))
        codes, scales = quant_modes.plan_mx(given, "tokens", count)
        return {"permuted_tokens": codes, "sorted_indices": index, "expanded_scale": scales}

    def compute(self, permuted_tokens: Tensor, sorted_indices: Tensor, expanded_scale: Tensor | None) -> None:
        order, values = self.indices.flatten().argsort(stable=True), self.tokens
        sources = order[: len(permuted_tokens)] // copies.choices(self.indices)
        if expanded_scale is not None:
            values, scales = quant_modes.quantize_mx(values, self.quant_mode)
            copies.gather_rows(scales, sources, expanded_scale)
        copies.gather_rows(values, sources, permuted_tokens)
        copies.invert(order, sorted_indices)

    def gradient(self, grad_permuted_tokens: Tensor, sorted_indices: Tensor) -> dict[str, Tensor]:
        layout = self.indices.shape[0], grad_permuted_tokens.dtype, copies.choices(self.indices)
        return {"tokens": torch.ops.npu.npu_moe_token_permute_grad_v2(grad_permuted_tokens, sorted_indices, *layout)}

    @limit("ops-transformer: moe/moe_token_permute/op_host of November 2025", chips=ONLY_910B)
    def copy_count(self, given: Operands) -> None:
        """A token chooses at most 512 experts, and there are fewer than 16777215 copies."""
        if copies.choices(self.indices) > copies.MAX_CHOICES or self.indices.numel() > _MAX_COPIES:
            expected = f"must have at most {copies.MAX_CHOICES} columns and {_MAX_COPIES} elements"
            raise given.refusal("indices", expected, f"shape {list(self.indices.shape)}", TILING)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"tokens": normal(4, 70), "indices": torch.randint(3, (4, 2))}
        yield Sample(common)
        yield Sample(common, num_out_tokens=7)
        yield Sample(tokens=normal(4, 6).to(torch.int8), indices=torch.randint(3, (4,)).int(), num_out_tokens=9)
        yield Sample(tokens=normal(1, 2), indices=torch.randint(3, (1, 513)), chip="Ascend910B", exceeds="copy_count")
        yield Sample(common, indices=torch.randint(3, (3, 2)), refused=(TILING, "indices"))
        yield Sample(common, indices=normal(4, 2), refused=(INVALID, "indices"))
        yield Sample(common, padded_mode=True, chip="Ascend950", refused=(INVALID, "padded_mode"))
        yield Sample(common, padded_mode=True, chip="Ascend910B", refused=(TILING, "padded_mode"))
        yield Sample(common, quant_mode=1, chip="Ascend950", refused=(INVALID, "quant_mode"))


@vendor(
    Torch(
        "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, Tensor sorted_indices, "
        "bool padded_mode=False) -> Tensor"
    ),
    Torch(
        "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, SymInt tokens_size_0, "
        "ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) -> Tensor",
        k="num_topK",
    ),
    C(
        "MoeTokenPermuteGrad(permutedOutputGrad, sortedIndices, int64_t numTopk, bool paddedMode, out)",
        shape_status=TILING,
        grad_permuted_tokens="permutedOutputGrad",
        k="numTopk",
        grad_tokens="out",
    ),
)
class MoeTokenPermuteGrad(VendorOperator):
    """The gradient of `npu_moe_token_permute` for `tokens`: the sum of each token's k rows, in float32.

    `sorted_indices` is the int32 index that the forward pass returned. Of `tokens` and `indices`, only the shapes and
    the dtype of the former are used, and the second form takes those as numbers.

    ```python
    tokens, experts = torch.randn(16, 64).npu(), torch.randint(8, (16, 2)).npu()
    rows, index = torch_npu.npu_moe_token_permute(tokens, experts)
    assert torch.equal(torch_npu.npu_moe_token_permute_grad(tokens, rows, experts, index), 2 * tokens)
    ```
    """

    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "ops-transformer: moe/moe_token_permute_grad/op_host of November 2025",
    )

    grad_permuted_tokens: Tensor
    sorted_indices: Tensor
    tokens: Tensor | None = None
    indices: Tensor | None = None
    tokens_size_0: int | None = None
    tokens_dtype: torch.dtype | None = None
    k: int = 1
    padded_mode: bool = False

    def _tokens_and_choices(self, given: Operands) -> tuple[int, int]:
        if self.tokens is not None and self.indices is not None:
            return self.tokens.shape[0], copies.choices(self.indices)
        given.check_between("k", 1 if self.tokens_size_0 is None else 0, copies.MAX_INT32, status=TILING)
        if self.tokens_size_0 is None:
            return self.sorted_indices.numel() // self.k, self.k
        given.check_between("tokens_size_0", 0, copies.MAX_INT32, status=TILING)
        return self.tokens_size_0, self.k

    def plan(self, given: Operands) -> Outputs:
        grad = self.grad_permuted_tokens
        given.check_dtype(FLOATS, "grad_permuted_tokens")
        given.check_dtype((grad.dtype,), "tokens")
        given.check_option("tokens_dtype", (self.tokens_dtype and grad.dtype,))
        given.check_dtype((torch.int32,), "sorted_indices")
        copies.check_not_padded(given)
        given.check_rank((2,), "grad_permuted_tokens", "tokens", status=TILING)
        given.check_rank((1, 2), "indices", status=TILING)
        tokens, k = self.rows_shape = self._tokens_and_choices(given)
        given.check_shape("sorted_indices", (tokens * k,), status=TILING)
        return {"grad_tokens": Spec((tokens, grad.shape[1]), grad.dtype)}

    def compute(self, grad_tokens: Tensor) -> None:
        grad = self.grad_permuted_tokens
        rows = sums.checked_rows(self.given, len(grad)).view(self.rows_shape)
        sums.sum_kept(grad, rows, None, grad_tokens)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"grad_permuted_tokens": normal(6, 70), "sorted_indices": torch.randperm(6).int()}
        numbers = {"tokens_size_0": 3, "tokens_dtype": torch.bfloat16, "k": 2}
        in_c = {"tokens_size_0": ..., "tokens_dtype": ...}
        yield Sample(common | numbers, in_c=in_c)
        yield Sample(common, tokens=normal(6, 70), indices=torch.arange(6))
        yield Sample(common | numbers, k=4, in_c=in_c, refused=(TILING, "sorted_indices"))
        yield Sample(common | numbers, tokens_dtype=torch.float32, refused=(INVALID, "tokens_dtype"))

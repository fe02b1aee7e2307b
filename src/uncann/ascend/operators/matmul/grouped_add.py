"""Grouped products over K that are added to a float32 tensor, as weight gradients are over micro-batches."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Torch, like, limit, normal, vendor
from uncann.ascend.operators.matmul.grouped_fused import FusedProduct, check_quantized
from uncann.ascend.operators.matmul.grouped_products import multiply_depth
from uncann.ascend.operators.matmul.grouping import DEPTH, unsign_bytes
from uncann.ascend.operators.matmul.sample_operands import e4m3, e8m0
from uncann.ascend.settings import ASCEND_910B, ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID

_ADAPTER = "op-plugin: op_plugin/ops/opapi/GroupedMatmulAddNpuOpApi.cpp"


class _Accumulating(FusedProduct):
    in_place: ClassVar = {"result": ("total",)}

    total: Tensor
    x: Tensor
    weight: Tensor
    group_type: int = DEPTH

    def plan_total(self, given: Operands, *, may_be_flat: bool) -> Outputs:
        self.grouping = grouping = self.plan_product(given)
        groups, rows, columns = grouping.groups, grouping.lefts[0].size, grouping.rights[0].size
        given.check_dtype((torch.float32,), "total")
        given.check_shape("total", (groups, rows, columns), *([(groups * rows, columns)] if may_be_flat else []))
        return {"result": like(self.total)}

    def compute(self, result: Tensor) -> None:
        grouping, spans = self.grouping, self.grouping.spans(self.given)
        if result.data_ptr() != self.total.data_ptr():
            result.copy_(self.total)
        totals = result if result.ndim == 3 else result.unflatten(0, (grouping.groups, grouping.lefts[0].size))
        sums = totals.new_empty(totals.shape[1:])
        for group, span in enumerate(spans):
            if span.stop > span.start:
                multiply_depth(self.given, grouping, group, span, sums)
                totals[group].add_(sums)


def _transpose_x(call: "GroupedMatmulAdd", given: Operands) -> None:
    if call.x.ndim == 2:
        call.x = call.x.mT


_FLOATS = (
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, bool transpose_weight=False, "
    "int group_type=2, int? group_list_type=0"
)
_FLOATS_IN_C = "x, weight, groupList, aclTensor* yRef, bool transposeX, bool transposeWeight, int64_t groupType"
_IN_C: dict[str, Any] = {"total": "yRef", "result": "yRef"}


@vendor(
    Torch(f"npu_grouped_matmul_add(Tensor self, {_FLOATS}) -> Tensor", adapt=_transpose_x, total="self"),
    Torch(
        f"npu_grouped_matmul_add_(Tensor(a!) self, {_FLOATS}) -> Tensor(a!)",
        adapt=_transpose_x,
        total="self",
        result="self",
    ),
    C(f"GroupedMatmulAdd({_FLOATS_IN_C})", adapt=_transpose_x, **_IN_C),
    C(f"GroupedMatmulAddV2({_FLOATS_IN_C}, int64_t groupListType)", adapt=_transpose_x, **_IN_C),
)
class GroupedMatmulAdd(_Accumulating):
    """`self[g] + x[rows].T @ weight[rows]`, for the rows of each group `g`. No product is rounded below float32.

    `x` is `[K, M]` and `weight` is `[K, N]`, both float16 or both bfloat16. `self` is float32, `[E, M, N]` or
    `[E * M, N]`. `group_list` holds running totals, or counts with `group_list_type=1`. The other options take only
    their defaults. `npu_grouped_matmul_add_` works in place. The vendor's other form overwrites `self` too, against
    its schema, and here it does not.

    ```python
    x, total = torch.ones(3, 4).half().npu(), torch.ones(2, 4, 4).npu()
    torch_npu.npu_grouped_matmul_add_(total, x, x, torch.tensor([1, 3]).npu())
    assert total[:, 0, 0].tolist() == [2, 3]
    ```
    """

    sources = (_ADAPTER, "ops-transformer 06a1006b: gmm/grouped_matmul_add/docs/aclnnGroupedMatmulAddV2.md")

    transpose_x: bool = True
    transpose_weight: bool = False

    def plan(self, given: Operands) -> Outputs:
        for role, only in (("transpose_x", True), ("transpose_weight", False), ("group_type", DEPTH)):
            given.check_option(role, (only,))
        given.check_dtype(HALVES, "x")
        given.check_dtype((self.x.dtype,), "weight")
        return self.plan_total(given, may_be_flat=True)

    @limit(_ADAPTER, chips=ONLY_910B)
    def counts(self, given: Operands) -> None:
        """In PyTorch, `group_list_type` is dropped, so that counts are read as running totals."""
        if self.group_list_type and not given.in_c:
            raise given.refusal("group_list_type", "must be 0, as it is ignored", self.group_list_type)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(6, 3), "weight": normal(6, 4), "group_list": torch.tensor([2, 2, 5])}
        yield Sample(common, total=torch.randn(3, 3, 4))
        counts = {"group_list": torch.tensor([2, 0, 3]), "group_list_type": 1, "total": torch.randn(9, 4)}
        yield Sample(common | counts, chip=ASCEND_910B, exceeds="counts", in_c={"x": ...})
        yield Sample(common, total=torch.randn(2, 3, 4), refused=(INVALID, "total"))
        yield Sample(common, total=torch.randn(4, 3, 4), group_list=torch.arange(5, 9), refused=(INVALID, "group_list"))


_CODES = (
    "Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list, *, Tensor? x1_scale=None, int? group_list_type=0, "
    "int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, "
    "int? x2_scale_dtype=None"
)
_NAMES: dict[str, Any] = {
    "adapt": unsign_bytes,
    "total": "self",
    "x": "x1",
    "weight": "x2",
    "scale": "x2_scale",
    "per_token_scale": "x1_scale",
    "x_dtype": "x1_dtype",
    "weight_dtype": "x2_dtype",
    "scale_dtype": "x2_scale_dtype",
    "per_token_scale_dtype": "x1_scale_dtype",
}


@vendor(
    Torch(f"npu_add_quant_gmm(Tensor self, {_CODES}) -> Tensor", **_NAMES),
    Torch(f"npu_add_quant_gmm_(Tensor(a!) self, {_CODES}) -> Tensor(a!)", result="self", **_NAMES),
    C(
        "QuantGroupedMatmulInplaceAdd(x1, x2, scale1Optional, scale2, groupList, aclTensor* yRef, "
        "int64_t groupListType, int64_t groupSize)",
        x="x1",
        weight="x2",
        per_token_scale="scale1Optional",
        scale="scale2",
        **_IN_C,
    ),
)
class AddQuantGmm(_Accumulating):
    """`self` plus `npu_grouped_matmul` with `group_type=2`, in float32. `npu_add_quant_gmm_` works in place.

    `x1` is `[M, K]`, a transposed view, and `x2` is `[K, N]`. `self` is float32 `[E, M, N]`. `group_list` holds running
    totals, or counts with `group_list_type=1`. `group_sizes` is reserved, and must be None.

    | Operands | `x1_scale` | `x2_scale` |
    |---|---|---|
    | MXFP8, from `npu_grouped_dynamic_mx_quant` | `[M, K // 64 + E, 2]`, a transposed view | `[K // 64 + E, N, 2]` |
    | hifloat8 | Float32 `[E]` or `[E, 1]` | Float32 `[E]`, `[E, 1]` or `[E, N]` |

    ```python
    x, total = torch.ones(3, 4).to(torch.float8_e4m3fn).npu(), torch.ones(2, 4, 4).npu()
    scale = torch.ones(2, 4, 2).to(torch.float8_e8m0fnu).npu()
    torch_npu.npu_add_quant_gmm_(total, x.T, x, scale, torch.tensor([1, 3]).npu(), x1_scale=scale.transpose(0, 1))
    assert total[:, 0, 0].tolist() == [2, 3]
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/QuantGroupedMatmulInplaceAddNpuOpApi.cpp",
        "ops-transformer fdd1b002: gmm/quant_grouped_matmul_inplace_add/docs",
        "ops-transformer 83a7cb48: gmm/quant_grouped_matmul_inplace_add/tests/assets/gmmia_reference.py",
    )

    scale: Tensor
    per_token_scale: Tensor | None = None
    group_sizes: list[int] | None = None
    group_size: int = 0
    x_dtype: int | None = None
    weight_dtype: int | None = None
    scale_dtype: int | None = None
    per_token_scale_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("group_sizes", (None,))
        given.check_option("group_size", (0,))
        check_quantized(given)
        return self.plan_total(given, may_be_flat=False)

    @staticmethod
    def samples() -> Iterator[Sample]:
        codes = {"x": e4m3(70, 4).T, "weight": e4m3(70, 5), "total": torch.randn(2, 4, 5)}
        common = codes | {"scale": e8m0(3, 5, 2), "per_token_scale": e8m0(3, 4, 2).transpose(0, 1)}
        yield Sample(common, group_list=torch.tensor([3, 70]))
        yield Sample(common, group_list=torch.tensor([3, 71]), refused=(INVALID, "group_list"))
        yield Sample(common, group_list=torch.tensor([3, 70]), scale=e8m0(2, 5, 2), refused=(INVALID, "scale"))

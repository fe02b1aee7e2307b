"""A mixture's second product, fused with the weighted sum that gives each token its experts' results."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.matmul.grouped_fused import FusedProduct, check_quantized, from_fused
from uncann.ascend.operators.matmul.grouped_products import multiply_rows
from uncann.ascend.operators.matmul.grouping import beyond
from uncann.ascend.operators.matmul.sample_operands import int4, int8, scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.status import INVALID


def _adapt(call: "GroupedMatmulFinalizeRouting", given: Operands) -> None:
    from_fused(call, given)
    if call.transpose_weight and call.weight.ndim == 3:
        call.weight = call.weight.mT
        if call.scale is not None and call.scale.ndim == 4:
            call.scale = call.scale.transpose(1, 2)
    if call.bias is not None and call.bias.is_floating_point():
        call.bias = call.bias.float()


_ANTIQUANT = "offsetOptional, antiquantScaleOptional, antiquantOffsetOptional"
_ROUTING = "pertokenScaleOptional, groupListOptional, sharedInputOptional, logitOptional, rowIndexOptional"
_ROUTING_OF_NZ = "pertokenScaleOptional, groupList, sharedInput?, logit?, rowIndex?"
_SHARING = "int64_t dtype, float sharedInputWeight, int64_t sharedInputOffset"
_OPTIONS = f"{_SHARING}, bool transposeX1, bool transposeX2, int64_t groupListType"
_TUNED = f"{_OPTIONS}, const aclIntArray* tuningConfigOptional"
_IN_C: dict[str, Any] = {"adapt": _adapt, "private_formats": ("weight",), "per_token_scale": "pertokenScaleOptional"}
_NUMBERED: dict[str, Any] = _IN_C | {
    "x": "x1",
    "weight": "x2",
    "transpose_x": "transposeX1",
    "transpose_weight": "transposeX2",
}
_STEM = "GroupedMatmulFinalizeRouting"


@vendor(
    Torch(
        "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None, "
        "Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? shared_input=None, "
        "Tensor? logit=None, Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0, "
        "int? shared_input_offset=0, int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None, "
        "int? x_dtype=None, int? w_dtype=None, int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor",
        adapt=_adapt,
        weight="w",
        per_token_scale="pertoken_scale",
        weight_dtype="w_dtype",
        per_token_scale_dtype="pertoken_scale_dtype",
    ),
    C(
        f"{_STEM}(x, aclTensor* w, scaleOptional, biasOptional, {_ROUTING}, {_SHARING}, bool transposeX, "
        "bool transposeW, int64_t groupListType, aclTensor* y)",
        weight="w",
        transpose_weight="transposeW",
        out="y",
        **_IN_C,
    ),
    C(
        f"{_STEM}V2(x1, aclTensor* x2, scaleOptional, biasOptional, {_ANTIQUANT}, {_ROUTING}, {_OPTIONS}, "
        "aclTensor* out)",
        **_NUMBERED,
    ),
    C(
        f"{_STEM}V3(x1, aclTensor* x2, scaleOptional, biasOptional, {_ANTIQUANT}, {_ROUTING}, {_TUNED}, "
        "aclTensor* out)",
        **_NUMBERED,
    ),
    C(f"{_STEM}WeightNz(x1, x2, scale, bias?, {_ROUTING_OF_NZ}, {_OPTIONS}, aclTensor* out)", **_NUMBERED),
    C(
        f"{_STEM}WeightNzV2(x1, aclTensor* x2, scale, bias?, {_ANTIQUANT}, {_ROUTING_OF_NZ}, {_TUNED}, aclTensor* out)",
        **_NUMBERED,
    ),
)
class GroupedMatmulFinalizeRouting(FusedProduct):
    """`out[row_index[i]] += logit[i] * y[i]`, where `y` is `npu_grouped_matmul` over the rows, all in float32.

    `x` is `[M, K]` and `w` is `[E, K, N]`: quantised operands of `npu_grouped_matmul`, with its scales, `bias` and
    `offset`. `logit` is float32 `[M]`, and `row_index` is int64 or int32 `[M]`. `group_list` holds counts, or running
    totals with `group_list_type=0`. Rows past the last group add nothing, and their indices are not read.

    The result is `[output_bs, N]`, or `[M, N]` if that is 0. From the row `shared_input_offset` on, it starts as
    `shared_input_weight * shared_input`, which is bfloat16 `[rows, N]`. `dtype` must be float32, and `tuning_config`
    has no effect.

    ```python
    x, weight = torch.ones(3, 16, dtype=torch.int8).npu(), torch.ones(2, 16, 32, dtype=torch.int8).npu()
    routing = {"logit": torch.ones(3).npu(), "row_index": torch.tensor([1, 0, 1]).npu(), "output_bs": 2}
    counts, scale = torch.tensor([1, 2]).npu(), torch.ones(2, 32).npu()
    y = torch_npu.npu_grouped_matmul_finalize_routing(x, weight, counts, scale=scale, **routing)
    assert y[:, 0].tolist() == [16, 32]
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/GroupedMatmulFinalizeRoutingKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_grouped_matmul_finalize_routing.md",
        "ops-transformer: gmm/grouped_matmul_finalize_routing, of November 2025",
        "ops-transformer 0b227943: gmm/common/tests/ttk/fused_spec.py",
    )
    missing = ("antiquant_scale", "antiquant_offset", "in C, a `dtype` other than float32")

    x: Tensor
    weight: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    offset: Tensor | None = None
    per_token_scale: Tensor | None = None
    shared_input: Tensor | None = None
    logit: Tensor | None = None
    row_index: Tensor | None = None
    dtype: torch.dtype | int | None = 0
    shared_input_weight: float | None = 1.0
    shared_input_offset: int | None = 0
    output_bs: int | None = 0
    group_list_type: int | None = 1
    transpose_x: bool = False
    transpose_weight: bool = False
    tuning_config: list[int] | None = None
    x_dtype: int | None = None
    weight_dtype: int | None = None
    scale_dtype: int | None = None
    per_token_scale_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("group_list_type", (0, 1))
        given.check_option("transpose_x", (False,))
        if given.in_c and self.dtype:
            raise given.lacks(self.missing[-1], self.dtype)
        if not given.in_c and self.dtype is not None:
            given.choose_dtype("dtype", {"float32": torch.float32})
        given.require("scale", "row_index")
        given.check_rank((3,), "weight")
        given.check_rank((2,), "shared_input", "out")
        check_quantized(given)
        self.grouping = grouping = self.plan_product(given)
        rows, width = grouping.lefts[0].size, grouping.rights[0].size
        given.check_dtype((torch.float32,), "logit")
        given.check_dtype((torch.int64, torch.int32), "row_index")
        given.check_shapes(logit=(rows,), row_index=(rows,))
        if (tokens := given["out"].shape[0] if given.in_c else self.output_bs or rows) < 0:
            raise given.refusal("output_bs", "must not be negative", tokens)
        if self.shared_input is not None:
            given.check_matches(Spec((count := self.shared_input.shape[0], width), torch.bfloat16), "shared_input")
            if not 0 <= (self.shared_input_offset or 0) <= tokens - count:
                expected = f"must leave room for {count} shared rows among the result's {tokens}"
                raise given.refusal("shared_input_offset", expected, self.shared_input_offset)
        return {"out": Spec((tokens, width), torch.float32)}

    def compute(self, out: Tensor) -> None:
        given = self.given
        used = beyond(spans := self.grouping.spans(given)).start
        check_indices(given.name("row_index"), indices := given["row_index"][:used], len(out))
        multiply_rows(given, self.grouping, spans, [sums := out.new_empty((used, out.shape[1]))])
        if self.logit is not None:
            sums *= self.logit[:used, None]
        out.zero_()
        if self.shared_input is not None:
            factor = 1.0 if self.shared_input_weight is None else self.shared_input_weight
            out.narrow(0, self.shared_input_offset or 0, len(self.shared_input)).copy_(self.shared_input).mul_(factor)
        out.index_add_(0, indices, sums)

    @staticmethod
    def samples() -> Iterator[Sample]:
        routing = {"group_list": torch.tensor([1, 3]), "logit": scales(5), "row_index": torch.tensor([1, 0, 1, 4, 9])}
        common = routing | {"x": int8(5, 16), "per_token_scale": scales(5)}
        plain = common | {"weight": int8(2, 16, 8), "scale": scales(2, 8)}
        yield Sample(plain, shared_input=normal(2, 8), shared_input_offset=1, shared_input_weight=0.5)
        narrow = {"weight": int4(2, 16, 2), "scale": pack(scales(2, 1, 16)), "bias": scales(2, 16)}
        yield Sample(common | narrow, offset=scales(2, 1, 16))
        yield Sample(plain, group_list=torch.tensor([1, 4]), refused=(INVALID, "row_index"))

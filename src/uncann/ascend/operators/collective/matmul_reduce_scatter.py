"""A product on each rank, and then a reduce-scatter of its rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.operators.collective import groups, sharded
from uncann.ascend.operators.matmul.sample_operands import e4m3, int8, scales
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_FIRST = f"Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum', {sharded.SCALES_IN_TORCH}"


@vendor(
    Torch(
        f"npu_mm_reduce_scatter_base({_FIRST}, int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) "
        "-> Tensor",
        returns=("y",),
        x1="self",
    ),
    Torch(
        f"npu_quant_mm_reduce_scatter({_FIRST}, Tensor? quant_scale=None, int block_size=0, int comm_turn=0, "
        f"{sharded.DTYPES_IN_TORCH}) -> (Tensor, Tensor)",
        x1="self",
        output_dtype="y_dtype",
    ),
    C(
        f"MatmulReduceScatterV2({sharded.OPERANDS_IN_C}, const char* reduceOp, {sharded.TURNS_IN_C}, "
        "int64_t groupSize, const char* commMode, aclTensor* output, aclTensor* amaxOutOptional)",
        private_formats=("x2",),
        **sharded.NAMES_IN_C,
    ),
    C(
        f"MatmulReduceScatter(x1, x2, bias?, const char* group, const char* reduceOp, {sharded.TURNS_IN_C}, output)",
        **sharded.NAMES_IN_C,
    ),
)
class MatmulReduceScatter(sharded.Sequenced):
    """`y = reduce_scatter(x1 @ x2 + bias)`, where `x1` is the first argument, `[M, K]`, and `x2` is `[K, N]`.

    M is a multiple of W, and `y` is this rank's `[M / W, N]` of the sum. Each rank adds its own `bias`, and rounds its
    product to the result's dtype. uncann sums these in float32 and rounds once, so the last bit may differ from the
    chip's. `reduce_op` is `"sum"`.

    The operands, scales and options are those of [`npu_all_gather_base_mm`](#npu_all_gather_base_mm), without int4. But
    `bias` always comes after the scales, which then keep all their bits. On the 910B, the default `comm_mode` of
    `npu_quant_mm_reduce_scatter` is `"aiv"`, in which any `bias` may be float32. Its second result is None.

    ```python
    x, weight = torch.randn(4, 256).bfloat16().npu(), torch.randn(8, 256).bfloat16().npu()
    assert torch_npu.npu_mm_reduce_scatter_base(x, weight.T, "alone", 1).shape == (4, 8)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MatmulReduceScatterBaseKernelNpuOpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/QuantMatmulReduceScatterKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_mm_reduce_scatter_base.md",
        "ops-transformer: mc2/matmul_reduce_scatter",
        "ops-transformer: mc2/matmul_reduce_scatter_v2/docs/aclnnMatmulReduceScatterV2.md at 0d1f0cb",
    )
    integer_kinds = ("int8",)
    bias_first = False

    reduce_op: str = "sum"

    def uses_vector_cores(self) -> bool:
        by_default = self.comm_mode is None and self.chip != ASCEND_950 and "amax_output" in self.form.names
        return by_default or super().uses_vector_cores()

    def plan(self, given: Operands) -> Outputs:
        product = self.plan_product(given)
        given.check_option("reduce_op", ("sum",))
        if (rows := self.x1.shape[0]) % self.world_size:
            raise given.refusal("x1", f"must have rows that {self.world_size} ranks can share", rows)
        return {"y": Spec((rows // self.world_size, product.right.size), product.dtype)}

    def compute(self, y: Tensor, amax: None) -> None:
        with self.meet(M=len(self.x1)) as meeting:
            groups.check_place(self.given, "hcom", "world_size")
            partial = y if meeting.size == 1 else y.new_empty(len(self.x1), y.shape[1])
            self.multiply(self.product, self.x1, self.x1_scale, partial)
            y.copy_(sharded.summed(meeting, partial))

    @staticmethod
    def samples() -> Iterator[Sample]:
        def sample(common: dict[str, Any], **changes: Any) -> Sample:
            return Sample(common, in_c={"world_size": ..., "output_dtype": ...}, **changes)

        plain = {"x1": normal(3, 256), "x2": normal(5, 256).T, "hcom": ALONE, "world_size": 1}
        coded = plain | {"output_dtype": torch.float16, "bias": torch.randn(5)}
        yield sample(plain, bias=normal(5))
        yield sample(coded, x1=int8(3, 40), x2=int8(40, 5), x2_scale=scales(1, 5), chip=ASCEND_910B, comm_mode="aiv")
        yield sample(coded, x1=e4m3(3, 256), x2=e4m3(256, 5), x1_scale=scales(1), x2_scale=scales(1))
        yield sample(plain, x1=normal(3, 8), x2=normal(8, 5), exceeds="depth")
        yield sample(plain, reduce_op="max", refused=(INVALID, "reduce_op"))
        yield Sample(plain, hcom="group", world_size=2, refused=(INVALID, "x1"))

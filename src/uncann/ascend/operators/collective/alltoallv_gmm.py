"""An all-to-all of tokens to their experts, and then the experts' products."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.operators.collective import counted, groups
from uncann.ascend.status import NULL, TILING


@vendor(
    Torch(
        f"npu_alltoallv_gmm({counted.IN_TORCH}, bool permute_out_flag=False, str? comm_mode=None) "
        "-> (Tensor, Tensor, Tensor)"
    ),
    *(
        C(
            f"AlltoAllvGroupedMatMul{version}({counted.TENSORS_IN_C}, {mode}{counted.OPTIONS_IN_C}, "
            "bool permuteOutFlag, aclTensor* gmmY, aclTensor* mmYOptional, aclTensor* permuteOutOptional)",
            shape_status=TILING,
            hcom="group",
        )
        for version, mode in counted.VERSIONS.items()
    ),
)
class AlltoallvGmm(counted.Counted):
    """Sends the rows of `gmm_x` to their experts' ranks, and multiplies each there by its expert's weight.

    `gmm_x` is `[rows, K]`, float16 or bfloat16, sorted by expert. `gmm_weight` is `[E, K, N]` for this rank's E
    experts, or `[E, N, K]` with `trans_gmm_weight`. `send_counts[r * E + e]` rows go to expert e of rank r, and
    `recv_counts[r * E + e]` come from rank r for this rank's expert e. If the ranks' counts do not fit, every rank gets
    an error. W is a power of two from 2 on. The vendor reserves the two tensors of counts.

    The results are the products, by expert and then by the rank that sent, and two that may be None. The second is
    `mm_x @ mm_weight`, for a shared expert, where `trans_mm_weight` transposes the weight. With `permute_out_flag`, the
    third is the rows that came, in the order of the products.

    ```python
    x, weight = torch.randn(5, 16).half().npu(), torch.randn(2, 16, 8).half().npu()
    y, _, _ = torch_npu.npu_alltoallv_gmm(x, weight, "alone", 1, [2, 3], [2, 3])
    assert torch.equal(y[2:], x[2:] @ weight[1])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AllToAllvGmmNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_alltoallv_gmm.md",
        "ops-transformer: mc2/allto_allv_grouped_mat_mul",
        "ops-transformer: mc2/allto_allv_grouped_mat_mul/docs/aclnnAlltoAllvGroupedMatMulV2.md at b01d25b",
    )

    permute_out_flag: bool = False

    def plan(self, given: Operands) -> Outputs:
        routed, shared = self.plan_results(given)
        rows = Spec((routed.shape[0], self.gmm_x.shape[1]), routed.dtype) if self.permute_out_flag else None
        return {"gmm_y": routed, "mm_y": shared, "permute_out": rows}

    def compute(self, gmm_y: Tensor, mm_y: Tensor | None, permute_out: Tensor | None) -> None:
        with groups.meet(self.given, "hcom", {}) as meeting:
            sent, received = self.agreed_counts(meeting)
            _, (rows,) = meeting.all_to_all(sent.sum(1).tolist(), self.gmm_x)
        self.multiply(counted.regrouped(rows, received, permute_out), received, gmm_y)
        self.multiply_shared(mm_y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = counted.sample_arguments()
        yield Sample(common, mm_x=normal(2, 4), mm_weight=normal(6, 4), trans_mm_weight=True, permute_out_flag=True)
        yield Sample(common, send_counts=[5], refused=(TILING, "send_counts"))
        yield Sample(common, mm_x=normal(2, 4), refused=(NULL, "mm_weight"))

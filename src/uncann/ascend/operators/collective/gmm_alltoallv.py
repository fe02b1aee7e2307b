"""The experts' products, and then an all-to-all of them back to their tokens' ranks."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.collective import counted, groups
from uncann.ascend.status import TILING


@vendor(
    Torch(f"npu_gmm_alltoallv({counted.IN_TORCH}, str? comm_mode=None) -> (Tensor, Tensor)"),
    *(
        C(
            f"GroupedMatMulAlltoAllv{version}({counted.TENSORS_IN_C}, {mode}{counted.OPTIONS_IN_C}, aclTensor* y, "
            "aclTensor* mmYOptional)",
            shape_status=TILING,
            hcom="group",
        )
        for version, mode in counted.VERSIONS.items()
    ),
)
class GmmAlltoallv(counted.Counted):
    """Multiplies each row of `gmm_x` by its expert's weight, and sends the product back to the rank that it came from.

    It undoes the exchange of [`npu_alltoallv_gmm`](#npu_alltoallv_gmm), and takes that call's two lists of counts in
    each other's place. So `gmm_x` is sorted by expert and then by rank, while `send_counts[r * E + e]` counts the rows
    of expert e for rank r. The first result is sorted by the experts of the whole group. All else is as there.

    ```python
    x, weight = torch.randn(5, 16).half().npu(), torch.randn(2, 16, 8).half().npu()
    y, _ = torch_npu.npu_gmm_alltoallv(x, weight, "alone", 1, [2, 3], [2, 3])
    assert torch.equal(y[:2], x[:2] @ weight[0])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/GmmAllToAllvNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_gmm_alltoallv.md",
        "ops-transformer: mc2/grouped_mat_mul_allto_allv",
        "ops-transformer: mc2/grouped_mat_mul_allto_allv/docs/aclnnGroupedMatMulAlltoAllvV2.md at 9a6f092",
    )

    def plan(self, given: Operands) -> Outputs:
        routed, shared = self.plan_results(given)
        return {"y": routed, "mm_y": shared}

    def compute(self, y: Tensor, mm_y: Tensor | None) -> None:
        with groups.meet(self.given, "hcom", {}) as meeting:
            sent, _ = self.agreed_counts(meeting)
            self.multiply(self.gmm_x, sent, products := y.new_empty(len(self.gmm_x), y.shape[1]))
            _, (rows,) = meeting.all_to_all(sent.sum(1).tolist(), counted.regrouped(products, sent.T))
        y.copy_(rows)
        self.multiply_shared(mm_y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = counted.sample_arguments()
        yield Sample(common, gmm_weight=normal(3, 8, 16), trans_gmm_weight=True)
        yield Sample(common, trans_gmm_weight=True, refused=(TILING, "gmm_weight"))

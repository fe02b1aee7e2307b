"""CANN's first routing, in which the caller numbers the copies, and the count of each expert's rows."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.contract.checks import check_indices, may_read
from uncann.ascend.operators.moe import copies, quant_modes
from uncann.ascend.status import INVALID, TILING

_MAX_EXPERTS, _MAX_ROWS = 2048, 2**24
_C_INPUTS, _C_OUTPUTS = (
    "x, rowIdx, expertIdx, int64_t activeNum",
    "expandedXOut, expandedRowIdxOut, expandedExpertIdxOut",
)


@vendor(
    Torch(
        "npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, SymInt active_num) "
        "-> (Tensor, Tensor, Tensor)"
    ),
    C(f"MoeInitRouting({_C_INPUTS}, {_C_OUTPUTS})", shape_status=TILING),
)
class MoeInitRouting(VendorOperator):
    """Sorts the copies of the float `x` `[T, H]` by `expert_idx`, and returns `rows, index, sorted_experts`.

    `expert_idx` and `row_idx` are int32 `[T, k]`, as `npu_moe_gating_top_k_softmax` returns them. `row_idx` gives each
    copy a number below `T * k`, and the copy numbered `n` is of token `n % T`. `index[n]` is that copy's row, which is
    the order that `npu_moe_finalize_routing` reads by default. Only the first `min(active_num, T) * k` rows are made.

    ```python
    x = torch.randn(4, 16).npu()
    weights, experts, row_idx = torch_npu.npu_moe_gating_top_k_softmax(torch.randn(4, 8).npu(), k=2)
    rows, index, sorted_experts = torch_npu.npu_moe_init_routing(x, row_idx, experts, 4)
    assert torch.equal(rows[index[:4]], x)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeInitRoutingKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_init_routing.md",
        "ops-transformer: moe/moe_init_routing of November 2025",
    )

    x: Tensor
    row_idx: Tensor
    expert_idx: Tensor
    active_num: int

    def _row_dtype(self) -> torch.dtype:
        return self.x.dtype

    def _values(self) -> Tensor:
        return self.x

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x")
        given.check_dtype((torch.int32,), "row_idx", "expert_idx")
        given.check_rank((2,), "x", "expert_idx", status=TILING)
        (tokens, width), k = self.x.shape, self.expert_idx.shape[1]
        given.check_shape("expert_idx", (tokens, k), status=TILING)
        given.check_shape("row_idx", (tokens, k), status=TILING)
        if self.active_num < 0:
            raise given.refusal("active_num", "must not be negative", self.active_num, TILING)
        rows = Spec((min(self.active_num, tokens) * k, width), self._row_dtype())
        each = Spec((tokens * k,), torch.int32)
        return {"expanded_x": rows, "expanded_row_idx": each, "expanded_expert_idx": each}

    def compute(self, expanded_x: Tensor, expanded_row_idx: Tensor, expanded_expert_idx: Tensor) -> None:
        numbers = self.row_idx.flatten().long()
        check_indices(self.given.name("row_idx"), numbers, len(numbers))
        experts, order = self.expert_idx.flatten().sort(stable=True)
        expanded_expert_idx.copy_(experts)
        copies.invert(numbers := numbers[order], expanded_row_idx.zero_())
        copies.gather_rows(self._values(), numbers[: len(expanded_x)] % len(self.x), expanded_x)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 4), "row_idx": torch.arange(6).view(2, 3).T.int(), "active_num": 2}
        common |= {"expert_idx": torch.randint(3, (3, 2)).int()}
        yield Sample(common)
        yield Sample(common, active_num=-1, refused=(TILING, "active_num"))


@vendor(C(f"MoeInitRoutingQuant({_C_INPUTS}, double scale, double offset, {_C_OUTPUTS})", shape_status=TILING))
class MoeInitRoutingQuant(MoeInitRouting):
    """`aclnnMoeInitRouting`, whose rows are the int8 of `x * scale + offset`, computed in float16.

    ```python
    from uncann.ascend import aclnn

    aclnn.aclrtSetDevice(0)
    x, ids, rows = torch.tensor([[1.0, -9.0]]), torch.zeros(1, 1).int(), torch.zeros(1, 2, dtype=torch.int8)
    first, vectors = aclnn.aclnnMoeInitRoutingQuantGetWorkspaceSize, [torch.zeros(1).int() for _ in range(2)]
    size, executor, status = first(x, ids, ids, 1, 20.0, 1.0, rows, *vectors)
    assert status == 0 and aclnn.aclnnMoeInitRoutingQuant(None, size, executor, None) == 0
    assert rows.tolist() == [[21, -128]]
    ```
    """

    sources = ("ops-transformer: moe/moe_init_routing_quant of November 2025",)  # type: ignore[assignment]

    scale: float
    offset: float

    def _row_dtype(self) -> torch.dtype:
        return torch.int8

    def _values(self) -> Tensor:
        scale, offset = self.x.new_tensor([self.scale, self.offset], dtype=torch.float32)
        return quant_modes.quantize_static(self.x, scale, offset, torch.float16)

    @staticmethod
    def samples() -> Iterator[Sample]:
        in_c = {"expanded_row_idx": torch.zeros(6).int(), "expanded_expert_idx": torch.zeros(6).int()}
        in_c |= {"expanded_x": torch.zeros(4, 4, dtype=torch.int8)}
        yield Sample(next(MoeInitRouting.samples()).arguments, scale=30.0, offset=1.0, in_c=in_c)


@vendor(
    Torch("npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor"),
    C(
        "MoeComputeExpertTokens(sortedExperts, int64_t numExperts, out)",
        shape_status=TILING,
        sorted_expert_for_source_row="sortedExperts",
        num_expert="numExperts",
    ),
)
class MoeComputeExpertTokens(VendorOperator):
    """Where each expert's rows end, from the rows' experts in ascending order. Both are int32 vectors.

    These running totals are the `group_list` of `npu_grouped_matmul`. Rows whose expert is `num_expert` or more are
    not counted, and an expert that is negative or out of order is refused. There are at most 2048 experts, and 16777216
    rows.

    ```python
    totals = torch_npu.npu_moe_compute_expert_tokens(torch.tensor([0, 0, 2]).int().npu(), 4)
    assert totals.tolist() == [2, 2, 3, 3]
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_compute_expert_tokens.md",
        "ops-transformer: moe/moe_compute_expert_tokens of November 2025",
    )

    sorted_expert_for_source_row: Tensor
    num_expert: int

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((torch.int32,), role := "sorted_expert_for_source_row")
        given.check_rank((1,), role, status=TILING)
        given.check_between("num_expert", 1, _MAX_EXPERTS, status=TILING)
        if (rows := given[role].shape[0]) > _MAX_ROWS:
            raise given.refusal(role, f"must have at most {_MAX_ROWS} elements", rows, TILING)
        return {"out": Spec((self.num_expert,), torch.int32)}

    def compute(self, out: Tensor) -> None:
        ids = self.sorted_expert_for_source_row.contiguous()
        if may_read(ids) and len(falls := (ids < F.pad(ids, (1, 0))[:-1]).nonzero()):
            got = f"{int(ids[falls[0]])} at {int(falls[0])}"
            raise self.given.refusal("sorted_expert_for_source_row", "must be 0 or more, and never fall", got)
        experts = torch.arange(self.num_expert, dtype=torch.int32, device=out.device)
        torch.searchsorted(ids, experts, out_int32=True, right=True, out=out)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"sorted_expert_for_source_row": (ids := torch.tensor([0, 2, 2, 4]).int()), "num_expert": 4}
        yield Sample(common)
        yield Sample(common, num_expert=0, refused=(TILING, "num_expert"))
        yield Sample(common, sorted_expert_for_source_row=ids.long(), refused=(INVALID, "sorted_expert_for_source_row"))

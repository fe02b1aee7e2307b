"""The routing that CANN had before V3. Despite its name, `npu_moe_init_routing_v2` is V3."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.moe import copies, quant_modes
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NULL, TILING, Status

_NO_COUNTS, _TOTALS, _COUNTS = 0, 1, 2
_REFUSED = Status.ACLNN_ERR_INNER_NULLPTR
"""What the vendor's page gives for a wrong shape or option."""


class _RoutingV2(VendorOperator):
    """What the plain and the quantising operator share."""

    x: Tensor
    expert_idx: Tensor
    active_num: int = 0
    expert_capacity: int = 0
    expert_num: int = 0
    drop_pad_mode: int = 0
    counts_flag: int = _NO_COUNTS
    before_capacity_flag: bool = False

    def _plan_routing(self, given: Operands, dtype: torch.dtype, status: Status) -> dict[str, Any]:
        """Plan the routing. `dtype` is that of the rows, and `status` what a wrong shape or option gets."""
        on_950 = self.chip in ONLY_950
        given.check_dtype(FLOATS, "x")
        given.check_dtype(copies.ID_DTYPES if on_950 else (torch.int32,), "expert_idx")
        given.check_rank((2,), "x", status=status)
        given.check_rank((1 if on_950 else 2, 2), "expert_idx", status=status)
        (tokens, width), count = self.x.shape, self.expert_idx.numel()
        given.check_shape("expert_idx", (tokens, *self.expert_idx.shape[1:]), status=status)
        given.check_option("drop_pad_mode", (0, 1), status=status)
        given.check_option("counts_flag", (_NO_COUNTS, _TOTALS, _COUNTS), status=status)
        given.check_between("active_num", 0, 2**63 - 1, status=status)
        given.check_between(
            "expert_num", int(bool(self.drop_pad_mode or self.counts_flag)), copies.MAX_INT32, status=status
        )
        index, counts = Spec((count,), torch.int32), Spec((self.expert_num,), torch.int32)
        if not self.drop_pad_mode:
            given.check_between("expert_capacity", 0, 2**63 - 1, status=status)
            rows = Spec((min(self.active_num or count, count), width), dtype)
            return {"expanded_x": rows, "expanded_row_idx": index, "counts": counts if self.counts_flag else None}
        given.check_between("expert_capacity", 1, tokens, status=status)
        given.check_not_empty("expert_idx")
        rows = Spec((self.expert_num, self.expert_capacity, width), dtype)
        before_capacity = counts if self.before_capacity_flag else None
        return {"expanded_x": rows, "expanded_row_idx": index, "before_capacity": before_capacity}

    def _route(
        self, rows: int, index: Tensor, counts: Tensor | None, before_capacity: Tensor | None, *, bounded: bool = False
    ) -> copies.Routes:
        """Fills the index and the counts. With counts, or if `bounded`, the copies of unknown experts are dropped."""
        if self.drop_pad_mode:
            routes = copies.route_to_capacity(self.expert_idx, self.expert_num, self.expert_capacity, index)
        else:
            experts = range(self.expert_num) if self.counts_flag or bounded else None
            routes = copies.route(self.expert_idx, experts, rows, index)
        if counts is not None:
            counts.copy_(routes.totals if self.counts_flag == _TOTALS else routes.counts)
        if before_capacity is not None:
            before_capacity.copy_(routes.counts)
        return routes


@vendor(
    C(
        "MoeInitRoutingV2(x, expertIdx, int64_t activeNumOptional, int64_t expertCapacityOptional, "
        "int64_t expertNumOptional, int64_t dropPadModeOptional, int64_t expertTokensCountOrCumsumFlagOptional, "
        "bool expertTokensBeforeCapacityFlagOptional, expandedXOut, expandedRowIdxOut, "
        "expertTokensCountOrCumsumOutOptional, expertTokensBeforeCapacityOutOptional)",
        shape_status=_REFUSED,
        counts_flag="expertTokensCountOrCumsumFlagOptional",
        before_capacity_flag="expertTokensBeforeCapacityFlagOptional",
        counts="expertTokensCountOrCumsumOutOptional",
        before_capacity="expertTokensBeforeCapacityOutOptional",
    )
)
class MoeInitRoutingV2(_RoutingV2):
    """`aclnnMoeInitRoutingV3` for float tokens and all experts, without quantising, and with each copy's row as index.

    Its counts are int32 `[expertNum]`. With `dropPadMode=0`, the first flag asks for running totals (1) or counts (2),
    and a positive `activeNum` keeps so many rows at most. With `dropPadMode=1`, the second flag asks for the counts,
    which include the copies that did not fit. `expertIdx` is int32 `[T, k]`, and on the 950 also int64, or `[T]`.

    ```python
    from uncann.ascend import aclnn

    aclnn.aclrtSetDevice(0)
    x, experts = torch.randn(3, 4), torch.tensor([[1], [0], [1]]).int()
    rows, index, counts = torch.empty(3, 4), torch.empty(3).int(), torch.empty(2).int()
    first = aclnn.aclnnMoeInitRoutingV2GetWorkspaceSize
    size, executor, status = first(x, experts, 0, 0, 2, 0, 2, False, rows, index, counts, None)
    assert status == 0 and aclnn.aclnnMoeInitRoutingV2(None, size, executor, None) == 0
    assert index.tolist() == [1, 0, 2] and counts.tolist() == [1, 2]
    ```
    """

    sources = ("ops-transformer: moe/moe_init_routing_v2/docs at 11af889a",)

    def plan(self, given: Operands) -> Outputs:
        return self._plan_routing(given, self.x.dtype, _REFUSED)

    def compute(
        self, expanded_x: Tensor, expanded_row_idx: Tensor, counts: Tensor | None, before_capacity: Tensor | None
    ) -> None:
        rows = expanded_x.flatten(0, -2)
        self._route(len(rows), expanded_row_idx, counts, before_capacity).gather(self.x, rows)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 4), "expert_idx": torch.randint(3, (3, 2)).int()}
        in_c = {"expanded_x": normal(6, 4), "expanded_row_idx": torch.zeros(6).int(), "counts": torch.zeros(3).int()}
        yield Sample(common, expert_num=3, counts_flag=_TOTALS, in_c=in_c)
        yield Sample(common, counts_flag=_COUNTS, refused=(_REFUSED, "expert_num"))
        yield Sample(common, expert_idx=torch.zeros(3, 2).long(), chip="Ascend910B", refused=(INVALID, "expert_idx"))


@vendor(
    Torch(
        "npu_moe_init_routing_quant(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
        "int active_num=1024, int expert_capacity=0, int expert_num=256, int drop_pad_mode=0, "
        "int expert_tokens_num_mode=0, bool expert_tokens_before_capacity_flag=False, int quant_mode=1) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        counts_flag="expert_tokens_num_mode",
        before_capacity_flag="expert_tokens_before_capacity_flag",
    ),
    C(
        "MoeInitRoutingQuantV2(x, expertIdx, scaleOptional, offsetOptional, int64_t activeNum, int64_t expertCapacity, "
        "int64_t expertNum, int64_t dropPadMode, int64_t expertTokensCountOrCumsumFlag, "
        "bool expertTokensBeforeCapacityFlag, int64_t quantMode, expandedXOut, expandedRowIdxOut, "
        "expertTokensCountOrCumsumOutOptional, expertTokensBeforeCapacityOutOptional, dynamicQuantScaleOutOptional)",
        shape_status=TILING,
        counts_flag="expertTokensCountOrCumsumFlag",
        before_capacity_flag="expertTokensBeforeCapacityFlag",
        counts="expertTokensCountOrCumsumOutOptional",
        before_capacity="expertTokensBeforeCapacityOutOptional",
        expanded_scale="dynamicQuantScaleOutOptional",
    ),
)
class MoeInitRoutingQuantV2(_RoutingV2):
    """`aclnnMoeInitRoutingV2` with int8 rows. It returns `rows, index, counts, counts_before_capacity, scales`.

    `expert_tokens_num_mode` is that operator's first flag, and a result that is not asked for is None. Note that
    `active_num` keeps at most 1024 rows by default, and that 0 keeps all.

    | `quant_mode` | `rows` | `scales` |
    |---|---|---|
    | 0 | `x * scale + offset`, each float32 `[1]`, in float16 | None |
    | 1 | `x * scale / scales`. The optional float32 `scale` is `[1, H]` or `[expert_num, H]` | float32: the largest \
magnitude in each row of `x * scale`, over 127 |

    ```python
    x, experts = torch.randn(4, 16).npu(), torch.randint(8, (4, 2)).int().npu()
    rows, index, counts, _, scales = torch_npu.npu_moe_init_routing_quant(x, experts, expert_tokens_num_mode=2)
    assert rows.dtype == torch.int8 and counts.sum() == 8
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeInitRoutingQuantKernelNpuOpApi.cpp",
        "ops-transformer: moe/moe_init_routing_quant_v2 of November 2025",
    )

    scale: Tensor | None = None
    offset: Tensor | None = None
    quant_mode: int = quant_modes.DYNAMIC

    def plan(self, given: Operands) -> Outputs:
        given.check_rank((2,), "expert_idx", status=TILING)
        outputs = self._plan_routing(given, torch.int8, TILING)
        given.check_option("quant_mode", (quant_modes.STATIC, quant_modes.DYNAMIC), status=TILING)
        given.check_dtype((torch.float32,), "scale", "offset")
        if self.quant_mode == quant_modes.STATIC:
            given.require("scale", "offset", why=f" with {given.name('quant_mode')}={self.quant_mode}")
            given.check_shape("scale", (1,), status=TILING)
            given.check_shape("offset", (1,), status=TILING)
            return outputs
        *rows, width = outputs["expanded_x"].shape
        given.check_shape("scale", (1, width), (max(self.expert_num, 1), width), status=TILING)
        return outputs | {"expanded_scale": Spec((math.prod(rows),), torch.float32)}

    def compute(
        self,
        expanded_x: Tensor,
        expanded_row_idx: Tensor,
        counts: Tensor | None,
        before_capacity: Tensor | None,
        expanded_scale: Tensor | None,
    ) -> None:
        rows, bounded = expanded_x.flatten(0, -2), self.scale is not None and len(self.scale) > 1
        routes = self._route(len(rows), expanded_row_idx, counts, before_capacity, bounded=bounded)
        if expanded_scale is None:
            assert self.scale is not None and self.offset is not None
            routes.gather(quant_modes.quantize_static(self.x, self.scale, self.offset, torch.float16), rows)
        elif rows.numel():
            quant_modes.route_dynamic(self.x, routes, self.scale, 0, rows, expanded_scale)
        else:
            expanded_scale.zero_()

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 4), "expert_idx": torch.randint(3, (3, 2)).int(), "expert_num": 3}
        padded = {"drop_pad_mode": 1, "expert_capacity": 2, "before_capacity_flag": True}
        yield Sample(common, scale=torch.rand(3, 4), counts_flag=_TOTALS)
        yield Sample(common | padded, quant_mode=0, scale=torch.tensor([30.0]), offset=torch.ones(1))
        yield Sample(common, quant_mode=0, refused=(NULL, "scale"))

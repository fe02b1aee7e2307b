"""Sending each token to the ranks that hold its experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    C,
    DType,
    Operands,
    Outputs,
    Packed,
    Placeholder,
    Sample,
    Spec,
    Torch,
    normal,
    vendor,
)
from uncann.ascend.device.distributed.meeting import Meeting
from uncann.ascend.operators.collective import experts, payloads
from uncann.ascend.operators.collective.experts import Deployment, ExpertParallel, RankRoutes
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID, NO_KERNEL, TILING
from uncann.runtime.transfer import as_bits

_ASSIST_PER_ROW, _RANKS_PER_SERVER = 128, 8

_FIRST = f"Tensor x, Tensor expert_ids, {experts.GROUPS_IN_TORCH}, *, Tensor? scales=None, Tensor? x_active_mask=None"
_OPTIONS = f"{experts.OPTIONS_IN_TORCH}, int quant_mode=0, int global_bs=0, int expert_token_nums_type=1"
_RESULTS = f"({', '.join(['Tensor'] * 7)})"
_C_OPTIONS = f"{experts.GROUPS_IN_C}, int64_t quantMode, int64_t globalBs, int64_t expertTokenNumsType"


def _in_c(version: str, tensors: str = "", options: str = "") -> C:
    outputs = "expandXOut dynamicScalesOut? assistInfoForCombineOut expertTokenNumsOut epRecvCountsOut tpRecvCountsOut?"
    return C(
        f"MoeDistributeDispatch{version}(x, expertIds, scalesOptional, xActiveMaskOptional, expertScalesOptional"
        f"{tensors}, {_C_OPTIONS}, const char* commAlg{options}, "
        f"{', '.join(f'aclTensor* {name}' for name in outputs.split())}, aclTensor* expandScalesOut?)",
        shape_status=TILING,
        expand_idx="assistInfoForCombineOut",
    )


@vendor(
    Torch(
        f"npu_moe_distribute_dispatch_v2({_FIRST}, Tensor? expert_scales=None, Tensor? elastic_info=None, "
        f"Tensor? performance_info=None, {_OPTIONS}, {experts.SPECIAL_IN_TORCH}, int? y_dtype=None, "
        f"int? x_dtype=None, int? scales_dtype=None) -> {_RESULTS}"
    ),
    Torch(f"npu_moe_distribute_dispatch({_FIRST}, Tensor? expert_scales=None, {_OPTIONS}) -> {_RESULTS}"),
    _in_c("V4", ", elasticInfoOptional, performanceInfoOptional", f", {experts.SPECIAL_IN_C}"),
    _in_c("V3", ", elasticInfoOptional", f", {experts.SPECIAL_IN_C}"),
    _in_c("V2"),
    C(
        f"MoeDistributeDispatch(x, expertIds, scales?, xActiveMask?, expertScales?, {_C_OPTIONS}, aclTensor* expandX, "
        "aclTensor* dynamicScales?, aclTensor* expandIdx, aclTensor* expertTokenNums, aclTensor* epRecvCounts, "
        "aclTensor* tpRecvCounts?, aclTensor* expandScales?)",
        shape_status=TILING,
    ),
)
class MoeDistributeDispatch(ExpertParallel):
    """Sends a copy of each token to the rank of each expert that it chose. Combine brings the results back.

    `x` is `[BS, H]`, float16 or bfloat16, and `expert_ids` is int32 `[BS, K]`, with K up to 16. The ranks hold L routed
    experts each, in order. If BS differs between ranks, `global_bs` is W times the largest that it may be. A rank has
    room for `A = global_bs * min(L, K)` rows, where a `global_bs` of 0 means `BS * W`. The results are these:

    | Result | Shape | Meaning |
    |---|---|---|
    | `expand_x` | `[A, H]` | The rows that came, by local expert, then by their rank, and then in its order |
    | `dynamic_scales` | See below | Their scales |
    | `assist_info_for_combine` | int32 `[128 * A]` | For combine. The first version has `expand_idx`, `[BS * K]` |
    | `expert_token_nums` | int64 `[L]` | Each expert's rows, or with `expert_token_nums_type=0` their running sum |
    | `ep_recv_counts` | int32 `[L * W]` | The running sum of the rows, by expert and then by rank |
    | `tp_recv_counts` | int32 `[tp_world_size]` | The rows that came to each rank of a pair |
    | `expand_scales` | float32 `[A]` | Each row's weight from `expert_scales`, which is float32 `[BS, K]` |

    What a call does not compute is zero here, as are the rows that are left over. The chip leaves them unset. On the
    910B, `expert_scales` makes `ep_recv_counts` longer by `2 * global_bs * K * (W // 8)`. In C, a result may be longer.

    | `quant_mode` | `y_dtype` | Rows | `dynamic_scales` |
    |---|---|---|---|
    | 0 | That of `x`, or hifloat8 | `x` | Not computed |
    | 1 | int8 or hifloat8 | `x * scales` | Not computed |
    | 2 | int8 or FP8 | `x * scales`, times the type's largest value over the row's | The reciprocal of that, `[A]` |
    | 3 | FP8 | The same, for each 128 values | `[A, ceil(H / 128)]` |
    | 4 | FP8 or FP4 | MX, by uncann's rule `floor` | E8M0, `[A, 2 * ceil(H / 64)]` |
    | 5 | FP8 | MX, by the rule `rceil`, where a block's largest magnitude counts as at least 1e-4 | The same |

    The 910B has modes 0 and 2 with their first type, and the first version has no `y_dtype`. `scales` is float32 with a
    row of H for each expert, shared ones first, and is optional in modes 2 and 3. In mode 1 it may be `[H]` or `[1]`,
    and must be `[1]` for hifloat8. Tokens that are quantised already go in mode 0 with their own `scales`. On the 950
    they are FP8, hifloat8 or FP4, with float32 or E8M0 `[BS, any]`, and `x_dtype` and `scales_dtype` say what bytes
    hold. On the 910B they are int32, with float32 `[BS]`.

    - **Masks.** `x_active_mask` is `[BS]`, with every True first, or `[BS, K]`. Other choices are neither read nor
      sent.
    - **Shared experts**, on the 950. The first `shared_expert_rank_num` ranks hold `shared_expert_num` of them, on R
      ranks each. Rank r sends every active token to replica `r % R` of each. There L is 1, and A is `ceil(W / R)` times
      the largest BS.
    - **Special experts.** The ids after the routed ones are `zero_expert_num` zero experts, `copy_expert_num` copying
      ones and, on the 950, `const_expert_num` constant ones. Nothing is sent for them.
    - **Pairs.** With `tp_world_size=2` and L of 1, a rank's rows are followed by those that came to the other rank of
      `group_tp`, and there is room for `2 * A`.
    - **Lost ranks.** `elastic_info` is int32 `[4 + 2 * W]`: whether ranks are lost, and how many ranks, shared ranks
      and routed experts are left. Then come each rank's new number, and each new number's rank. Only those left call.
    - **Timing.** The microseconds that a call spends with other ranks are added to their entries of `performance_info`.

    A token may choose an expert twice, which the vendor forbids, unless more than A rows then come to one rank.

    ```python
    x, ids = torch.randn(3, 1024).bfloat16().npu(), torch.tensor([[0, 3], [3, 1], [1, 0]]).int().npu()
    expand_x, _, _, counts, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, "alone", 1, 0, 4)
    assert counts.tolist() == [2, 2, 0, 2] and torch.equal(expand_x, x[[0, 2, 1, 2, 0, 1]])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeDistributeDispatchV2KernelOpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/MoeDistributeDispatchKernelOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_distribute_dispatch_v2.md",
        "ops-transformer: mc2/moe_distribute_dispatch_v2",
        "ops-transformer: mc2/moe_distribute_dispatch_v2/op_kernel/moe_distribute_dispatch_v2_quant.h at dc032f7",
        experts.PAGE,
    )

    x: Tensor
    scales: Tensor | None = None
    expert_scales: Tensor | None = None
    quant_mode: int = 0
    expert_token_nums_type: int = 1
    y_dtype: int | None = None
    x_dtype: int | None = None
    scales_dtype: int | None = None

    def tokens_role(self) -> str:
        return "x"

    def _room(self, whole: Deployment) -> tuple[int, int]:
        """The room that the results need, for rows and for experts.

        Once ranks are lost, any rank may have to hold experts of either kind.
        """
        routed = self.all_tokens * torch.sym_min(whole.per_rank, self.expert_ids.shape[1])
        if not whole.shared_ranks:
            return routed, whole.per_rank
        shared = self.all_tokens // whole.size * -(-whole.size // (whole.shared_ranks // whole.shared_experts))
        if self.elastic_info is not None:
            return torch.sym_max(routed, shared), whole.per_rank
        return shared if whole.rank < whole.shared_ranks else routed, whole.local

    def plan(self, given: Operands) -> Outputs:
        self.whole = whole = self.plan_routes(given)
        tokens, choices = self.expert_ids.shape
        given.check_shape("x", (tokens, self.x.shape[1]), status=TILING)
        given.check_dtype((torch.float32,), "expert_scales")
        given.check_shape("expert_scales", (tokens, choices), status=TILING)
        given.check_option("expert_token_nums_type", (0, 1))
        is_first = not given.has("comm_alg")
        self.payload = payload = payloads.plan(given, whole.experts + whole.shared_experts, is_first_version=is_first)
        self.packs_input = payload.is_quantized and payload.kind.startswith("float4")

        def longer(role: str, least: int, usual: int | None = None) -> int:
            """The length of a result, for which C may pass a longer tensor than is needed."""
            if not given.in_c:
                return least if usual is None else usual
            return max([least, *([] if given[role] is None else given[role].shape[:1])])

        def rows_of(role: str, row: Spec | Packed) -> Any:
            return row._replace(shape=(longer(role, self.room * ranks), *row.shape))

        (self.room, local), ranks = self._room(whole), max(self.tp_world_size, 1)
        counts = local * whole.size * ranks
        usual_counts = counts
        if self.expert_scales is not None and (is_first or self.chip != ASCEND_950):
            usual_counts += 2 * self.all_tokens * choices * (whole.size // _RANKS_PER_SERVER)
        assist = None if is_first else torch.sym_max(tokens * choices, self.room * _ASSIST_PER_ROW)
        has_weights = self.expert_scales is not None and not (given.in_c and given["expand_scales"] is None)
        return {
            "expand_x": rows_of("expand_x", payload.row),
            "dynamic_scales": rows_of("dynamic_scales", payload.scales)
            if payload.scales
            else Placeholder((self.room * ranks,), torch.float32),
            "expand_idx": Spec((longer("expand_idx", tokens * choices, assist),), torch.int32),
            "expert_token_nums": Spec((local,), torch.int64),
            "ep_recv_counts": Spec((longer("ep_recv_counts", counts, usual_counts),), torch.int32),
            "tp_recv_counts": (Spec if ranks == 2 else Placeholder)((self.tp_world_size,), torch.int32),
            "expand_scales": (Spec if has_weights else Placeholder)(
                (longer("expand_scales", self.room),), torch.float32
            ),
        }

    def _outgoing(self, routes: RankRoutes, copies: Tensor) -> list[Tensor]:
        """The rows for these copies, and their scales if they have any, as integers."""
        (_, columns), choices, scales = routes.slots.shape, self.expert_ids.shape[1], self.scales
        tokens = copies // columns
        if self.payload.is_quantized and scales is not None:
            parts = [self.x, scales]
        elif scales is None or scales.ndim == 1:
            parts = payloads.quantize(self.payload, self.x, scales)
        else:
            shared = torch.arange(columns - choices, device=copies.device).expand(len(self.x), -1)
            chosen = torch.cat([self.expert_ids + self.whole.shared_experts, shared], 1).flatten()[copies]
            return [as_bits(part) for part in payloads.quantize(self.payload, self.x[tokens], scales[chosen])]
        return [as_bits(part).index_select(0, tokens) for part in parts]

    def _send(self, meeting: Meeting, deployment: Deployment) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """Send the tokens, and return this rank's `expand_idx`, and the counts, order and contents of the rows that
        came.
        """
        routes, per_rank = self.routes(deployment), deployment.per_rank
        slots, order = routes.slots.flatten().sort(stable=True)
        by_rank = routes.counts[:-1].view(-1, per_rank).sum(1).tolist()
        copies = order[: sum(by_rank)]
        parts = self._outgoing(routes, copies)
        if self.expert_scales is not None:
            weights = torch.nn.functional.pad(self.expert_scales, (0, deployment.shared_experts), value=1)
            parts.append(weights.flatten()[copies])
        # Where a row belongs at its expert's rank: by that expert, and then by this rank.
        places = slots[: len(copies)] % per_rank * deployment.size + deployment.rank
        _, (places, *parts) = meeting.all_to_all(by_rank, places, *parts)
        if len(places) > self.room:
            expected = f"must send at most {self.room} rows to a rank, as they do if no token has an expert twice"
            raise self.given.refusal("expert_ids", expected, len(places))

        positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        indices = (positions.view_as(routes.slots) - routes.starts()).masked_fill_(
            routes.slots == deployment.nowhere, 0
        )
        counts = torch.bincount(places, minlength=deployment.local * deployment.size)
        return indices[:, : self.expert_ids.shape[1]].flatten(), counts, places.argsort(stable=True), parts

    def compute(
        self,
        expand_x: Tensor,
        dynamic_scales: Tensor | None,
        expand_idx: Tensor,
        expert_token_nums: Tensor,
        ep_recv_counts: Tensor,
        tp_recv_counts: Tensor | None,
        expand_scales: Tensor | None,
    ) -> None:
        terms = {"quant_mode": self.quant_mode, "the type of the rows": self.payload.kind}
        targets = [as_bits(output) for output in (expand_x, dynamic_scales) if output is not None]
        with self.in_pair() as pair:
            with self.among_experts(self.whole, **terms) as (meeting, deployment):
                indices, counts, order, parts = self._send(meeting, deployment)
            running, totals, weights = counts.cumsum(0), counts.view(-1, deployment.size).sum(1), parts[-1]
            if expand_scales is not None:
                weights = weights[order]
            if pair is not None:
                (both,) = pair.all_gather(running[None])
                parts = pair.all_gather(*(part[order] for part in parts[: len(targets)]))
                # This rank's rows come first.
                order = torch.arange(len(parts[0]), device=order.device).roll(len(order) * pair.rank)
                running, totals = both.roll(pair.rank, 0).flatten(), both[:, -1:].sum(0)

        for target, part in zip(targets, parts, strict=False):
            torch.index_select(part, 0, order, out=target[: len(order)])
            target[len(order) :] = 0
        totals = torch.nn.functional.pad(totals, (0, len(expert_token_nums) - len(totals)))
        expert_token_nums.copy_(totals if self.expert_token_nums_type else totals.cumsum(0))
        for output, values in ((expand_idx, indices), (ep_recv_counts, running), (expand_scales, weights)):
            if output is not None:
                output.zero_()[: len(values)] = values
        if tp_recv_counts is not None:
            tp_recv_counts.copy_(both[:, -1])

    @staticmethod
    def samples() -> Iterator[Sample]:
        ids = torch.tensor([[0, 3], [3, 1], [1, 0]], dtype=torch.int32)
        small = experts.alone(4) | {"x": normal(3, 32), "expert_ids": ids}
        wide, mask = small | {"x": normal(3, 1024)}, torch.tensor([True, True, False])
        yield Sample(small, chip=ASCEND_910B, quant_mode=2, scales=torch.rand(4, 32), expert_scales=torch.rand(3, 2))
        fp4 = {"quant_mode": 4, "y_dtype": DType("float4_e2m1fn_x2"), "x_active_mask": mask, "elastic_info": None}
        yield Sample(wide | fp4, chip=ASCEND_950, in_c={"y_dtype": ...})
        yield Sample(small, chip=ASCEND_950, comm_alg="", exceeds="sizes")
        yield Sample(wide, elastic_info=torch.zeros(6, dtype=torch.int32), exceeds="withdrawn")
        yield Sample(small, chip=ASCEND_910B, quant_mode=4, refused=(TILING, "quant_mode"))
        yield Sample(small, chip=ASCEND_910B, const_expert_num=1, refused=(NO_KERNEL, "const_expert_num"))
        yield Sample(small, chip=ASCEND_910B, group_ep="group", refused=(INVALID, "ep_world_size"))

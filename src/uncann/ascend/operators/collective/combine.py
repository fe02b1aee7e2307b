"""Bringing the experts' results back to their tokens."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.device.distributed.meeting import Meeting
from uncann.ascend.operators.collective import experts, payloads
from uncann.ascend.operators.collective.experts import Deployment, ExpertParallel, RankRoutes
from uncann.ascend.operators.matmul.quant_modes import refuse_tensors
from uncann.ascend.operators.moe import sums
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import NULL, TILING

_CONSTANTS = ("const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v")
_RESERVED = ("activation_scale", "weight_scale", "group_list")

_FIRST = "Tensor expand_x, Tensor expert_ids"
_TENSORS = f"Tensor ep_send_counts, Tensor expert_scales, {experts.GROUPS_IN_TORCH}, *"
_C_OPTIONS = f"{experts.GROUPS_IN_C}, int64_t globalBs, int64_t outDtype, int64_t commQuantMode, int64_t groupListType"
_C_SPECIAL = (
    ", elasticInfoOptional, oriXOptional, constExpertAlpha1Optional, constExpertAlpha2Optional, constExpertVOptional"
)


def _optional(*names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in ("tp_send_counts", "x_active_mask", *names))


def _in_c(version: str, tensors: str = "") -> C:
    alphas: dict[str, Any] = {f"const_expert_alpha_{n}": f"constExpertAlpha{n}Optional" for n in (1, 2) if tensors}
    return C(
        f"MoeDistributeCombine{version}(expandX, expertIds, assistInfoForCombine, epSendCounts, expertScales, "
        "tpSendCountsOptional, xActiveMaskOptional, activationScaleOptional, weightScaleOptional, groupListOptional, "
        f"expandScalesOptional, sharedExpertXOptional{tensors}, {_C_OPTIONS}, const char* commAlg"
        f"{tensors and ', ' + experts.SPECIAL_IN_C}, aclTensor* xOut)",
        shape_status=TILING,
        expand_idx="assistInfoForCombine",
        **alphas,
    )


@vendor(
    Torch(
        f"npu_moe_distribute_combine_v2({_FIRST}, Tensor assist_info_for_combine, {_TENSORS}, "
        f"{_optional('expand_scales', 'shared_expert_x', 'elastic_info', 'ori_x', *_CONSTANTS, 'performance_info')}, "
        f"{experts.OPTIONS_IN_TORCH}, int global_bs=0, int comm_quant_mode=0, {experts.SPECIAL_IN_TORCH}) -> Tensor",
        expand_idx="assist_info_for_combine",
    ),
    Torch(
        f"npu_moe_distribute_combine({_FIRST}, Tensor expand_idx, {_TENSORS}, "
        f"{_optional(*_RESERVED, 'expand_scales', 'shared_expert_x')}, {experts.OPTIONS_IN_TORCH}, int global_bs=0, "
        "int out_dtype=0, int comm_quant_mode=0, int group_list_type=0) -> Tensor"
    ),
    _in_c("V4", f"{_C_SPECIAL}, performanceInfoOptional"),
    _in_c("V3", _C_SPECIAL),
    _in_c("V2"),
    C(
        "MoeDistributeCombine(expandX, expertIds, expandIdx, epSendCounts, expertScales, tpSendCounts?, xActiveMask?, "
        f"activationScale?, weightScale?, groupList?, expandScales?, {_C_OPTIONS}, aclTensor* x)",
        shape_status=TILING,
    ),
)
class MoeDistributeCombine(ExpertParallel):
    """Returns each row of `expand_x` to the rank that dispatch took it from, and sums each token's rows there.

    `x[t] = sum(expert_scales[t, j] * result[t, j]) + its shared experts' results + shared_expert_x[t]`

    The sum is in float32, and is rounded once. `expand_x` is `[A, H]`, float16 or bfloat16, and the result is `[BS,
    H]`. `expert_scales` is float32 `[BS, K]`. On the 950 it may be empty, for weights of 1. `assist_info_for_combine`,
    `ep_send_counts` and `tp_send_counts` are what dispatch returned, and the ids, the mask, the groups and the numbers
    of experts are what it was given. If they do not fit together, every rank gets an error. A choice that the mask
    leaves out adds nothing. `expand_scales` repeats the weights for the chip's hierarchical algorithm, and is not read.
    Nor are the arguments that the vendor reserves, of which `activation_scale` must be None.

    `shared_expert_x` is `[BS, H]` or `[B, S, H]`, for a shared expert that ran on this rank, so there are no shared
    ranks. The first version ignores it, as the vendor's does. With `tp_world_size=2`, the two ranks of `group_tp` first
    add their results for each row, in the dtype of `expand_x`.

    A zero expert's result is 0, and a copying expert's is `ori_x`, `[BS, H]`. That of constant expert c is
    `const_expert_alpha_1[c] * ori_x + const_expert_alpha_2[c] * const_expert_v[c]`. These three have a row of H for
    each constant expert. The alphas may have one number for each, as in earlier releases of CANN.

    `comm_quant_mode` quantises the rows for their way. 2 is int8 with a scale for each 8 values, which has the dtype of
    `expand_x`. On the 950, 3 and 4 are MXFP8 in E5M2 and E4M3, by uncann's rule `floor`. The 910B has int8 only in its
    hierarchical algorithm, which quantises partial sums. uncann gives the 950's values there too.

    ```python
    x, ids = torch.randn(3, 1024).bfloat16().npu(), torch.tensor([[0, 3], [3, 1], [1, 0]]).int().npu()
    rows, _, assist, _, counts, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, "alone", 1, 0, 4)
    weights = torch.full((3, 2), 0.5).npu()
    y = torch_npu.npu_moe_distribute_combine_v2(2 * rows, ids, assist, counts, weights, "alone", 1, 0, 4)
    assert torch.equal(y, 2 * x)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MoeDistributeCombineKernelV2OpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/MoeDistributeCombineKernelOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_moe_distribute_combine_v2.md",
        "ops-transformer: mc2/moe_distribute_combine_v2",
        "ops-transformer: mc2/moe_distribute_combine_v2/docs/aclnnMoeDistributeCombineV4.md at 2211a16",
        "ops-transformer: mc2/moe_distribute_combine_v2/op_kernel/moe_distribute_combine_v2_quant.h at dc032f7",
    )

    expand_x: Tensor
    expand_idx: Tensor
    ep_send_counts: Tensor
    expert_scales: Tensor
    tp_send_counts: Tensor | None = None
    expand_scales: Tensor | None = None
    shared_expert_x: Tensor | None = None
    ori_x: Any = None
    const_expert_alpha_1: Any = None
    const_expert_alpha_2: Any = None
    const_expert_v: Any = None
    comm_quant_mode: int = 0
    # The vendor reserves these.
    activation_scale: Tensor | None = None
    weight_scale: Tensor | None = None
    group_list: Tensor | None = None
    out_dtype: int = 0
    group_list_type: int = 0

    def tokens_role(self) -> str:
        return "expand_x"

    def _check_addends(self, given: Operands, tokens: int, width: int) -> None:
        self.adds_shared = (shared := self.shared_expert_x) is not None and given.has("comm_alg")
        if shared is not None and self.adds_shared:
            given.check_option("shared_expert_rank_num", (0,), f"with {given.name('shared_expert_x')}", status=TILING)
            given.check_dtype((self.expand_x.dtype,), "shared_expert_x")
            if shared.ndim != 3 or shared.shape[0] * shared.shape[1] != tokens or shared.shape[2] != width:
                given.check_shape("shared_expert_x", (tokens, width), status=TILING)
        if self.copy_expert_num or self.const_expert_num:
            given.require("ori_x", why=" for copying and constant experts")
        given.check_dtype((self.expand_x.dtype,), "ori_x", *_CONSTANTS)
        given.check_shape("ori_x", (tokens, width), status=TILING)
        if count := self.const_expert_num:
            given.require(*_CONSTANTS, why=" for constant experts")
            for role in _CONSTANTS:
                given.check_shape(role, (count, width), *([(count,)] if "alpha" in role else []), status=TILING)

    def plan(self, given: Operands) -> Outputs:
        self.whole = whole = self.plan_routes(given)
        (tokens, choices), width = self.expert_ids.shape, self.expand_x.shape[1]
        given.check_dtype(HALVES, "expand_x")
        given.check_dtype((torch.float32,), "expert_scales")
        if self.chip != ASCEND_950 or self.expert_scales.numel():
            given.check_shape("expert_scales", (tokens, choices), status=TILING)
        lengths = {"expand_idx": tokens * choices, "ep_send_counts": whole.local * whole.size}
        if self.elastic_info is not None:
            lengths["ep_send_counts"] = whole.per_rank * whole.size
        if self.tp_world_size == 2:
            given.require("tp_send_counts", why=" in a pair of ranks")
            lengths["tp_send_counts"] = 2
        for role, least in lengths.items():
            given.check_dtype((torch.int32,), role)
            given.check_rank((1,), role, status=TILING)
            if given[role].shape[0] < least:
                raise given.refusal(role, f"must have at least {least} entries", given[role].shape[0], TILING)
        modes = (0, 2, *(payloads.RETURN_FORMATS if self.chip == ASCEND_950 else ()))
        given.check_option("comm_quant_mode", modes, f"on the {self.chip}", status=TILING)
        self._check_addends(given, tokens, width)
        refuse_tensors(given, "as it is reserved", "activation_scale")
        return {"x": Spec((tokens, width), self.expand_x.dtype)}

    def _own_rows(self, deployment: Deployment) -> tuple[Tensor, Tensor]:
        """How many rows go back from each local expert to each rank, and those rows, summed over a pair."""
        with self.in_pair() as pair:
            running = self.ep_send_counts[: deployment.local * deployment.size].long()
            counts, total = running.diff(prepend=running.new_zeros(1)), int(running[-1])
            if int(counts.min()) < 0 or total > len(self.expand_x):
                expected = f"must be a running sum of at most the {len(self.expand_x)} rows that there are"
                raise self.given.refusal("ep_send_counts", expected, running.tolist())
            rows = self.expand_x[:total]
            if pair is None or self.tp_send_counts is None:
                return counts, rows
            told = self.tp_send_counts[:2].tolist()
            if told[pair.rank] != total or not 0 <= told[1 - pair.rank] <= len(self.expand_x) - total:
                expected = f"must count this rank's {total} rows, and at most {len(self.expand_x)} in all"
                raise self.given.refusal("tp_send_counts", expected, told)
            told[pair.rank] = 0
            _, (others,) = pair.all_to_all(told, self.expand_x[total : total + sum(told)])
            if len(others) != total:
                raise self.given.refusal(
                    "tp_send_counts", f"must count {total} rows for this rank on both", len(others)
                )
            return counts, rows + others

    def _bring_back(self, meeting: Meeting, deployment: Deployment) -> tuple[RankRoutes, Tensor]:
        """Returns this rank's routes, and their results in the order of the slots."""
        (counts, rows), routes = self._own_rows(deployment), self.routes(deployment)
        places = torch.repeat_interleave(counts, output_size=len(rows))  # expert * W + rank
        slots = places // deployment.size + deployment.rank * deployment.per_rank
        if deployment.size > 1 and deployment.local > 1:
            order = (places % deployment.size).argsort(stable=True)
            slots, rows = slots[order], rows.index_select(0, order)
        _, (slots, rows) = meeting.all_to_all(counts.view(-1, deployment.size).sum(0).tolist(), slots, rows)
        got = torch.bincount(slots, minlength=deployment.nowhere)
        for slot in (got != routes.counts[:-1]).nonzero()[:1, 0].tolist():
            rank, expert = divmod(slot, deployment.per_rank)
            expected = f"must choose expert {expert} of rank {rank} for the {int(got[slot])} rows that it sends back"
            raise self.given.refusal("expert_ids", expected, f"{int(routes.counts[slot])} such choices")
        return routes, payloads.as_returned(rows, self.comm_quant_mode)

    def _rows_of_copies(self, routes: RankRoutes, is_sent: Tensor) -> Tensor:
        choices = self.expert_ids.shape[1]
        indices = self.expand_idx[: self.expert_ids.numel()].reshape(-1, choices).long()
        indices = torch.cat([indices, is_sent[:, choices:].cumsum(0) - 1], 1)
        if len(wrong := indices[is_sent & ((indices < 0) | (indices >= routes.counts[routes.slots]))]):
            raise self.given.refusal("expand_idx", "must be what dispatch gave for these ids", f"{int(wrong[0])} in it")
        return routes.starts() + indices

    def _add_local(self, total: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Adds what needs no other rank. `ids` count from the first copying expert, and are negative if inactive."""
        if self.copy_expert_num:
            copying = weights.masked_fill((ids < 0) | (ids >= self.copy_expert_num), 0).sum(1, keepdim=True)
            total += torch.where(copying != 0, copying * self.ori_x, 0)
        for column in range(ids.shape[1] if self.const_expert_num else 0):
            tokens = (ids[:, column] >= self.copy_expert_num).nonzero()[:, 0]
            first, second, vector = (
                self.given[role].reshape(self.const_expert_num, -1)[ids[tokens, column] - self.copy_expert_num].float()
                for role in _CONSTANTS
            )
            total[tokens] += weights[tokens, column, None] * (first * self.ori_x[tokens] + second * vector)
        if self.adds_shared and self.shared_expert_x is not None:
            total += self.shared_expert_x.reshape(total.shape)
        return total

    def compute(self, x: Tensor) -> None:
        with self.among_experts(self.whole, comm_quant_mode=self.comm_quant_mode) as (meeting, deployment):
            routes, values = self._bring_back(meeting, deployment)
            rows = self._rows_of_copies(routes, is_sent := routes.slots != deployment.nowhere)

        weights = self.expert_scales if self.expert_scales.numel() else torch.ones_like(routes.active).float()
        probs = F.pad(weights, (0, deployment.shared_experts), value=1).contiguous()
        if len(values) < rows.numel():  # the other copies take a row of zeros
            rows, probs = rows.masked_fill_(~is_sent, len(values)), probs.masked_fill(~is_sent, 0)
            values = F.pad(values, (0, 0, 0, 1))
        if not (self.adds_shared or self.copy_expert_num or self.const_expert_num):
            sums.combine(values, rows.contiguous(), probs, x)
            return
        ids = (self.expert_ids.long() - deployment.experts - self.zero_expert_num).masked_fill_(~routes.active, -1)
        x.copy_(self._add_local((values[rows] * probs[..., None]).sum(1), weights, ids))

    @staticmethod
    def samples() -> Iterator[Sample]:
        def integers(*values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.int32)

        small = experts.alone(4) | {"expand_x": normal(6, 32), "expert_ids": integers([0, 3], [3, 1], [1, 0])}
        small |= {"expand_idx": integers(0, 0, 1, 0, 1, 1), "ep_send_counts": integers(2, 4, 4, 6)}
        small |= {"expert_scales": torch.rand(3, 2)}
        yield Sample(small, chip=ASCEND_910B, comm_quant_mode=2)
        wide = small | {"expand_x": normal(6, 1024), "ori_x": normal(3, 1024)}
        yield Sample(wide, moe_expert_num=3, copy_expert_num=1, shared_expert_x=normal(3, 1024))
        yield Sample(small, chip=ASCEND_950, comm_alg="", exceeds="sizes")
        yield Sample(wide, elastic_info=torch.zeros(6, dtype=torch.int32), exceeds="withdrawn")
        yield Sample(small, chip=ASCEND_910B, copy_expert_num=1, refused=(NULL, "ori_x"))
        yield Sample(small, chip=ASCEND_910B, ep_send_counts=integers(6), refused=(TILING, "ep_send_counts"))

"""What dispatch and combine share: where the experts live, and which copy of a token goes where."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, VendorOperator, limit
from uncann.ascend.contract.checks import check_chip, check_indices
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.device.distributed.meeting import Meeting
from uncann.ascend.operators.collective import groups
from uncann.ascend.settings import ASCEND_950, ONLY_950
from uncann.ascend.status import TILING

PAGE = "ops-transformer: mc2/moe_distribute_dispatch_v2/docs/aclnnMoeDistributeDispatchV4.md at 07b10d5"
GROUPS_IN_C = (
    "const char* groupEp, int64_t epWorldSize, int64_t epRankId, int64_t moeExpertNum, const char* groupTp, "
    "int64_t tpWorldSize, int64_t tpRankId, int64_t expertShardType, int64_t sharedExpertNum, "
    "int64_t sharedExpertRankNum"
)
SPECIAL_IN_C = "int64_t zeroExpertNum, int64_t copyExpertNum, int64_t constExpertNum"
GROUPS_IN_TORCH = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num"
OPTIONS_IN_TORCH = (
    'str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, '
    "int shared_expert_rank_num=0"
)
SPECIAL_IN_TORCH = 'str comm_alg="", int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0'

_MAX_RANKS = _MAX_EXPERTS = 1024
_MAX_CHOICES, _MAX_SHARED, _MAX_INT32 = 16, 4, 2**31 - 1
_ELASTIC_HEAD = 4
_SPECIAL = ("zero_expert_num", "copy_expert_num", "const_expert_num")


class Deployment(NamedTuple):
    """Where the experts live.

    The first `shared_ranks` ranks hold a shared expert each. The others hold equally many routed ones, in order.
    """

    size: int
    rank: int
    experts: int
    shared_experts: int
    shared_ranks: int

    @property
    def per_rank(self) -> int:
        """The routed experts on each rank. An expert's *slot* is its rank times this, plus its number on that rank."""
        return self.experts // (self.size - self.shared_ranks)

    @property
    def local(self) -> int:
        return 1 if self.rank < self.shared_ranks else self.per_rank

    @property
    def nowhere(self) -> int:
        """The slot after the last, for a copy that is not sent."""
        return self.size * self.per_rank

    def shared_slots(self) -> list[int]:
        """The slots of the shared experts to which this rank sends.

        The ranks take turns among the replicas of a shared expert.
        """
        replicas = self.shared_ranks // max(self.shared_experts, 1)
        return [(index * replicas + self.rank % replicas) * self.per_rank for index in range(self.shared_experts)]


class RankRoutes(NamedTuple):
    """Where this rank's copies go. They are `[BS, K + shared experts]`."""

    slots: Tensor
    active: Tensor
    """`[BS, K]`: the choices that the mask leaves."""
    counts: Tensor
    """The number of copies for each slot, with `nowhere` last."""

    def starts(self) -> Tensor:
        """For each copy, how many others go to earlier slots."""
        return (self.counts.cumsum(0) - self.counts)[self.slots]


class ExpertParallel(VendorOperator):
    """The arguments that dispatch and combine must both be given."""

    expert_ids: Tensor
    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    x_active_mask: Tensor | None = None
    elastic_info: Tensor | None = None
    performance_info: Tensor | None = None
    group_tp: str = ""
    tp_world_size: int = 0
    tp_rank_id: int = 0
    expert_shard_type: int = 0
    shared_expert_num: int = 1
    shared_expert_rank_num: int = 0
    global_bs: int = 0
    comm_alg: str = ""
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0

    packs_input = False
    """Whether the rows that this rank gives hold two values in a byte."""

    def tokens_role(self) -> str:
        """The role of the rows that this rank gives."""
        raise NotImplementedError

    def _check_shared(self, given: Operands) -> None:
        given.check_between("shared_expert_rank_num", 0, self.ep_world_size - 1)
        given.check_between("shared_expert_num", 0, _MAX_SHARED)
        if not self.shared_expert_rank_num:
            given.check_option("shared_expert_num", (0, 1), f"when {given.name('shared_expert_rank_num')} is 0")
            return
        check_chip(f"{given.name('shared_expert_rank_num')}={self.shared_expert_rank_num}", ONLY_950)
        given.check_option("expert_shard_type", (0,), status=TILING)
        if not self.shared_expert_num or self.shared_expert_rank_num % self.shared_expert_num:
            expected = f"must divide {given.name('shared_expert_rank_num')}, {self.shared_expert_rank_num}"
            raise given.refusal("shared_expert_num", expected, self.shared_expert_num)

    def _check_experts(self, given: Operands) -> None:
        given.check_between("moe_expert_num", 1, _MAX_EXPERTS, status=TILING)
        if self.moe_expert_num % (holders := self.ep_world_size - self.shared_expert_rank_num):
            expected = f"must be a multiple of the {holders} ranks that hold routed experts"
            raise given.refusal("moe_expert_num", expected, self.moe_expert_num, TILING)
        total = self.moe_expert_num
        for role in _SPECIAL:
            given.check_between(role, 0, _MAX_INT32 - 1 - total, status=TILING)
            total += given[role]
        if self.const_expert_num:
            check_chip(f"{given.name('const_expert_num')}={self.const_expert_num}", ONLY_950)
        most = min(total, _MAX_CHOICES)
        if not 1 <= self.expert_ids.shape[1] <= most:
            got = f"shape {list(self.expert_ids.shape)}"
            raise given.refusal("expert_ids", f"must have 1 to {most} choices for a token", got, TILING)

    def plan_routes(self, given: Operands) -> Deployment:
        """Check the routing arguments, and return the deployment before any rank is lost."""
        given.check_rank((2,), self.tokens_role(), "expert_ids")
        given.check_not_empty(self.tokens_role(), "expert_ids")
        given.check_dtype((torch.int32,), "expert_ids", "elastic_info")
        groups.check_size(given, "group_ep", "ep_world_size", range(2, _MAX_RANKS + 1))
        given.check_between("ep_rank_id", 0, self.ep_world_size - 1)
        self._check_shared(given)
        self._check_experts(given)
        if self.global_bs < 0 or self.global_bs % self.ep_world_size:
            expected = f"must be 0 or a multiple of {given.name('ep_world_size')}, {self.ep_world_size}"
            raise given.refusal("global_bs", expected, self.global_bs, TILING)
        given.check_dtype((torch.bool,), "x_active_mask")
        given.check_shape("x_active_mask", self.expert_ids.shape[:1], self.expert_ids.shape, status=TILING)
        given.check_shape("elastic_info", (_ELASTIC_HEAD + 2 * self.ep_world_size,), status=TILING)
        given.check_dtype((torch.int64,), "performance_info")
        given.check_shape("performance_info", (self.ep_world_size,), status=TILING)

        shared = self.shared_expert_num if self.shared_expert_rank_num else 0
        whole = Deployment(
            self.ep_world_size, self.ep_rank_id, self.moe_expert_num, shared, self.shared_expert_rank_num
        )
        given.check_between("tp_world_size", 0, 2, status=TILING)
        if self.tp_world_size == 2:
            groups.check_name(given, "group_tp")
            given.check_option("tp_rank_id", (0, 1), status=TILING)
            if whole.per_rank > 1 or self.elastic_info is not None or self.group_tp == self.group_ep:
                expected = "must be 0 or 1, unless each rank has one expert, and there is another group and no "
                raise given.refusal("tp_world_size", expected + given.name("elastic_info"), 2, TILING)
        return whole

    @property
    def all_tokens(self) -> int:
        """The most tokens that the group's ranks have together."""
        return self.global_bs or self.expert_ids.shape[0] * self.ep_world_size

    def _survivors(self, whole: Deployment) -> tuple[Deployment, list[int] | None]:
        """The deployment that `elastic_info` says is left, and its ranks."""
        if self.elastic_info is None or not (info := self.elastic_info.tolist())[0]:
            return whole, None
        (_, size, shared_ranks, experts), tables = info[:_ELASTIC_HEAD], info[_ELASTIC_HEAD:]
        numbers, members = tables[: whole.size], tables[whole.size :][: max(size, 0)]
        is_numbering = len(members) == size and all(
            0 <= member < whole.size and numbers[member] == number for number, member in enumerate(members)
        )
        if not is_numbering or whole.rank not in members:
            expected = "must have two tables that undo each other, with this rank among those that are left"
            raise self.given.refusal("elastic_info", expected, info)
        has_replicas = shared_ranks > 0 == shared_ranks % whole.shared_experts if whole.shared_experts else False
        if (shared_ranks and not has_replicas) or not 0 < experts == whole.per_rank * (size - shared_ranks):
            expected = f"must leave {whole.per_rank} routed experts on a rank, and equally many replicas of shared ones"
            raise self.given.refusal("elastic_info", expected, info)
        shared = whole.shared_experts if shared_ranks else 0
        return Deployment(size, numbers[whole.rank], experts, shared, shared_ranks), members

    @contextlib.contextmanager
    def among_experts(self, whole: Deployment, **more_terms: Any) -> Iterator[tuple[Meeting, Deployment]]:
        given, (deployment, members) = self.given, self._survivors(whole)
        if members is not None:  # which must be ranks of this group
            groups.check_place(given, "group_ep", "ep_world_size", "ep_rank_id")
        terms = {"moe_expert_num": deployment.experts, "shared_expert_rank_num": deployment.shared_ranks}
        terms |= {"shared_expert_num": deployment.shared_experts, "global_bs, or BS times W,": self.all_tokens}
        with groups.meet(given, "group_ep", terms | more_terms, members) as meeting:
            groups.check_place(given, "group_ep", "ep_world_size", "ep_rank_id")
            if self.all_tokens < (least := len(self.expert_ids) * whole.size):
                raise given.refusal("global_bs", f"must be 0, or at least BS times W, {least}", self.global_bs, TILING)
            yield meeting, deployment
        if self.performance_info is not None:
            others = [rank for rank in meeting.members if rank != whole.rank]
            self.performance_info[others] += round(meeting.seconds * 1e6)

    @contextlib.contextmanager
    def in_pair(self) -> Iterator[Meeting | None]:
        """A meeting with the other rank of the tensor-parallel group, if there is one."""
        if self.tp_world_size < 2:
            yield None
            return
        with groups.meet(self.given, "group_tp", {"ep_rank_id": self.ep_rank_id}) as meeting:
            groups.check_place(self.given, "group_tp", "tp_world_size", "tp_rank_id")
            yield meeting

    def routes(self, deployment: Deployment) -> RankRoutes:
        """This rank's routes. The ids of the active choices, and the mask, are checked."""
        ids, mask, given = self.expert_ids.long(), self.x_active_mask, self.given
        if mask is not None and mask.ndim == 1 and len(late := (mask[1:] > mask[:-1]).nonzero()):
            got = f"a False and then a True at {int(late[0]) + 1}"
            raise given.refusal("x_active_mask", "must have every True before any False", got)
        active = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.reshape(len(ids), -1).expand_as(ids)
        known = deployment.experts + sum(given[role] for role in _SPECIAL)
        check_indices(given.name("expert_ids"), ids if mask is None else ids[active], known)

        first, nowhere = deployment.shared_ranks * deployment.per_rank, deployment.nowhere
        slots = torch.where(active & (ids < deployment.experts), ids + first, nowhere)
        if deployment.shared_experts:
            shared = torch.where(active.any(1, keepdim=True), ids.new_tensor(deployment.shared_slots()), nowhere)
            slots = torch.cat([slots, shared], 1)
        return RankRoutes(slots, active, torch.bincount(slots.flatten(), minlength=nowhere + 1))

    @limit(PAGE)
    def sizes(self, given: Operands) -> None:
        """On the 910B, H is a multiple of 32 up to 10240, and BS is at most 256, or 512 with the algorithm
        `"hierarchy"`. On the 950, H is from 1024 to 8192, and BS is at most 512."""
        role, is_950 = self.tokens_role(), self.chip == ASCEND_950
        width = given[role].shape[1] * (2 if self.packs_input else 1)
        if not (1024 <= width <= 8192 if is_950 else width % 32 == 0 and width <= 10240):
            expected = "from 1024 to 8192" if is_950 else "that is a multiple of 32 up to 10240"
            raise given.refusal(role, f"must have a width {expected}", width, TILING)
        # The 910B's default algorithm depends on the environment.
        if len(self.expert_ids) > (most := 256 if not is_950 and self.comm_alg == "fullmesh" else 512):
            raise given.refusal("expert_ids", f"must have at most {most} tokens", len(self.expert_ids), TILING)

    @limit(PAGE)
    def withdrawn(self, given: Operands) -> None:
        """`tp_world_size` is 0 or 1, and `elastic_info` is None. Earlier releases of CANN had both on another chip."""
        given.check_option("tp_world_size", (0, 1), status=TILING)
        if self.elastic_info is not None:
            raise given.refusal("elastic_info", "must be None", "a tensor", TILING)


def alone(experts: int) -> dict[str, Any]:
    """A sample's arguments for a group of one rank."""
    return {"group_ep": ALONE, "ep_world_size": 1, "ep_rank_id": 0, "moe_expert_num": experts}

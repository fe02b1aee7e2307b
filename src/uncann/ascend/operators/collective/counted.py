"""What the two grouped products around an all-to-all share: the counts, and the products themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Spec, VendorOperator, normal
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.device.distributed.meeting import Meeting
from uncann.ascend.operators.collective import groups
from uncann.ascend.operators.matmul.quant_modes import refuse_tensors
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import TILING

IN_TORCH = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts, int[] recv_counts, *, "
    "Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, "
    "bool trans_gmm_weight=False, bool trans_mm_weight=False"
)
TENSORS_IN_C = (
    "gmmX, gmmWeight, sendCountsTensorOptional, recvCountsTensorOptional, mmXOptional, mmWeightOptional, "
    "const char* group"
)
OPTIONS_IN_C = (
    "int64_t epWorldSize, const aclIntArray* sendCounts, const aclIntArray* recvCounts, bool transGmmWeight, "
    "bool transMmWeight"
)
VERSIONS = {"V2": "const char* commMode, ", "": ""}
"""The C versions, with the parameter that each has after the group."""

_MOST_ROWS = 52428800


class Counted(VendorOperator):
    """The inputs of both. Each list of counts is `[W, E]`: by the other rank, and then by the local expert."""

    chips = ONLY_950

    gmm_x: Tensor
    gmm_weight: Tensor
    hcom: str
    ep_world_size: int
    send_counts: Sequence[int]
    recv_counts: Sequence[int]
    send_counts_tensor: Tensor | None = None
    recv_counts_tensor: Tensor | None = None
    mm_x: Any = None
    mm_weight: Any = None
    trans_gmm_weight: bool = False
    trans_mm_weight: bool = False
    comm_mode: str | None = None

    def _weight(self, stem: str) -> Tensor:
        weight = getattr(self, f"{stem}_weight")
        return weight.mT if getattr(self, f"trans_{stem}_weight") else weight

    def _width(self, given: Operands, stem: str) -> int:
        x, weight = given[f"{stem}_x"], self._weight(stem)
        if x.shape[1] != weight.shape[-2]:
            expected = f"must have the K of {given.name(f'{stem}_x')}, {x.shape[1]}"
            raise given.refusal(f"{stem}_weight", expected, weight.shape[-2], TILING)
        return weight.shape[-1]

    def plan_results(self, given: Operands) -> tuple[Spec, Spec | None]:
        """The specs of the routed experts' result, and of the shared one's."""
        groups.check_size(given, "hcom", "ep_world_size", (2, 4, 8, 16, 32, 64, 128))
        if self.comm_mode is not None:
            given.check_option("comm_mode", ("ai_cpu", "ccu"))
        refuse_tensors(given, "as it is reserved", "send_counts_tensor", "recv_counts_tensor")
        given.check_dtype(HALVES, "gmm_x")
        given.check_dtype((dtype := self.gmm_x.dtype,), "gmm_weight", "mm_x", "mm_weight")
        given.check_rank((2,), "gmm_x", "mm_x", "mm_weight", status=TILING)
        given.check_rank((3,), "gmm_weight", status=TILING)
        given.check_not_empty("gmm_weight")
        for role in ("send_counts", "recv_counts"):
            if len(given[role]) != (length := self.gmm_weight.shape[0] * self.ep_world_size):
                expected = f"must have a count for each of the group's {length} experts"
                raise given.refusal(role, expected, len(given[role]), TILING)
        # The values of the counts are checked where the other ranks can be told.
        rows = sum(self.recv_counts) if all(0 <= count < _MOST_ROWS for count in self.recv_counts) else 0
        if given.in_c and not rows:  # a launch with nothing to write would leave the other ranks waiting
            raise given.refusal("recv_counts", "must be counts of at least one row in all", self.recv_counts, TILING)
        routed = Spec((rows, self._width(given, "gmm")), dtype)
        if self.mm_x is None and self.mm_weight is None:
            return routed, None
        given.require("mm_x", "mm_weight", why=" if the other is")
        return routed, Spec((self.mm_x.shape[0], self._width(given, "mm")), dtype)

    def agreed_counts(self, meeting: Meeting) -> tuple[Tensor, Tensor]:
        """What is sent and what is received, on the CPU, once they are known to fit those of the other ranks."""
        given = self.given
        groups.check_place(given, "hcom", "ep_world_size")
        for role in ("send_counts", "recv_counts"):
            for count in (count for count in given[role] if not 0 <= count < _MOST_ROWS):
                raise given.refusal(role, f"must be from 0 to {_MOST_ROWS - 1}", count, TILING)
        if sum(self.send_counts) != len(self.gmm_x):
            expected = f"must add up to the {len(self.gmm_x)} rows of {given.name('gmm_x')}"
            raise given.refusal("send_counts", expected, sum(self.send_counts), TILING)
        sent, received = torch.tensor([self.send_counts, self.recv_counts], device="cpu").view(2, meeting.size, -1)
        _, (coming,) = meeting.all_to_all([1] * meeting.size, sent)
        for rank, expert in (coming != received).nonzero().tolist():
            expected = f"must be {int(coming[rank, expert])} at {rank * sent.shape[1] + expert}, as rank {rank} sends"
            raise given.refusal("recv_counts", expected, int(received[rank, expert]))
        return sent, received

    def multiply(self, rows: Tensor, counts: Tensor, out: Tensor) -> None:
        """The grouped product. `rows` are in the order of the experts, and `counts` is `[W, E]`."""
        sizes = counts.sum(0).tolist()
        for part, weight, result in zip(rows.split(sizes), self._weight("gmm"), out.split(sizes), strict=True):
            torch.mm(part, weight, out=result)

    def multiply_shared(self, mm_y: Tensor | None) -> None:
        if mm_y is not None:
            torch.mm(self.mm_x, self._weight("mm"), out=mm_y)


def regrouped(rows: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    """`rows` come in runs of `counts`, a matrix. Returns them with the runs in the order of its transpose."""
    if 1 in counts.shape:
        return rows if out is None else out.copy_(rows)
    runs, width = rows.split(counts.flatten().tolist()), counts.shape[1]
    return torch.cat([run for column in range(width) for run in runs[column::width]], out=out)


def sample_arguments() -> dict[str, Any]:
    counts = {"send_counts": [2, 0, 3], "recv_counts": [2, 0, 3]}
    return counts | {"gmm_x": normal(5, 16), "gmm_weight": normal(3, 16, 8), "hcom": ALONE, "ep_world_size": 1}

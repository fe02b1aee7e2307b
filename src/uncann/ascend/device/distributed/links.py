"""The group behind a name from `get_hccl_comm_name`, as the operators that are fused with a collective need it."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from uncann.ascend.device.distributed.wire import Parts

ALONE = "alone"
"""The name of a group of one rank, which every process has without starting it. It is uncann's own."""

named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""Each `ProcessGroupHCCL` that has been asked for its name, by that name."""

_backing: list[torch.device] = []
"""The device that "npu" is another name for, if there is one."""


class Link(NamedTuple):
    rank: int
    size: int
    send_recv: Callable[[Parts, Parts], None]
    """Sends a dense tensor to each other rank, and fills one from each. It skips None and what is empty."""
    device: torch.device
    """The device that the tensors of `send_recv` must be on."""


def unused_name(stem: str) -> str:
    """A name that no group has. Groups that a program constructs by itself all have one id."""
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    return next(name for name in names if name not in named)


def _native_groups() -> dict[str, Any]:
    names = c10d._world.pg_names if _backing else {}
    return {f"group_name_{name}": group for group, name in names.items() if _backing[0] in group._device_types}


def _native_name(backend: Any, rankid: int, /, *, init_comm: bool = True) -> str:
    for name, group in _native_groups().items():
        if group._get_backend(_backing[0]) is backend:
            return name
    raise RuntimeError("get_hccl_comm_name: the group must come from init_process_group or new_group")


def name_native_groups(kind: str) -> None:
    """Gives `get_hccl_comm_name` to PyTorch's own backend for a kind of device, for which "npu" is another name."""
    _backing[:] = [torch.device(kind)]
    if backend := getattr(dist, {"cpu": "ProcessGroupGloo", "cuda": "ProcessGroupNCCL"}[kind], None):
        backend.get_hccl_comm_name = _native_name


def _native_link(group: Any) -> Link:
    device = torch.empty(0, device=_backing[0]).device  # the current one

    def send_recv(sent: Parts, received: Parts) -> None:
        moves = [
            dist.P2POp(post, part, dist.get_global_rank(group, rank), group)
            for post, parts in ((dist.irecv, received), (dist.isend, sent))
            for rank, part in enumerate(parts)
            if rank != group.rank() and part is not None and part.numel()
        ]
        for work in dist.batch_isend_irecv(moves) if moves else ():
            work.wait()

    return Link(group.rank(), group.size(), send_recv, device)


def find(name: str) -> Link | None:
    if (group := named.get(name)) is not None:
        return group.link()
    if name == ALONE:
        return Link(0, 1, lambda sent, received: None, torch.device("cpu"))
    return None if (group := _native_groups().get(name)) is None else _native_link(group)

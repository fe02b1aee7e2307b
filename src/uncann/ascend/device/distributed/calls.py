"""One rank's call of a collective, a send or a receive, as the program made it."""

import dataclasses
from typing import Any

from torch import Tensor

from uncann.ascend.device import memory, private
from uncann.ascend.device.distributed import checks
from uncann.ascend.device.distributed.private import owner_of_bytes

Tensors = list[Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupCall:
    name: str
    """The function's name in `torch.distributed`."""
    written: Tensors
    read: Tensors
    op: Any = None
    """The kind of `ReduceOp`, if it reduces."""
    peer: int | None = None
    """The root, or the other end of a message. A receive from any rank has none."""


def on_host(call: GroupCall) -> tuple[Tensors, Tensors]:
    """The host views of what a call writes, and of what it reads."""
    views = [memory.host_view(tensor).detach() for tensor in (*call.written, *call.read)]
    return views[: len(call.written)], views[len(call.written) :]


def held(call: GroupCall, views: tuple[Tensors, Tensors]) -> tuple[Tensors, Tensors]:
    """The views, on memory that outlasts a resize of the tensors' storages, as a device's does for work in flight."""

    def hold(tensor: Tensor, view: Tensor) -> Tensor:
        storage = view.untyped_storage()
        if tensor.device.type != "npu" or not view.numel() or not storage.resizable():
            return view
        return private.tensor_on(owner_of_bytes(storage), None, view)

    return list(map(hold, call.written, views[0])), list(map(hold, call.read, views[1]))


def check(call: GroupCall) -> None:
    checks.alike(call.name, call.written + call.read)
    checks.allocated(call.name, call.written + call.read)
    for output in call.written:
        checks.writable(call.name, output)

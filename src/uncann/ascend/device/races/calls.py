"""The accesses of an operator on npu tensors, and whether the host waits for it."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import capture, queues, state
from uncann.ascend.device.races import accesses, clocks, pinned, roles
from uncann.ascend.device.signatures import Signature

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}

differentiated: set[clocks.Timeline] = set()
"""The streams that have had a tensor that requires a gradient, and so may run a part of a backward pass."""


class _Thread(threading.local):
    unplaced = 0
    """How many backward passes this thread is in whose streams are not known."""


thread = _Thread()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        for each in value:
            yield from _tensors(each)


def _copies_later(host: Tensor, other: Tensor, *, is_new: bool) -> bool:
    """Whether a copy with `non_blocking` returns before it is done.

    One that has to go through pageable memory waits for its stream after all.
    """
    is_pinned = is_new or bool(getattr(host.untyped_storage(), "_was_pinned", False)) or host.is_pinned()
    odd = any(t.dtype == torch.complex32 or (t.is_floating_point() and t.itemsize == 1) for t in (host, other))
    plain = not (odd and host.dtype != other.dtype) and not (host.is_conj() or other.is_conj())
    return is_pinned and plain and host.is_contiguous() and host.shape == other.shape


class FollowedCall:
    """An operator's call, as the race detector follows it.

    It is made first, so a race keeps the operator from running.
    """

    def __init__(self, signature: Signature, args: Any, kwargs: dict[str, Any]) -> None:
        self.name, op = signature.name, signature.op
        self.roles = role = roles.Roles(signature.written, in_part=signature.written) if op is None else roles.of(op)
        self.base = op._opname if op is not None and op.namespace == "aten" else ""
        named = dict(zip(signature.arguments, args, strict=False)) | kwargs
        self.non_blocking = bool(named.get("non_blocking"))
        self.actors: dict[int, accesses.Actor] = {}
        self.is_followed = not thread.unplaced and capture.recorder() is None
        with torch._C.DisableTorchFunction():
            self.given = [(name, each) for name, value in named.items() for each in _tensors(value)]
            used = [(name, tensor) for name, tensor in self.given if name not in role.untouched]
            self.on_host = [(name, tensor) for name, tensor in used if tensor.is_cpu]
            on_device = [(name, tensor) for name, tensor in used if tensor.device.type == "npu"]
            for _, tensor in on_device:
                line = self._actor(tensor).line
                if line and tensor.requires_grad:
                    differentiated.add(line)
            self._meet()
            for name, tensor in on_device if self.is_followed else ():
                accesses.touch(self._actor(tensor), tensor, writes=name in role.written, in_part=name in role.in_part)

    def _actor(self, tensor: Tensor) -> accesses.Actor:
        if (index := tensor.device.index) not in self.actors:
            self.actors[index] = accesses.on_stream(self.name, queues.current(index))
        return self.actors[index]

    def _meet(self) -> None:
        """Make the current streams of the call's devices wait for each other, as a copy between devices does."""
        if len(self.actors) > 1:
            clocks.meet(actor.line for actor in self.actors.values() if actor.line)

    def _waits(self) -> bool:
        if self.base in roles.WAIT_FOR_A_MASK:
            masks = (tensor.dtype in (torch.bool, torch.uint8) for name, tensor in self.given if name == "indices")
            return bool(self.on_host) or any(masks)
        return self.roles.waits or any(tensor.ndim for _, tensor in self.on_host)

    def finish(self, result: Any) -> None:
        with torch._C.DisableTorchFunction():
            new = [each for each in _tensors(result) if not any(each is tensor for _, tensor in self.given)]
            for tensor in new if self.roles.fills_results else ():
                if tensor.device.type == "npu":
                    actor = self._actor(tensor)
                    if self.is_followed and not self._is_a_view(tensor):
                        accesses.touch(actor, tensor, writes=True)
            self._meet()
            if self.actors and not capture.current():
                self._finish_on_host(new)

    def _is_a_view(self, result: Tensor) -> bool:
        return any(result.untyped_storage() is tensor.untyped_storage() for _, tensor in self.given)

    def _finish_on_host(self, new: list[Tensor]) -> None:
        sides = [(tensor, name in self.roles.written) for name, tensor in self.on_host]
        if self.base in _COPIES:
            sides += [(tensor, True) for tensor in new if tensor.is_cpu]
        if self.non_blocking and len(sides) == 1 and len(both := [t for _, t in self.given] + new) == 2:
            (host, writes), other = sides[0], next(tensor for tensor in both if not tensor.is_cpu)
            if _copies_later(host, other, is_new=writes and bool(new)):
                host.untyped_storage()._was_pinned = True  # type: ignore[attr-defined]
                if self.is_followed:
                    accesses.touch(self._actor(other), host, writes=writes)
                    pinned.watch(host)
                return
        if self._waits() or (sides and self.base in _COPIES):
            clocks.host_waits(clocks.marks(actor.line for actor in self.actors.values() if actor.line))
            pinned.release()
        for tensor, writes in sides if self.is_followed and not state.is_on_host() else ():
            if getattr(tensor.untyped_storage(), "_accesses", None):
                accesses.touch(accesses.on_host(self.name), tensor, writes=writes)

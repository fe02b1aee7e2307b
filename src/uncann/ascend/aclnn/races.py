"""Races between a copy and a launch that may still be writing its memory.

The streams' clocks are those of the npu device.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from uncann.ascend.aclnn import contexts, memory
from uncann.ascend.aclnn.tensors import Descriptor, bits
from uncann.ascend.device import queues
from uncann.ascend.device.races import accesses, clocks, pinned, rules
from uncann.ascend.findings import places
from uncann.ascend.status import Refusal

_histories: dict[int, list[accesses.Access]] = {}
"""The accesses to each allocation of `aclrtMalloc`, by its address."""


def _line(stream: int) -> tuple[clocks.Timeline, str]:
    if stream and not queues.was_made(stream):
        return clocks.line("aclrt", -1, stream % (clocks.POOL - 3)), f"stream {stream:#x}"  # a prime, for aligned ones
    index = 0
    with contextlib.suppress(Refusal):  # a thread may launch without a context
        index = contexts.current_device()
    queue = queues.find(stream) or queues.with_id(index, stream)
    return clocks.of(queue), clocks.name_of(queue)


def _actor(name: str, stream: int) -> accesses.Actor:
    line, where = _line(stream)
    return accesses.Actor(name, line, line.tick, where, places.here())


def _history(allocation: memory.Allocation) -> list[accesses.Access]:
    if allocation.address in memory.live:
        return _histories.setdefault(allocation.address, [])
    return vars(allocation.owner).setdefault("_launches", [])  # a tensor's storage


def forget(address: int) -> None:
    _histories.pop(address, None)


def mark(stream: int) -> clocks.Clock | None:
    return _line(stream)[0].mark() if rules.are_looked_for() else None


def wait(stream: int, clock: clocks.Clock | None) -> None:
    if clock:
        clocks.merge(_line(stream)[0].seen, clock)


def host_waits(clock: clocks.Clock | None) -> None:
    if clock:
        clocks.host_waits(clock)
        pinned.release()


def synchronize_device() -> None:
    if rules.are_looked_for():
        host_waits(clocks.marks(clocks.every()))


def _flat(slots: Iterable[Any]) -> list[Descriptor]:
    return [tensor for slot in slots for tensor in (slot if isinstance(slot, list) else [slot]) if tensor]


def launched(operator: str, inputs: Iterable[Any], outputs: Iterable[Any], stream: int) -> None:
    """Record a launch's accesses. An output that is also an input, such as a cache, may be written only in part."""
    if not rules.are_looked_for():
        return
    actor, read = _actor(operator, stream), _flat(inputs)
    for tensor in _flat(outputs):
        itemsize, rest = divmod(bits(tensor.type_name), 8)
        if tensor.empty or tensor.tiled or rest or tensor._place is None:
            continue
        allocation = tensor._place.allocation
        start = tensor.address - allocation.address + tensor.offset * itemsize
        extent = accesses.extent(start, itemsize, tensor.shape, tensor.strides)
        accesses.remember(_history(allocation), accesses.Access(actor, extent, True, tensor in read))


def copying(
    target: memory.Allocation | None, source: memory.Allocation | None, src: int, count: int, stream: int | None
) -> None:
    """Check a copy for races.

    `stream` is None for `aclrtMemcpy`. With pageable memory, `aclrtMemcpyAsync` returns once it is done.
    """
    if not rules.are_looked_for():
        return
    if source is not None and not source.on_host:
        actor = accesses.on_host("aclrtMemcpy") if stream is None else _actor("aclrtMemcpyAsync", stream)
        access = accesses.Access(actor, accesses.ByteRuns(src - source.address, count), False)
        accesses.check(_history(source), access, rules.ACLNN)
    if stream is not None and (source is None or target is None):
        host_waits(mark(stream))

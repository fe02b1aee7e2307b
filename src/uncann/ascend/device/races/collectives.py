"""A group's collectives run in order on a stream of its own, which waits for the current one as each starts."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from uncann.ascend.device import capture, queues, state
from uncann.ascend.device.races import accesses, calls, clocks, pinned
from uncann.ascend.findings import places

_groups = itertools.count()


def submit(group: Any, call: Any, begin: Callable[[Any], Any]) -> Any:
    """Check a collective for races, and return the work that `begin` starts."""
    if not clocks.on:
        return begin(call)
    if "_line" not in vars(group):
        group._line = clocks.line("hccl", -1, next(_groups) % clocks.POOL)
    line = group._line
    only_sends = call.name == "reduce" and call.peer != group.rank()
    uses = [*((tensor, False) for tensor in call.read), *((tensor, not only_sends) for tensor in call.written)]
    uses = [(tensor, writes) for tensor, writes in uses if tensor.device.type == "npu"]
    for index in {tensor.device.index for tensor, _ in uses} or {state.current()}:
        clocks.merge(line.seen, clocks.of(queues.current(index)).mark())
    if not calls.thread.unplaced and capture.recorder() is None:
        actor = accesses.Actor(call.name, line, line.tick, "HCCL's stream", places.here())
        for tensor, writes in uses:
            accesses.touch(actor, tensor, writes=writes)
    clock = line.mark()
    try:
        work = begin(call)
    except BaseException:  # which leaves no handle to wait on
        clocks.host_waits(clock)
        raise
    work.clock, work.is_barrier = clock, call.name == "barrier"
    if not work.in_background:
        waited(work)
    return work


def so_far() -> clocks.Clock | None:
    """The clock of all collectives so far, for a handle that stands for several."""
    return clocks.marks(clocks.every("hccl")) if clocks.on else None


def waited(work: Any) -> None:
    """Order the current stream after a collective that was waited for. A barrier synchronises the device."""
    if not clocks.on or threading.current_thread().name == "hccl":
        return
    for index in range(state.count):
        clocks.merge(clocks.of(queues.current(index)).seen, work.clock)
    if work.is_barrier:
        clocks.synchronize_device()
        pinned.release()


def completed(work: Any) -> None:
    """Order the host after a collective that it has seen end, or whose future it has: waits on that cannot be seen."""
    if clocks.on:
        clocks.host_waits(work.clock)

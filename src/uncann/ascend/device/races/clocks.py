"""Vector clocks: for each stream, and for the host, how far it knows every stream to have come."""

import ctypes
import os
import threading
from collections.abc import Iterable
from typing import Any

from uncann.ascend.device import queues

POOL = 64
"""Streams whose numbers differ by this share a clock, as the vendor's pool makes them share a stream."""

Clock = dict["Timeline", int]

on = False
"""Whether PyTorch's calls are followed."""
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

default_ticks = (ctypes.c_int64 * 64)(*[1] * 64)
"""The tick of each device's default stream, which the fast path reads."""
host: Clock = {}
"""What the host has waited for. All later work, of any thread, comes after it."""
_lines: dict[tuple[str, int, int], "Timeline"] = {}


class Timeline:
    """Work that runs in order. Its tick goes up whenever something learns how far it has come."""

    def __init__(self, kind: str, index: int, slot: int) -> None:
        self.kind, self.index, self.is_default = kind, index, (kind, slot) == ("stream", 0)
        self.tick = 1
        self.seen: Clock = {}

    def mark(self) -> Clock:
        """The clock of all that is done once this timeline's work so far is."""
        with lock:
            clock = self.seen | {self: self.tick}
            self.tick += 1
            if self.is_default:
                default_ticks[self.index] = self.tick
        return clock

    def is_after(self, other: "Timeline", tick: int) -> bool:
        return other is self or self.seen.get(other, 0) >= tick or host.get(other, 0) >= tick


def line(kind: str, index: int, slot: int) -> Timeline:
    key = kind, index, slot
    return _lines.get(key) or _lines.setdefault(key, Timeline(*key))


def of(queue: queues.Queue) -> Timeline:
    return line("stream", queue.index, queue.id and 1 + queue.id % POOL)


def name_of(queue: queues.Queue) -> str:
    return f"stream {queue.handle:#x} of npu:{queue.index}" if queue.id else f"the default stream of npu:{queue.index}"


def merge(into: Clock, clock: Clock | None) -> None:
    with lock:
        for each, tick in (clock or {}).items():
            if into.get(each, 0) < tick:
                into[each] = tick


def marks(lines: Iterable[Timeline]) -> Clock:
    clock: Clock = {}
    for each in lines:
        merge(clock, each.mark())
    return clock


def every(kind: str | None = None) -> list[Timeline]:
    return [each for each in list(_lines.values()) if kind in (None, each.kind)]


def meet(lines: Iterable[Timeline]) -> None:
    """Make each timeline wait for all the others."""
    clock = marks(lines := list(lines))
    for each in lines:
        merge(each.seen, clock)


def host_waits(clock: Clock | None) -> None:
    merge(host, clock)


def synchronize(queue: queues.Queue) -> None:
    if on:
        host_waits(of(queue).mark())


def synchronize_device(index: int | None = None) -> None:
    """Let the host wait for a device's streams, and for the timelines of no one device. None means all devices."""
    if index is not None:
        line("stream", index, 0)  # which the fast path may have used alone
    host_waits(marks(each for each in every() if index in (None, each.index) or each.kind != "stream"))


def record(queue: queues.Queue, signal: Any) -> None:
    if on:
        signal.clock = of(queue).mark()


def wait(queue: queues.Queue, signal: Any) -> None:
    if on:
        merge(of(queue).seen, signal.clock)

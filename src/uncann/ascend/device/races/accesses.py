"""What a storage remembers: the accesses that may still be under way, each with the bytes that it touches."""

import ctypes
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from uncann.ascend import findings
from uncann.ascend.device import native, queues
from uncann.ascend.device.races import clocks, rules
from uncann.ascend.findings import Rule, places

_REMEMBERED = 32
_ROWS_COMPARED = 64


class ByteRuns(NamedTuple):
    """`rows` runs of `length` bytes, `step` apart. It may leave out bytes of a tensor, but never has another's."""

    start: int
    length: int
    step: int = 1
    rows: int = 1

    @property
    def end(self) -> int:
        return self.start + (self.rows - 1) * self.step + self.length

    def _meets(self, start: int, length: int) -> bool:
        row = max((start - self.start - self.length) // self.step + 1, 0)  # the first that ends after `start`
        return row < self.rows and self.start + row * self.step < start + length

    def overlaps(self, other: "ByteRuns") -> bool:
        few, many = (self, other) if self.rows <= other.rows else (other, self)
        first = max((many.start - few.start - few.length) // few.step + 1, 0)
        rows = range(first, min(few.rows, first + _ROWS_COMPARED))
        return any(many._meets(few.start + row * few.step, few.length) for row in rows)

    def covers(self, other: "ByteRuns") -> bool:
        return self == other or (self.rows == 1 and self.start <= other.start and other.end <= self.end)


def extent(start: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]) -> ByteRuns:
    length = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride > length:
            return ByteRuns(start, length * itemsize, stride * itemsize, size)
        length += (size - 1) * stride
    return ByteRuns(start, length * itemsize)


def extent_of(tensor: Tensor) -> ByteRuns:
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return ByteRuns(start, tensor.nbytes)
    return extent(start, tensor.itemsize, tensor.shape, tensor.stride())


class Actor(NamedTuple):
    """A call, and where it runs. The host has no timeline."""

    operator: str
    line: clocks.Timeline | None
    tick: int
    where: str
    place: places.Place

    @property
    def is_collective(self) -> bool:
        return self.line is not None and self.line.kind == "hccl"

    @property
    def is_done(self) -> bool:
        return self.line is None or clocks.host.get(self.line, 0) >= self.tick


def on_stream(operator: str, queue: queues.Queue) -> Actor:
    line = clocks.of(queue)
    return Actor(operator, line, line.tick, clocks.name_of(queue), places.here())


def on_host(operator: str) -> Actor:
    return Actor(operator, line=None, tick=0, where="the host", place=places.here())


class Access(NamedTuple):
    actor: Actor
    extent: ByteRuns
    writes: bool
    in_part: bool = False

    def conflicts_with(self, other: "Access") -> bool:
        if not (self.writes or other.writes) or (self.in_part and other.in_part):
            return False
        if self.in_part or other.in_part:
            return other.extent.covers(self.extent) if self.in_part else self.extent.covers(other.extent)
        return self.extent.overlaps(other.extent)

    def replaces(self, other: "Access") -> bool:
        same = self.actor.line is other.actor.line and self.writes == other.writes
        return same and self.in_part <= other.in_part and self.extent.covers(other.extent)

    def __str__(self) -> str:
        actor, what = self.actor, "writes" if self.writes else "reads"
        touched = "among bytes" if self.in_part or self.extent.rows > 1 else "bytes"
        span = f"{touched} {self.extent.start} to {self.extent.end}"
        return f"{actor.operator} {what} {span} on {actor.where}, at {actor.place}"


def _missing(rule: Rule, earlier: Actor, later: Actor) -> str:
    if earlier.is_collective:
        return f"wait() on the handle of {earlier.operator}, while {later.where} is current"
    if later.line is None:
        call = "aclrtSynchronizeStream" if rule is rules.ACLNN else "synchronize()"
        return f"{call} for {earlier.where}, or the host must wait for an event on that stream"
    waiter = f"the stream that starts {later.operator}" if later.is_collective else later.where
    call = "aclrtStreamWaitEvent" if rule is rules.ACLNN else "wait_stream() or wait_event()"
    return f"{call}, to make {waiter} wait for {earlier.where}"


def _report(earlier: Access, later: Access, rule: Rule | None) -> None:
    first, second = earlier.actor, later.actor
    rule = rule or (rules.COLLECTIVE if first.is_collective else rules.STREAMS if second.line else rules.HOST)
    lines = [f"{second.operator} races with {first.operator} for the same memory", f"  first:   {earlier}"]
    findings.found(rule, "\n".join([*lines, f"  then:    {later}", f"  missing: {_missing(rule, first, second)}"]))


def check(history: list[Access], access: Access, rule: Rule | None = None) -> None:
    line = access.actor.line
    for earlier in history[::-1]:
        actor = earlier.actor
        is_ordered = line.is_after(actor.line, actor.tick) if line and actor.line else actor.is_done
        if not is_ordered and access.conflicts_with(earlier):
            _report(earlier, access, rule)


def remember(history: list[Access], access: Access) -> None:
    with clocks.lock:
        kept = [each for each in history if not (each.actor.is_done or access.replaces(each))]
        history[:] = [*kept[1 - _REMEMBERED :], access]


_files: list[str] = [places.NOWHERE.file]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)
def file_number(code: CodeType) -> int:
    """The number of a code object's file, or 0 if it is not the user's.

    The fast path asks once for each code object.
    """
    if not places.is_users(file := code.co_filename):
        return 0
    if file not in _files:
        _files.append(file)
    return _files.index(file)


def history_of(storage: Any) -> list[Access]:
    """A storage's accesses, to which this first adds the fast path's stamps."""
    history: list[Access] = vars(storage).setdefault("_accesses", [])
    if native.library and (device := storage.device).type == "npu":
        for writes, stamp in native.take_stamps(storage):
            queue, place = queues.default(device.index), places.Place(_files[stamp.file], stamp.line)
            actor = Actor(native.operators[stamp.op], clocks.of(queue), stamp.tick, clocks.name_of(queue), place)
            if not actor.is_done:
                remember(history, Access(actor, ByteRuns(stamp.start, stamp.bytes), writes))
    return history


def forget(storage: Any) -> None:
    """Forget the accesses of a storage that gets other memory."""
    history_of(storage).clear()


def touch(actor: Actor, tensor: Tensor, *, writes: bool, in_part: bool = False) -> None:
    """Raise if this access races with an earlier one, and remember it."""
    if not tensor.numel():
        return
    history = history_of(storage := tensor.untyped_storage())
    check(history, access := Access(actor, extent_of(tensor), writes, in_part))
    if actor.line is None:
        return
    remember(history, access)
    if native.library and not tensor.is_cpu:
        default = clocks.line("stream", tensor.device.index, 0)
        is_clear = all(default.is_after(each.actor.line or default, each.actor.tick) for each in history)
        native.library.watch(storage._cdata, not is_clear)

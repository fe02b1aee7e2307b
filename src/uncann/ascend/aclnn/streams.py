"""Streams and events. Work is done at once, so a stream is a token, and an event is the time of its recording."""

import time
from dataclasses import dataclass

import torch

from uncann.ascend.aclnn import contexts, races
from uncann.ascend.aclnn.enums import ENUMS, EVENT_FLAGS
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.device import state
from uncann.ascend.device import streams as npu_streams
from uncann.ascend.device.races.clocks import Clock
from uncann.ascend.status import Refusal, Status

_NULL, _INVALID = Status.ACL_ERROR_INVALID_PARAM, Status.ACL_ERROR_RT_PARAM_INVALID
_COMBINED = 0xF  # the flags of an event that may go together
_FOREVER = -1


@dataclass
class _Event:
    timed: bool
    starts_complete: bool
    recorded_at: float | None = None
    clock: Clock | None = None


_streams: Handles[None] = Handles("a stream", "destroyed", _NULL, _INVALID)
_events: Handles[_Event] = Handles("an event", "destroyed", _NULL, _INVALID)


def _check_timeout(timeout: int, least: int = _FOREVER) -> None:
    if timeout < least:
        raise Refusal(_INVALID, f"timeout must be {least} or more, got {timeout}")


def synchronize_device(timeout: int = _FOREVER) -> None:
    """Wait for the npu device's work that may be under way: that between processes, or a GPU's."""
    _check_timeout(timeout)
    contexts.require()
    races.synchronize_device()
    if state.exists() and not torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
        torch.npu.synchronize()  # type: ignore[attr-defined]


def create(priority: int = 0, flag: int = 0) -> int:
    """Create a stream. `priority` and `flag` only tune the scheduling, and the vendor's runtime takes any value."""
    contexts.require()
    return _streams.add(None)


def destroy(stream: int) -> None:
    if npu_streams.was_made(stream):
        raise Refusal(_INVALID, f"stream must come from aclrtCreateStream, got {stream:#x}, which torch.npu owns")
    _streams.get("stream", stream, remove=True)
    races.host_waits(races.mark(stream))


def check(stream: int) -> None:
    """Refuse what is not a stream.

    Null is the default stream, and the `npu_stream` of a `torch.npu.Stream` is a stream too.
    """
    if stream and not npu_streams.was_made(stream):
        _streams.get("stream", stream)


def synchronize(stream: int, timeout: int = _FOREVER) -> None:
    _check_timeout(timeout)
    check(stream)
    races.host_waits(races.mark(stream))


def query(stream: int) -> int:
    synchronize(stream)
    return ENUMS["aclrtStreamStatus"]["ACL_STREAM_STATUS_COMPLETE"]


def wait_event(stream: int, event: int, timeout: int = 0) -> None:
    _check_timeout(timeout, least=0)
    found = _events.get("event", event)
    check(stream)
    races.wait(stream, found.clock)


def create_event(flag: int = EVENT_FLAGS["TIME_LINE"], *, extended: bool = False) -> int:
    """Create an event.

    An `extended` one, of `aclrtCreateEventExWithFlag`, takes other flags, and is complete until it is recorded.
    """
    alone = ["IPC"] if extended else ["DEVICE_USE_ONLY", "EXTERNAL"]
    if not (0 < flag <= _COMBINED or flag in map(EVENT_FLAGS.get, alone)):
        others = " or ".join(f"ACL_EVENT_{name}" for name in alone)
        raise Refusal(_INVALID, f"flag must be from 1 to {_COMBINED}, or else {others} alone, got {flag:#x}")
    if flag == EVENT_FLAGS["IPC"]:
        message = "flag must not be ACL_EVENT_IPC: uncann does not share events between processes"
        raise Refusal(Status.ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message)
    contexts.require()
    return _events.add(_Event(bool(flag & EVENT_FLAGS["TIME_LINE"]), starts_complete=extended))


def destroy_event(event: int) -> None:
    _events.get("event", event, remove=True)


def record_event(event: int, stream: int) -> None:
    found = _events.get("event", event)
    check(stream)
    found.recorded_at, found.clock = time.perf_counter(), races.mark(stream)


def reset_event(event: int, stream: int) -> None:
    found = _events.get("event", event)
    check(stream)
    found.recorded_at = None


def synchronize_event(event: int, timeout: int = _FOREVER) -> None:
    _check_timeout(timeout)
    races.host_waits(_events.get("event", event).clock)


def recorded_status(event: int) -> int:
    found = _events.get("event", event)
    races.host_waits(found.clock)
    status = "COMPLETE" if found.starts_complete or found.recorded_at is not None else "NOT_READY"
    return ENUMS["aclrtEventRecordedStatus"][f"ACL_EVENT_RECORDED_STATUS_{status}"]


def wait_status(event: int) -> int:
    """`aclrtQueryEventWaitStatus`. No stream is ever left waiting here."""
    _events.get("event", event)
    return ENUMS["aclrtEventWaitStatus"]["ACL_EVENT_WAIT_STATUS_COMPLETE"]


def _time(name: str, event: _Event) -> float:
    if (recorded_at := event.recorded_at) is None:
        raise Refusal(Status.ACL_ERROR_RT_INTERNAL_ERROR, f"{name} must have been recorded, and has not")
    if not event.timed:
        message = f"{name} must have been created with ACL_EVENT_TIME_LINE, and was not"
        raise Refusal(Status.ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, message)
    return recorded_at


def elapsed_time(start: int, end: int) -> float:
    """The milliseconds between two events, by the host's clock."""
    first, last = _events.get("startEvent", start), _events.get("endEvent", end)
    began = _time("startEvent", first)
    return 1e3 * (_time("endEvent", last) - began)

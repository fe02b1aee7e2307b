"""Streams and events where all work is done by the time a call returns: a stream is a token, and an event a time."""

import functools
import itertools
import threading
import time
from typing import Any

import torch

from uncann.ascend.device import state

_numbers = itertools.count(1)
_last = [0]
_thread = threading.local()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        """It has happened."""

    def synchronize(self) -> None:
        """It has happened."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds, by the host's clock."""
        if self._time is None or end_event._time is None or not (self._timed and end_event._timed):
            raise RuntimeError("both events must have enable_timing=True, and have been recorded")
        return 1e3 * (end_event._time - self._time)


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device_index, self.priority = state.index_of(device), priority
        self.device = torch.device(f"npu:{self.device_index}")
        self.npu_stream = self.stream_id = _last[0] = next(_numbers)
        self._entered: list[Any] = []

    def synchronize(self) -> None:
        """Its work is done."""

    def wait_event(self, event: Event) -> None:
        """It has happened."""

    def wait_stream(self, stream: "Stream") -> None:
        """Its work is done."""

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> "Stream":
        self._entered.append(stream(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __repr__(self) -> str:
        return f"<torch.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


def was_made(number: int) -> bool:
    """Whether this is some stream's `npu_stream`."""
    return 0 < number <= _last[0]


@functools.cache
def _default(index: int) -> Stream:
    return Stream(index)


def default_stream(device: Any = None) -> Stream:
    return _default(state.index_of(device))


def current_stream(device: Any = None) -> Stream:
    return vars(_thread).get(str(state.index_of(device))) or default_stream(device)


def set_stream(stream: Stream) -> None:
    if isinstance(stream, torch.Stream) and stream.device.type == "npu":  # C++ knows only the default one
        stream = default_stream(stream.device)
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a torch.npu.Stream, got {type(stream).__name__}")
    setattr(_thread, str(stream.device_index), stream)
    state.select(stream.device_index)


class stream:
    """A context in which this stream, and its device, are current. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._before: list[tuple[int, Stream]] = []

    def __enter__(self) -> None:
        index, before = state.current(), current_stream(getattr(self.stream, "device_index", None))
        set_stream(self.stream or before)
        self._before.append((index, before))

    def __exit__(self, *error: Any) -> None:
        index, before = self._before.pop()
        set_stream(before)
        state.select(index)

"""The npu's streams and events, which are a `torch.Stream` and a `torch.Event`. `ordering.py` does their work."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import torch

from uncann.ascend.device import capture, ordering, queues, state
from uncann.ascend.device.queues import was_made as was_made

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
]

HostStream: Any = torch.Stream
HostEvent: Any = torch.Event

_CPU, _NPU = 0, 20  # c10::DeviceType
_IPC_HANDLE = b"uncann's interprocess event".ljust(64, b"\0")


def _device_type() -> int:
    return _NPU if torch.device("npu").type == "npu" else _CPU


class Stream(HostStream):
    """`torch.npu.Stream`. Priorities, and `is_sync_launch`, change nothing where all work is done at once."""

    queue: queues.Queue
    priority: int
    _entered: list["StreamContext"]

    def __new__(
        cls,
        device: Any = None,
        priority: int = 0,
        *,
        is_sync_launch: int = 0,
        stream_id: int = 0,
        device_index: int = 0,
        device_type: int = 0,
        stream_ptr: int = 0,
    ) -> Self:
        """Make a stream or, from the three fields of another stream, a second object for that one."""
        index = state.index_of(None if isinstance(device, int) and device < 0 else device)
        if stream_id or device_index or device_type:
            if device_type != _device_type():
                raise RuntimeError(f"device_type must be the npu's, {_device_type()}, got {device_type}")
            return cls._over(queues.with_id(state.index_of(device_index), operator.index(stream_id)), priority)
        if not isinstance(stream_ptr, int) or stream_ptr < 0:
            raise TypeError(f"stream_ptr must be a stream's address, as an int, got {stream_ptr!r}")
        if stream_ptr and (priority or is_sync_launch):
            raise RuntimeError("priority and is_sync_launch must be 0 for an external stream")
        return cls._over(queues.with_handle(index, stream_ptr) if stream_ptr else queues.Queue(index), priority)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: `__new__` has done it all."""

    @classmethod
    def _over(cls, queue: queues.Queue, priority: int = 0) -> Self:
        self = HostStream.__new__(cls, stream_id=queue.id, device_index=queue.index, device_type=_device_type())
        self.queue, self.priority, self._entered = queue, priority, []
        return self

    device = property(lambda self: torch.device(f"npu:{self.queue.index}"))
    npu_stream = native_handle = property(lambda self: self.queue.handle)
    _as_parameter_ = property(lambda self: ctypes.c_void_p(self.queue.handle))

    def synchronize(self) -> None:
        ordering.synchronize_stream(own_queue(self, "synchronize"))

    def query(self) -> bool:
        return ordering.query_stream(own_queue(self, "query"))

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(_stream_of(queue_of(stream)).record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        found = capture.current(self.queue)
        return found is not None and (self.queue.recorder is found or self.queue is queues.current(self.queue.index))

    def set_data_preprocess_stream(self, is_data_preprocess_stream: bool = False) -> None:
        """Do nothing: this only tunes the vendor's scheduling."""

    def __enter__(self) -> Self:
        self._entered.append(StreamContext(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.queue.index, self.priority)

    def __repr__(self) -> str:
        return f"<torch.npu.{type(self).__name__} device={self.device} npu_stream={self.npu_stream:#x}>"


class ExternalStream(Stream):
    """A stream that another library has made, as with `aclrtCreateStream`."""

    def __new__(cls, stream_ptr: int, device: Any = None, **options: Any) -> Self:
        return super().__new__(cls, device, stream_ptr=stream_ptr, **options)


class SyncLaunchStream(Stream):
    """A stream whose work is launched by the calling thread, as that of every stream is here."""


def queue_of(stream: Any) -> queues.Queue:
    """A stream's queue. None is the current stream."""
    if stream is None:
        return queues.current()
    if isinstance(stream, Stream):
        return stream.queue
    if isinstance(stream, HostStream) and stream.device_type == _device_type():  # made by C++
        return queues.with_id(state.index_of(stream.device.index), stream.stream_id)
    raise TypeError(f"stream must be a torch.npu.Stream, got {stream!r}")


def own_queue(stream: Any, purpose: str) -> queues.Queue:
    """A stream's queue, for a `purpose` for which the vendor refuses an external stream."""
    if (queue := queue_of(stream)).is_external:
        raise RuntimeError(f"Cannot {purpose}: stream must be one of torch.npu's own, got an ExternalStream")
    return queue


def _stream_of(queue: queues.Queue) -> Stream:
    queue.stream = queue.stream or Stream._over(queue)
    return queue.stream


class _Event(HostEvent):
    _signal: ordering.Signal | None = None
    _index: int | None = None
    _timed = _is_shared = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return HostEvent.__new__(cls, torch.device("npu"))

    device = property(lambda self: None if self._index is None else torch.device(f"npu:{self._index}"))
    npu_event = event_id = property(lambda self: 0 if self._index is None else id(self))
    _as_parameter_ = property(lambda self: ctypes.c_void_p(self.npu_event))

    def wait(self, stream: Any = None) -> None:
        queue = own_queue(stream, "wait for an event")
        if self._signal:
            ordering.wait(queue, self._signal)

    def query(self) -> bool:
        return self._signal is None or ordering.query_event(self._signal)

    def synchronize(self) -> None:
        if self._signal:
            ordering.synchronize_event(self._signal)

    def recorded_time(self) -> int:
        """The time of the recording, in microseconds by the host's clock."""
        return self._nanoseconds() // 1000

    def _nanoseconds(self) -> int:
        self.synchronize()
        if self._signal is None or self._signal.time is None:
            raise RuntimeError("the event must have been recorded, and has not")
        return self._signal.time

    def elapsed_time(self, end_event: Any) -> float:
        """The milliseconds from this event to `end_event`, by the host's clock."""
        if not isinstance(end_event, _Event):
            raise TypeError(f"end_event must be a torch.npu.Event, got {type(end_event).__name__}")
        if not all(event._signal and event._timed for event in (self, end_event)):
            raise RuntimeError("both events must have enable_timing=True, and have been recorded")
        return (end_event._nanoseconds() - self._nanoseconds()) / 1e6

    def __repr__(self) -> str:
        return f"<torch.npu.{type(self).__name__} {hex(self.npu_event) if self.npu_event else 'uninitialized'}>"


class Event(_Event):
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed, self._is_shared = enable_timing, interprocess

    def record(self, stream: Any = None) -> None:
        queue = own_queue(stream, "record an event")
        if self._is_shared and queue.backlog:  # the other process takes every recording to be complete
            ordering.synchronize_stream(queue)
        signal = ordering.Signal()
        ordering.record(queue, signal)
        self._signal, self._index = signal, queue.index

    def ipc_handle(self) -> bytes:
        """A handle for another process.

        All are alike, since the work before such an event is done once `record` returns.
        """
        if not self._is_shared:
            raise RuntimeError("the event must have interprocess=True to have an ipc_handle")
        return _IPC_HANDLE

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Self:
        if handle != _IPC_HANDLE:
            raise RuntimeError(f"handle must come from Event.ipc_handle, got {handle!r}")
        event = cls(interprocess=True)
        event._index = state.index_of(device)
        return event

    def __reduce__(self) -> tuple[Any, ...]:
        self.synchronize()
        if signal := self._signal and ordering.Signal():
            signal.time = self._nanoseconds()
        return Event, (self._timed, False, self._is_shared), {"_index": self._index, "_signal": signal}


class ExternalEvent(_Event):
    """An event between a graph and the work outside it. A wait holds its stream up until the next `record`."""

    _signal: ordering.Signal

    def __init__(self) -> None:
        self._signal, self._index = ordering.Signal(is_external=True), state.current()

    def record(self, stream: Any = None) -> None:
        ordering.record(own_queue(stream, "record an event"), self._signal)

    def reset(self, stream: Any = None) -> None:
        ordering.reset(own_queue(stream, "reset an event"), self._signal)

    def ipc_handle(self) -> bytes:
        raise RuntimeError("an ExternalEvent has no ipc_handle")


def default_stream(device: Any = None) -> Stream:
    return _stream_of(queues.default(state.index_of(device)))


def current_stream(device: Any = None) -> Stream:
    return _stream_of(queues.current(state.index_of(device)))


def set_stream(stream: Any) -> None:
    """Make a stream current, and its device too. None changes nothing."""
    if stream is not None:
        queues.select(queue := queue_of(stream))
        queue.stream = queue.stream or (stream if isinstance(stream, Stream) else None)
        state.select(queue.index)


class StreamContext:
    """A context in which this stream, and its device, are current. None changes nothing."""

    def __init__(self, stream_ctx: Any) -> None:
        self.stream = stream_ctx
        self._before: list[tuple[int, queues.Queue]] = []

    def __enter__(self) -> None:
        before = state.current(), queues.current(queue_of(self.stream).index)
        set_stream(self.stream)
        self._before.append(before)

    def __exit__(self, *error: Any) -> None:
        index, before = self._before.pop()
        queues.select(before)
        state.select(index)


def stream(stream: Any) -> StreamContext:
    return StreamContext(stream)


def _launch_host_func(op_stream: Any, fn: Callable[[Any], Any], user_data: Any) -> None:
    """Call `fn(user_data)` in order with the stream's work, and so in each replay if it is captured."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    ordering.submit(own_queue(op_stream, "launch a host function"), functools.partial(fn, user_data))


def _subscribe_report(op_stream: Any) -> None:
    """On an NPU, this starts or stops the thread that runs a stream's host functions. Here they need none."""
    own_queue(op_stream, "subscribe to reports")

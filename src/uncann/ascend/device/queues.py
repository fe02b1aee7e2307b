"""What stands behind a stream, and which one is current. Several `Stream` objects may name one queue."""

import functools
import itertools
import threading
import weakref
from collections import deque
from typing import Any

from uncann.ascend.device import native, state

_numbers = itertools.count(1)
_last = [0]
_by_handle: "weakref.WeakValueDictionary[tuple[int, int], Queue]" = weakref.WeakValueDictionary()
_by_id: "weakref.WeakValueDictionary[tuple[int, int], Queue]" = weakref.WeakValueDictionary()


class Queue:
    """A stream's state.

    Work is done by the time a call returns, so it is empty unless it waits for an `ExternalEvent`.
    """

    def __init__(self, index: int, handle: int = 0, *, is_default: bool = False) -> None:
        number = _last[0] = next(_numbers)
        self.index, self.id = index, 0 if is_default else number  # C++ knows the default stream by this 0
        self.handle, self.is_external = handle or number, bool(handle)
        """The stream's `npu_stream`, which another library has chosen if it is external."""
        self.stream: Any = None
        self.backlog: deque[Any] = deque()
        self.recorder: Any = None
        """The recorder of the stream's calls, while it has a backlog or is part of a capture."""
        _by_handle[index, self.handle] = _by_id[index, self.id] = self


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.queues: dict[int, Queue] = {}


_thread = _Chosen()


def was_made(number: int) -> bool:
    """Whether this is some stream's `npu_stream`."""
    return 0 < number <= _last[0]


@functools.cache
def default(index: int) -> Queue:
    return Queue(index, is_default=True)


def current(index: int | None = None) -> Queue:
    index = state.current() if index is None else index
    return _thread.queues.get(index) or default(index)


def select(queue: Queue) -> None:
    _thread.queues[queue.index] = queue
    if native.library:
        native.library.leave_default_stream(any(each.id for each in _thread.queues.values()))


def find(handle: int) -> Queue | None:
    """The queue with this `npu_stream`, on whichever device it is."""
    return next(filter(None, (_by_handle.get((index, handle)) for index in range(state.count))), None)


def with_handle(index: int, handle: int) -> Queue:
    return _by_handle.get((index, handle)) or Queue(index, handle)


def with_id(index: int, number: int) -> Queue:
    if not number:
        return default(index)
    if not was_made(number):
        raise RuntimeError(f"stream_id must be that of a stream, got {number}")
    if (queue := _by_id.get((index, number))) is None:  # a stream outlives its objects
        queue = Queue(index)
        queue.id = queue.handle = number
        _by_handle[index, number] = _by_id[index, number] = queue
    return queue

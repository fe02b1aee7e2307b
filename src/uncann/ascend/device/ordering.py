"""Every record, wait, query and synchronize, of events, streams and devices.

A task runs as it is submitted. Only a wait for an `ExternalEvent` holds a stream up: its later tasks then form a
backlog, which runs within the `record` that ends the wait.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from uncann.ascend.device import capture, state
from uncann.ascend.device.distributed import work
from uncann.ascend.device.queues import Queue
from uncann.ascend.device.races import clocks, pinned

_WAIT_SECONDS = 30
"""The seconds that the host waits for another thread to record an `ExternalEvent`."""

_changed = threading.Condition()
_held_up: list[Queue] = []


class Signal:
    """One recording of an event, or the flag of an external one. As a task, it sets itself."""

    def __init__(self, *, is_external: bool = False) -> None:
        self.is_external = is_external
        self.time: int | None = None
        self.capture: capture.Recorder | None = None
        self.captured_on: Queue | None = None
        self.clock: clocks.Clock | None = None

    def __call__(self) -> None:
        self.time = time.perf_counter_ns()

    def clear(self) -> None:
        self.time = None


class Wait(NamedTuple):
    signal: Signal


class _Backlog(capture.Recorder):
    is_capture = False

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.queue = queue

    def add(self, task: Any) -> None:
        _run(self.queue, [task])

    def wait(self, name: str) -> None:
        _block(name, lambda: not self.queue.backlog)


def _attempt(task: Any) -> bool:
    if not isinstance(task, Wait):
        with capture.running(), state.on_host:
            task()
    elif task.signal.time is None:
        return False
    elif task.signal.is_external:  # each record lets one wait pass
        task.signal.clear()
    return True


def _run(queue: Queue, tasks: Iterable[Any]) -> None:
    rest = iter(tasks)
    try:
        for task in rest:
            if queue.backlog or not _attempt(task):
                with _changed:
                    if queue not in _held_up:
                        _held_up.append(queue)
                        queue.recorder = _Backlog(queue)
                        queue.recorder.start(in_this_thread=False)
                    queue.backlog.extend([task, *rest])
    finally:
        if _held_up:
            _resume()


def _advance(queue: Queue) -> bool:
    """Run what can run of a stream's backlog, and return whether anything did.

    After a task that fails, the stream's others are dropped, but its events still happen.
    """
    before = len(queue.backlog)
    try:
        while queue.backlog and _attempt(queue.backlog[0]):
            queue.backlog.popleft()
    except BaseException:
        for task in queue.backlog:
            if isinstance(task, Signal):
                task()
        queue.backlog.clear()
        raise
    finally:
        if not queue.backlog:
            _held_up.remove(queue)
            queue.recorder.stop()
            queue.recorder = None
    return len(queue.backlog) < before


_resuming = [False]


def _resume() -> None:
    with _changed:
        if _resuming[0]:  # a host function has submitted something
            return
        _resuming[0] = True
        try:
            while any(_advance(queue) for queue in _held_up.copy()):
                pass
        finally:
            _resuming[0] = False
            _changed.notify_all()


def _block(name: str, is_done: Callable[[], bool]) -> None:
    if is_done():
        return
    _resume()
    with _changed:
        if not _changed.wait_for(is_done, _WAIT_SECONDS if threading.active_count() > 1 else 0):
            raise RuntimeError(
                f"{name} would never return: a stream waits for an ExternalEvent that nothing records. "
                "Record the event, or call NPUGraph.update, once for each replay"
            )


def submit(queue: Queue, *tasks: Any) -> None:
    """Put tasks on a stream. Each is a function without arguments, or a `Wait`."""
    if found := capture.current(queue):
        for task in tasks:
            found.add(task)
    else:
        if clocks.on and any(isinstance(task, Signal) and task.is_external for task in tasks):
            clocks.synchronize(queue)  # its wait may have come already, or be in a graph
        _run(queue, tasks)


def _outside_a_group(name: str, queue: Queue) -> capture.Recorder | None:
    if (found := capture.current(queue)) and found.group is not None:
        raise capture.Refused(f"{name} must be outside a task group or its update, which hold only operators")
    return found


def record(queue: Queue, signal: Signal) -> None:
    if signal.is_external:
        _outside_a_group("ExternalEvent.record", queue)
    elif found := capture.current(queue):
        signal.capture, signal.captured_on = found, queue
        signal()  # a graph runs in the order of its capture, so nothing in it need wait
    clocks.record(queue, signal)
    submit(queue, signal)


def reset(queue: Queue, signal: Signal) -> None:
    _outside_a_group("ExternalEvent.reset", queue)
    submit(queue, signal.clear)


def wait(queue: Queue, signal: Signal) -> None:
    clocks.wait(queue, signal)
    if found := signal.capture:
        was_outside = queue.recorder is None
        found.join(queue)
        if was_outside and queue.recorder is found:
            found.unjoined.add(queue)
        if signal.captured_on not in (None, queue):
            found.unjoined -= {signal.captured_on}
    if signal.is_external or signal.time is None:
        _outside_a_group("a wait for an event", queue)
        submit(queue, Wait(signal))


def query_event(signal: Signal) -> bool:
    if clocks.on and signal.time is not None:
        clocks.host_waits(signal.clock)
        pinned.release()
    return signal.time is not None


def query_stream(queue: Queue) -> bool:
    if clocks.on and not queue.backlog:
        clocks.synchronize(queue)
        pinned.release()
    return not queue.backlog


def synchronize_event(signal: Signal) -> None:
    _block("Event.synchronize", functools.partial(query_event, signal))


def synchronize_stream(queue: Queue) -> None:
    _block("Stream.synchronize", functools.partial(query_stream, queue))


def synchronize_device(index: int) -> None:
    if capture.current():
        capture.refuse_to_wait("synchronize")
    _block("synchronize", lambda: all(queue.index != index for queue in _held_up))
    work.wait_for_writes()
    if clocks.on:
        clocks.synchronize_device(index)
        pinned.release()

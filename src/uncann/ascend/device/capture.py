"""Whether a call runs now, or is kept for later: in a graph, in an update of one, or behind a stream that waits."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from uncann.ascend.device import native, queues

under_way: list["Recorder"] = []
"""The recorders that are active in any thread. While it is empty, which is cheap to ask, every call runs at once."""

_by_thread: dict[int, "Recorder"] = {}


class _Doing(threading.local):
    running = planning = False


_thread = _Doing()


class Refused(RuntimeError):
    """A call that a graph cannot hold."""


class Recorder:
    """Records the calls of the thread that starts it, and of any thread on a stream that has joined it."""

    is_capture = True
    is_update = False

    def __init__(self) -> None:
        self.tasks: list[Any] = []
        self.group: list[Any] | None = None
        """The tasks since `graph_task_group_begin`."""
        self.own: dict[int, Any] = {}
        """The host storages that its calls have made."""
        self.for_the_host: set[int] = set()
        """The keys of those storages in `own` that are CPU tensors' memory."""
        self.unrehearsed: list[Any] = []
        self.checks: list[Callable[[], None]] = []
        """The checks to make when the recording ends."""
        self.unjoined: set[queues.Queue] = set()
        """The streams that have joined by a wait, and that no other has waited for since."""
        self._joined: list[queues.Queue] = []

    def start(self, *, in_this_thread: bool = True) -> None:
        if in_this_thread:
            _by_thread[threading.get_ident()] = self
        under_way.append(self)
        native.divert(True)

    def join(self, queue: queues.Queue) -> None:
        """Record a stream's calls too. The default stream never joins: every thread that has chosen none is on it."""
        if queue.id and queue.recorder is None and self in under_way:
            queue.recorder = self
            self._joined.append(queue)

    def stop(self) -> None:
        for thread in [thread for thread, recorder in list(_by_thread.items()) if recorder is self]:
            del _by_thread[thread]
        for queue in self._joined:
            queue.recorder = None
        under_way.remove(self)
        native.divert(False)

    def on_the_npu(self) -> list[Any]:
        return [host for key, host in self.own.items() if key not in self.for_the_host]

    def add(self, task: Any) -> None:
        (self.tasks if self.group is None else self.group).append(task)

    def wait(self, name: str) -> None:
        """Wait, or refuse to, before a call whose result the host needs now. If this returns, the call may run."""
        refuse_to_wait(name)


def refuse_to_wait(name: str) -> NoReturn:
    raise Refused(f"{name} must wait for the device, which is not allowed while an NPUGraph captures")


def recorder(queue: queues.Queue | None = None) -> Recorder | None:
    """The recorder of this thread's next call on a stream, by default the current one. None if the call is to run."""
    if not under_way or _thread.running:
        return None
    return _by_thread.get(threading.get_ident()) or (queue or queues.current()).recorder


def current(queue: queues.Queue | None = None) -> Recorder | None:
    """The `recorder` of the next call, if it is capturing a graph or updating one."""
    return found if (found := recorder(queue)) and found.is_capture else None


def now_or_later(task: Callable[[], Any]) -> None:
    if found := recorder():
        found.add(task)
    else:
        task()


@contextlib.contextmanager
def running(*, planning: bool = False) -> Iterator[None]:
    """A context for running a task: the calls that it makes are not recorded as further tasks."""
    before = _thread.running, _thread.planning
    _thread.running, _thread.planning = True, planning or before[1]
    try:
        yield
    finally:
        _thread.running, _thread.planning = before


def is_planning() -> bool:
    """Whether this call is made only for the layouts of its results, and so must change no state."""
    return _thread.planning

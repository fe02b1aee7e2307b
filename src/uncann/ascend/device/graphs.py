"""`torch.npu.NPUGraph` on the CPU: the host calls that were captured, which run on the same memory at each replay."""

import contextlib
import functools
import itertools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from uncann.ascend import findings
from uncann.ascend.device import capture, graph_updates, memory, ordering, pages, queues, rules, state, steps, streams

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

_pools = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """A new handle of a memory pool. Pools change nothing here: a graph keeps its own memory."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return capture.current() is not None


def _check_optimiser(optimiser: torch.optim.Optimizer, *call: Any) -> None:
    """Refuse to capture an optimiser that counts its steps on the host: each replay would repeat the captured step.

    PyTorch checks this for CUDA alone.
    """
    optim = torch.optim
    for group in optimiser.param_groups if capture.current() else ():
        counts = isinstance(
            optimiser, optim.Adam | optim.Adamax | optim.NAdam | optim.RAdam | optim.ASGD | optim.Adafactor
        )
        on_host = not (group.get("capturable") or group.get("fused"))
        if (counts or group.get("lr_decay")) and on_host and any(each.device.type == "npu" for each in group["params"]):
            raise capture.Refused(f"{type(optimiser).__name__} must have capturable=True to step in an NPUGraph")


def _is_a_large_temporary(host: torch.UntypedStorage) -> bool:
    """Whether no npu tensor is left on this memory of a graph's, so that its values matter only within a replay."""
    return host.nbytes() >= pages.LEAST_BYTES and memory.holding(host.data_ptr()) is None


def _give_back(temporaries: Sequence[torch.UntypedStorage]) -> None:
    """Give the temporaries' pages back to the system.

    A server captures a graph for each size of batch, and together they would fill the host.
    """
    for host in temporaries:
        pages.clear(host)


class NPUGraph:
    # A subclass need not call `__init__`.
    _recorder: capture.Recorder | None = None
    _tasks: list[Any] | None = None
    _temporaries: Sequence[torch.UntypedStorage] = ()
    _pool: Any = None
    auto_dispatch_capture = False

    @functools.cached_property
    def graph_dispatch_mode(self) -> graph_updates.AutoDispatch:
        return graph_updates.AutoDispatch()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Start to capture.

        In every `capture_error_mode`, the calls of other threads run as ever, unless their stream has joined.
        """
        queue = streams.own_queue(None, "capture")
        if capture.current() or self._recorder or self._tasks is not None:
            raise RuntimeError("an NPUGraph captures once, until it is reset, and while no other does in its thread")
        if torch.device("npu").type != "npu":
            raise NotImplementedError('NPUGraph needs the npu device itself, and "npu" is only a name for the CPU here')
        self._recorder, self._pool = capture.Recorder(), pool or self.pool()
        self._recorder.start()
        self._recorder.join(queue)
        self._hook = register_optimizer_step_pre_hook(_check_optimiser)

    def capture_end(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            raise RuntimeError("this NPUGraph is not capturing")
        recorder.stop()
        self._hook.remove()
        if recorder.group is not None:
            raise capture.Refused("graph_task_group_end must come before the end of the capture, and did not")
        for check in recorder.checks:
            check()
        for queue in recorder.unjoined:
            findings.found(rules.UNJOINED, f"the capture ended, and no stream had waited for stream {queue.handle:#x}")
        self._tasks = recorder.tasks
        self._temporaries = list(filter(_is_a_large_temporary, recorder.on_the_npu()))
        _give_back(self._temporaries)

    def _check_captured(self, method: str) -> list[Any]:
        if self._tasks is None:
            raise RuntimeError(f"an NPUGraph must have captured before its {method}")
        return self._tasks

    def replay(self) -> None:
        """Run the captured calls.

        At a wait for an `ExternalEvent` that is not set this returns, and the graph goes on when the event is recorded.
        """
        afterwards = [functools.partial(_give_back, self._temporaries)] if self._temporaries else []
        ordering.submit(queues.current(), *self._check_captured("replay"), *afterwards)

    def reset(self) -> None:
        if self._recorder:
            self._recorder.stop()
            self._hook.remove()
        self._recorder, self._tasks, self._temporaries = None, None, ()
        vars(self).pop("graph_dispatch_mode", None)

    def pool(self) -> tuple[int, int]:
        self._pool = self._pool or graph_pool_handle()
        return self._pool

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Set new arguments for each operator that `auto_dispatch_capture` found, or one dict of them for all."""
        if not self.auto_dispatch_capture:
            raise RuntimeError("to update an NPUGraph, it must have been captured with auto_dispatch_capture=True")
        self._check_captured("update")
        self.graph_dispatch_mode.update(cpu_update_input)

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Only check the argument: a replay draws from its operators' generators, registered or not."""
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")

    def enable_debug_mode(self) -> None:
        """Do nothing: `debug_dump` works without it."""

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Write the tasks' names in order, as JSON. A task group is a list."""

        def named(task: Any) -> Any:
            if isinstance(task, graph_updates.TaskGroup):
                return [named(inner) for inner in task.tasks]
            kinds = {ordering.Wait: "wait for an event", ordering.Signal: "record an event"}
            return task.name if isinstance(task, steps.Step) else kinds.get(type(task), "host function")

        Path(debug_path).write_text(json.dumps([named(task) for task in self._check_captured("debug_dump")], indent=1))

    def super_kernel_optimize(self, optimize_options: Any = None, debug_options: Any = None) -> None:
        """Only check the arguments. On an NPU this joins launches into one, and there are none to join here."""
        for name, options in (("optimize_options", optimize_options), ("debug_options", debug_options)):
            if not isinstance(options, dict | None):
                raise RuntimeError(f"{name} must be a dict or None, got {type(options).__name__}")
        self._check_captured("super_kernel_optimize")


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """Only check the name: a scope tells `super_kernel_optimize` what to join."""
    if scope_name is not None and not (isinstance(scope_name, str) and scope_name.strip()):
        raise RuntimeError(f"scope_name must be None or a non-empty string, got {scope_name!r}")


super_kernel_scope_end = super_kernel_scope_begin


@functools.cache
def _capture_stream(index: int, thread: int) -> streams.Stream:
    return streams.Stream(index)


class graph:
    """A context that captures, on `stream` or else on a side stream of the current device."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: Any = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if isinstance(auto_dispatch_capture, str):  # in the order of `torch.cuda.graph`
            auto_dispatch_capture, capture_error_mode = False, auto_dispatch_capture
        self.npu_graph, self.pool, self.capture_error_mode = npu_graph, pool, capture_error_mode
        self.capture_stream = _capture_stream(state.current(), threading.get_ident()) if stream is None else stream
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        if not capture.current():
            ordering.synchronize_device(state.current())
        with contextlib.ExitStack() as entered:
            entered.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(self.pool, capture_error_mode=self.capture_error_mode)
            entered.push(self._end)
            if self.npu_graph.auto_dispatch_capture:
                entered.enter_context(self.npu_graph.graph_dispatch_mode)
            self._entered = entered.pop_all()

    def _end(self, kind: Any, *error: Any) -> None:
        with contextlib.suppress(RuntimeError) if kind else contextlib.nullcontext():  # the first error says more
            self.npu_graph.capture_end()

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)

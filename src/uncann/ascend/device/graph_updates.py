"""Changing a captured graph: task groups, which a program replaces itself, and the handlers that do so for it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from uncann.ascend.device import capture, ordering, queues, streams

__all__ = [
    "NpuGraphOpHandler",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "register_npu_graph_handler",
]


class TaskGroup:
    """`torch_npu._C._NPUTaskGroupHandle`. As a task, it runs those that it has when its turn comes."""

    def __init__(self, tasks: Sequence[Callable[[], Any]] = ()) -> None:
        self.tasks = tasks

    def __call__(self) -> None:
        for task in self.tasks:
            task()


class _Update(capture.Recorder):
    is_update = True

    def __init__(self, queue: queues.Queue, handle: TaskGroup) -> None:
        super().__init__()
        self.queue, self.handle, self.group = queue, handle, self.tasks


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """`torch_npu._C._weak_ref_tensor`: another tensor on the same memory, which here it keeps alive."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"the argument must be a tensor, got {type(tensor).__name__}")
    return tensor.detach()


def graph_task_group_begin(stream: Any) -> None:
    found = capture.current(streams.own_queue(stream, "begin a task group"))
    if found is None or found.group is not None:
        raise RuntimeError("graph_task_group_begin must come while an NPUGraph captures, and outside another group")
    found.group = []


def graph_task_group_end(stream: Any) -> TaskGroup:
    found = capture.current(streams.own_queue(stream, "end a task group"))
    if found is None or found.group is None or isinstance(found, _Update):
        raise RuntimeError("graph_task_group_end must follow graph_task_group_begin")
    handle, found.group = TaskGroup(found.group), None
    found.add(handle)
    return handle


def graph_task_update_begin(stream: Any, handle: TaskGroup) -> None:
    queue = streams.own_queue(stream, "update a task group")
    if not isinstance(handle, TaskGroup):
        raise TypeError(f"handle must come from graph_task_group_end, got {type(handle).__name__}")
    if capture.current(queue):
        raise RuntimeError("graph_task_update_begin must come outside a capture, and outside another update")
    _Update(queue, handle).start()


def graph_task_update_end(stream: Any) -> None:
    found = capture.current(queue := streams.own_queue(stream, "update a task group"))
    if not isinstance(found, _Update) or found.queue is not queue:
        raise RuntimeError("graph_task_update_end must follow graph_task_update_begin on the same stream")
    found.stop()
    if found.handle.tasks and not found.tasks:
        raise RuntimeError("an update must hold the calls that replace those of its task group, but holds none")
    ordering.submit(queue, functools.partial(setattr, found.handle, "tasks", found.tasks))


class NpuGraphOpHandler:
    """How `auto_dispatch_capture` treats an operator. Its methods are class methods."""

    UPDATE_SPECS: ClassVar[Mapping[str, Sequence[tuple[str, Any, str]]]] = {}
    """What `update` may set, by overload: "arg" and a place, or "kwarg" and a name; and the key that sets it."""

    @classmethod
    def prepare_capture(cls, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: Any) -> Any:
        return result

    @classmethod
    def get_update_specs(cls, op_name: str) -> Sequence[tuple[str, Any, str]]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def update_args(cls, dispatch_record: Any, update_input: Mapping[str, Any]) -> None:
        for kind, where, key in cls.get_update_specs(dispatch_record.op_cache_entry.__name__):
            if key in update_input and (kind == "kwarg" or where < len(dispatch_record.args)):
                (dispatch_record.kwargs if kind == "kwarg" else dispatch_record.args)[where] = update_input[key]

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: Sequence[str]) -> Any:
        return _kept(value)


def _kept(value: Any) -> Any:
    """A copy of an argument as it is now. An npu tensor's memory is shared, and not copied."""
    if isinstance(value, list | tuple):
        return type(value)(map(_kept, value))
    if isinstance(value, Tensor):
        return value.detach() if value.device.type == "npu" else value.detach().clone()
    return copy.copy(value) if isinstance(value, dict | set) else value


handlers: dict[str, Any] = {}
"""The handlers, by the name of an overload, such as "add.Tensor"."""


def register_npu_graph_handler(op_names: str | Sequence[str]) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        handlers.update(dict.fromkeys([op_names] if isinstance(op_names, str) else op_names, handler))
        return handler

    return register


@register_npu_graph_handler(
    [
        f"npu_fused_infer_attention_score{version}.{overload}"
        for version in ("", "_v2")
        for overload in ("default", "out")
    ]
)
@register_npu_graph_handler(["_npu_paged_attention.default", "npu_multi_head_latent_attention.out"])
class _Attention(NpuGraphOpHandler):
    """The handler of attention operators, whose lengths are on the host, and so would stay as they were captured."""

    @classmethod
    def update_args(cls, dispatch_record: Any, update_input: Mapping[str, Any]) -> None:
        for place, argument in enumerate(dispatch_record.op_cache_entry._schema.arguments):
            if argument.name in update_input and argument.name.startswith(("actual_seq_", "context_lens")):
                if place < len(dispatch_record.args):
                    dispatch_record.args[place] = update_input[argument.name]
                else:
                    dispatch_record.kwargs[argument.name] = update_input[argument.name]


@dataclass
class _Record:
    """A captured call. A handler reads and changes the first five fields, by these names."""

    event: streams.ExternalEvent
    handle: TaskGroup
    kwargs: dict[str, Any]
    args: list[Any]
    op_cache_entry: Any
    handler: Any
    results: list[Any]


@functools.cache
def _update_stream(index: int) -> streams.Stream:
    return streams.Stream(index)


@contextlib.contextmanager
def _updating(stream: streams.Stream, handle: TaskGroup) -> Iterator[None]:
    """A context whose calls replace a task group's. After an error, the group is as it was."""
    graph_task_update_begin(stream, handle)
    try:
        with stream, torch.inference_mode():
            yield
    except BaseException:
        if found := capture.current():
            found.stop()
        raise
    graph_task_update_end(stream)


class AutoDispatch(TorchDispatchMode):
    """Puts each operator that has a handler in a task group of its own, behind an `ExternalEvent`."""

    def __init__(self) -> None:
        super().__init__()
        self.graph_dispatch_records: list[_Record] = []
        self.update_stream = _update_stream(queues.current().index)

    @classmethod
    def is_infra_mode(cls) -> bool:
        """True, or `torch.compile` would run its functions uncompiled under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler, kwargs = handlers.get(func.__name__), kwargs or {}
        if handler is None or not getattr(handler, "should_handle", lambda *_: True)(func, args, kwargs):
            return func(*args, **kwargs)
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        found, stream, event = capture.current(), streams.current_stream(), streams.ExternalEvent()
        graph_task_group_begin(stream)
        assert found is not None
        try:
            result = func(*args, **kwargs)
        finally:
            handle, found.group = TaskGroup(found.group or ()), None
        event.wait(stream)
        found.add(handle)
        tensors = [argument.name for argument in func._schema.arguments if "Tensor" in str(argument.type)]
        options = {key: handler.record_wrap_kwarg(key, value, tensors) for key, value in kwargs.items()}
        results = _kept(_pytree.tree_leaves(result))
        self.graph_dispatch_records.append(_Record(event, handle, options, _kept(list(args)), func, handler, results))
        return handler.postprocess_result(result, kwargs)

    def update(self, inputs: Sequence[Mapping[str, Any]]) -> None:
        records = self.graph_dispatch_records
        if not isinstance(inputs, list | tuple) or not all(isinstance(each, Mapping) for each in inputs):
            raise TypeError(f"cpu_update_input must be a list of dicts, got {inputs!r}")
        if len(inputs) not in (1, len(records)):
            raise RuntimeError(f"cpu_update_input must hold 1 dict, or {len(records)}: one a call, got {len(inputs)}")
        for record, given in zip(records, list(inputs) * len(records), strict=False):
            record.kwargs.update((key, value) for key, value in given.items() if key in record.kwargs)
            record.handler.update_args(record, given)
            with _updating(self.update_stream, record.handle):
                results = _pytree.tree_leaves(record.op_cache_entry(*record.args, **record.kwargs))
                for kept, new in zip(record.results, results, strict=True):
                    if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                        _check_same_shape(record, kept, new)
                        kept.copy_(new)
            record.event.record(self.update_stream)


def _check_same_shape(record: _Record, kept: Tensor, new: Tensor) -> None:
    if kept.shape != new.shape:
        shapes = f"{tuple(kept.shape)}, but gave {tuple(new.shape)}"
        raise RuntimeError(f"after an update, {record.op_cache_entry} must still give a result of shape {shapes}")

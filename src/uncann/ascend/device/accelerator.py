"""`torch.accelerator`, `torch.Stream` and `torch.Event`, which ask C++ for what only Python knows here."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from uncann.ascend.device import graphs, host, private, state, streams
from uncann.ascend.device.stand_ins import stand_in

_RENAMED = {"current_device_index": "current_device", "set_device_index": "set_device", "device_index": "device"}
_RENAMED |= {"current_device_idx": "current_device", "set_device_idx": "set_device", "get_memory_info": "mem_get_info"}


def is_npu(device: Any) -> bool:
    return device is None or isinstance(device, int) or torch.device(device).type == "npu"


def _stream(*args: Any, **kwargs: Any) -> Any:
    """Make a `torch.Stream` from a device and a priority, or from the three fields of another stream."""
    fields = dict(zip(("stream_id", "device_index", "device_type"), args, strict=False)) | kwargs
    if "device_type" in fields:
        is_ours = fields["device_type"] == streams.default_stream().device_type
        return (streams.Stream if is_ours else streams.HostStream)(**fields)
    return (streams.Stream if is_npu(args[0] if args else kwargs.get("device")) else streams.HostStream)(
        *args, **kwargs
    )


def _event(device: Any = None, **options: bool) -> Any:
    if not is_npu(device):
        return streams.HostEvent(device, **options)
    state.index_of(device)
    return streams.Event(**options)


def get_device_capability(device: Any = None, /) -> dict[str, Any]:
    """The dtypes that a tensor can have, and be converted to and from."""
    state.index_of(device)
    supported = set()
    with warnings.catch_warnings(action="ignore"), private.unobserved():
        for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cpu").to(dtype).to(torch.complex64)
                supported.add(dtype)
    return {"supported_dtypes": supported}


class Graph(graphs.NPUGraph):
    """`torch.accelerator.Graph`, which is its own context."""

    def __init__(self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default") -> None:
        super().__init__()
        self.graph_pool, self.capture_error_mode = pool, capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        super().capture_begin(self.graph_pool, self.capture_error_mode)

    def instantiate(self) -> None:
        self._check_captured("instantiate")

    def __enter__(self) -> None:
        host.synchronize()
        self.capture_begin()

    def __exit__(self, *error: Any) -> None:
        self.capture_end()


def _in_place_of(original: Any, ours: Callable[..., Any]) -> Any:
    """A replacement for `original` that calls `ours`. Dynamo refuses a function that it finds under two names."""
    if isinstance(ours, type):
        return type(original.__name__, (ours,), {"__module__": original.__module__})

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    return call


def _hide_from_dynamo() -> None:
    """Hide the methods of streams and events from Dynamo, which would trace them where compiled code runs eagerly."""
    private.hide_from_dynamo(streams, sys.modules[__name__])
    for kind in vars(streams).values():
        for member in vars(kind).values() if isinstance(kind, type) and kind.__module__ == streams.__name__ else ():
            if code := getattr(getattr(member, "__func__", member), "__code__", None):
                private.hide_code_from_dynamo(code)


def install() -> None:
    members: dict[str, Any] = host.MEMBERS | {"get_device_capability": get_device_capability, "Graph": Graph}
    members["empty_host_cache"] = host.host_empty_cache
    for name in torch.accelerator.__all__:
        if ours := members.get(_RENAMED.get(name, name)):
            replacement = _in_place_of(getattr(torch.accelerator, name), ours)
            for owner in (torch.accelerator, torch.accelerator.memory, getattr(torch.accelerator, "graphs", None)):
                if hasattr(owner, name):
                    setattr(owner, name, replacement)
    _hide_from_dynamo()
    private.replace_emptying_of_host_cache(host.host_empty_cache)
    for name, construct in (("Stream", _stream), ("Event", _event)):
        setattr(torch, name, stand_in(getattr(torch, name), construct))

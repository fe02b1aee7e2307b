"""The npu device as another name for a real one: "npu" is rewritten wherever PyTorch takes a device."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uncann.ascend.device import state
from uncann.ascend.device.stand_ins import stand_in

_TAKE_A_DEVICE_FIRST = {torch.device, Tensor.to, torch._C._nn._parse_to}


def _rename(value: Any, backing: str) -> Any:
    if not isinstance(value, str) or value.partition(":")[0] != "npu":
        return value
    return backing + value.removeprefix("npu") if backing == "cuda" else backing


class _Renaming(TorchFunctionMode):
    def __init__(self, backing: str) -> None:
        super().__init__()
        self.backing = backing

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        for name in ("device", "type") if function is torch.device else ("device",):
            if name in kwargs:
                kwargs[name] = _rename(kwargs[name], self.backing)
        if function in _TAKE_A_DEVICE_FIRST:
            args = [_rename(value, self.backing) for value in args]
        return function(*args, **kwargs)


def _renaming(function: Callable[..., Any], backing: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        renamed = {name: _rename(value, backing) for name, value in kwargs.items()}
        return function(*(_rename(value, backing) for value in args), **renamed)

    return call


def _in_every_thread(backing: str) -> None:
    """A mode holds for the thread that entered it."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap(thread: threading.Thread) -> None:
        torch._C._push_on_torch_function_stack(_Renaming(backing))
        try:
            start(thread)
        finally:
            torch._C._pop_torch_function_stack()

    threading.Thread._bootstrap_inner = bootstrap  # type: ignore[attr-defined]
    _Renaming(backing).__enter__()


def install(module: Any, backing: str) -> Any:
    def device_for(device: Any) -> Any:
        return "npu" if device is None else f"npu:{state.index_of(device)}" if isinstance(device, int) else device

    def to_npu(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return tensor.to(device_for(device), non_blocking=non_blocking, **options)

    def restore(storage: Any, location: str) -> Any:
        renamed = _rename(location, backing)
        return None if renamed == location else torch.serialization.default_restore_location(storage, renamed)

    members: list[tuple[Any, str, Any]] = [
        (torch, "npu", module),
        (Tensor, "npu", to_npu),
        (Tensor, "is_npu", property(lambda tensor: tensor.device.type == backing)),
        (torch.nn.Module, "npu", lambda self, device=None: self.to(device_for(device))),
        (torch, "Generator", stand_in(torch.Generator, _renaming(torch.Generator, backing))),
    ]
    for owner, name in [
        (torch.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        *((torch, name) for name in ("is_autocast_enabled", "get_autocast_dtype")),
    ]:
        members.append((owner, name, _renaming(getattr(owner, name), backing)))
    for owner, name, value in members:
        setattr(owner, name, value)
    torch.serialization.register_package(5, lambda storage: None, restore)
    _in_every_thread(backing)
    return module

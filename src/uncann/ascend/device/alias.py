"""The npu device as another name for a real one: "npu" is rewritten wherever PyTorch takes a device."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uncann.ascend.device import state
from uncann.ascend.device.stand_ins import stand_in

_to, _parse_to = Tensor.to, torch._C._nn._parse_to


class Rename(NamedTuple):
    """Rewrites one kind of device, as a name or a `torch.device`, and leaves any other value alone."""

    old: str
    new: str

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device(self(str(value))) if value.type == self.old else value
        if not isinstance(value, str) or value.rstrip("0123456789") not in (self.old, f"{self.old}:"):
            return value
        return "cpu" if self.new == "cpu" else self.new + value.removeprefix(self.old)


class _Renaming(TorchFunctionMode):
    def __init__(self, rename: Rename) -> None:
        super().__init__()
        self.rename = rename

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        for name in ("device", "type") if function is torch.device else ("device",):
            if name in kwargs:
                kwargs[name] = self.rename(kwargs[name])
        # These take a device first. They are not in a set, because Dynamo cannot hash every function, such as `len`.
        if function is torch.device or function is _to or function is _parse_to:
            args = [self.rename(value) for value in args]
        return function(*args, **kwargs)


def renaming(function: Callable[..., Any], rename: Rename) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(rename(value) for value in args), **{name: rename(value) for name, value in kwargs.items()})

    return call


def renaming_class(original: type, rename: Rename) -> type:
    return stand_in(original, renaming(original, rename))


def _in_every_thread(rename: Rename) -> None:
    """Enter the renaming mode in this thread and all later ones: a mode holds only for the thread that entered it."""
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap(thread: threading.Thread) -> None:
        torch._C._push_on_torch_function_stack(_Renaming(rename))
        try:
            start(thread)
        finally:
            torch._C._pop_torch_function_stack()

    threading.Thread._bootstrap_inner = bootstrap  # type: ignore[attr-defined]
    _Renaming(rename).__enter__()


def _in_backward(rename: Rename) -> None:
    """Enter the renaming mode for each backward pass.

    A mode is off inside the calls that it handles, so `backward` would run hooks and checkpoints without it.
    """
    engine = torch.autograd._engine_run_backward

    def run(*args: Any, **kwargs: Any) -> Any:
        with _Renaming(rename):
            return engine(*args, **kwargs)

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run


def everywhere(rename: Rename) -> None:
    """Apply `rename` wherever PyTorch takes a device."""

    def restore(storage: Any, location: str) -> Any:
        renamed = rename(location)
        return None if renamed == location else torch.serialization.default_restore_location(storage, renamed)

    def restorer(places: Any, original: Any = torch.serialization._get_restore_location) -> Any:
        """Add the new name to a `map_location` that has the old one: a file that this program saved has the new."""
        return original({rename(key): places[key] for key in places} | places if isinstance(places, dict) else places)

    torch.serialization._get_restore_location = restorer
    torch.Generator = renaming_class(torch.Generator, rename)  # type: ignore[misc, assignment]
    for owner, name in [
        (torch.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        *((torch, name) for name in ("is_autocast_enabled", "get_autocast_dtype")),
        *((torch.amp, name) for name in ("custom_fwd", "custom_bwd")),
    ]:
        setattr(owner, name, renaming(getattr(owner, name), rename))
    # Before PyTorch's own, whose priorities start at 10. No two may be equal, as functions cannot be sorted.
    torch.serialization.register_package(5 if rename.old == "npu" else 6, lambda storage: None, restore)
    _in_every_thread(rename)
    _in_backward(rename)


def install(module: Any, backing: str) -> None:
    rename = Rename("npu", backing)

    def device_for(device: Any) -> Any:
        """The backing's own name for it, since the renaming mode is off while a compiler traces a method."""
        if isinstance(device, int):
            return rename(f"npu:{state.index_of(device)}")
        return rename("npu" if device is None else device)

    def to_npu(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return tensor.to(device_for(device), non_blocking=non_blocking, **options)

    members: list[tuple[Any, str, Any]] = [
        (torch, "npu", module),
        (Tensor, "npu", to_npu),
        (Tensor, "is_npu", property(lambda tensor: tensor.device.type == backing)),
        (torch.nn.Module, "npu", lambda self, device=None: self.to(device_for(device))),
    ]
    for owner, name, value in members:
        setattr(owner, name, value)
    everywhere(rename)

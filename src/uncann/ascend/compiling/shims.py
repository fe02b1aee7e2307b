"""Operators that must run on the npu itself, in a graph that has moved to the host.

Each gets a *shim*: an operator with the same arguments, which takes host tensors, gives them their npu labels back, and
calls it. A shim's name follows from what it does, so Inductor's cached code finds it again in another process.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.compiling import private
from uncann.ascend.device import memory
from uncann.ascend.device.private import hide_code_from_dynamo, tensor_on

HOST = torch.device("cpu")

Devices = tuple[tuple[str, tuple[torch.device, ...]], ...]
"""For each argument by name, the devices of the tensors in it."""
Labels = dict[tuple[int, torch.device], Any]
"""npu storages, by their host storages and devices."""

_NAMESPACE = "uncann_on_npu"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_running = threading.local()


def on_host(tensor: Tensor) -> Tensor:
    """A real or fake npu tensor as the CPU's, over the same memory."""
    if tensor.device.type != "npu":
        return tensor
    return private.fake_on(tensor, HOST) if private.is_fake(tensor) else memory.host_view(tensor)


def on_device(tensor: Tensor, device: torch.device, labels: Labels) -> Tensor:
    """The inverse of `on_host`. `labels` gains the storage, if it is new."""
    if device.type != "npu":
        return tensor
    if private.is_fake(tensor):
        return private.fake_on(tensor, device)
    host = tensor.untyped_storage()
    if (storage := labels.get(key := (host._cdata, device))) is None:
        storage = labels[key] = memory.label(host, device)
    return tensor_on(storage, device.index, tensor)


@contextlib.contextmanager
def knowing(inputs: Sequence[Any]) -> Iterator[Labels]:
    """A context in which shims find the storages of a graph's inputs, which a second label would count twice."""
    storages = [t.untyped_storage() for t in inputs if isinstance(t, Tensor) and t.device.type == "npu"]
    before = getattr(_running, "labels", {})
    _running.labels = {(memory.host_storage(storage)._cdata, storage.device): storage for storage in storages}
    try:
        yield _running.labels
    finally:
        _running.labels = before


def _relabelled(value: Any, devices: Sequence[torch.device], labels: Labels) -> Any:
    remaining = iter(devices)
    return _pytree.tree_map_only(Tensor, lambda tensor: on_device(tensor, next(remaining), labels), value)


def _kernel(op: Any, devices: Devices, *, real: bool) -> Callable[..., Any]:
    names, places = [argument.name for argument in op._schema.arguments], dict(devices)
    is_collective = real and op.namespace.startswith("_c10d_functional")

    def call(*args: Any, **kwargs: Any) -> Any:
        labels = dict(getattr(_running, "labels", {}))

        def labelled(name: str, value: Any) -> Any:
            return _relabelled(value, places[name], labels) if name in places else value

        results = op(*map(labelled, names, args), **{name: labelled(name, value) for name, value in kwargs.items()})
        if is_collective:  # PyTorch finds the pending work by the npu storage, which is about to go
            results = _pytree.tree_map_only(Tensor, torch.ops._c10d_functional.wait_tensor, results)
            if op._opname == "wait_tensor":  # which returns its argument, and whose schema does not say so
                results = results.clone()
        return _pytree.tree_map_only(Tensor, on_host, results)

    return call


def _in_turn(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    count = len(op._schema.returns)

    def call(turn: Tensor, *args: Any, **kwargs: Any) -> Any:
        results, following = kernel(*args, **kwargs), turn.new_empty(1)
        return (results, following) if count == 1 else (*results, following) if count else following

    return call


@functools.cache
def shim_of(op: Any, devices: Devices, *, ordered: bool) -> Any:
    """The shim of an operator whose tensors are on these devices.

    An `ordered` one has one more argument, first, and one more result, last: a token to hand to the next.
    """
    arguments, _, returns = str(op._schema).partition("(")[2].rpartition(") -> ")
    real, fake = _kernel(op, devices, real=True), _kernel(op, devices, real=False)
    if ordered:
        arguments = ", ".join(filter(None, ["Tensor _turn", arguments]))
        kinds = [str(result.real_type).replace("List[Tensor]", "Tensor[]") for result in op._schema.returns]
        kinds = [kind.replace("Optional[Tensor]", "Tensor?").replace("number", "Scalar") for kind in kinds]
        returns, real, fake = f"({', '.join([*kinds, 'Tensor'])})", _in_turn(op, real), _in_turn(op, fake)
    name = f"{op._opname}_{hashlib.sha256(repr((str(op._schema), devices, ordered)).encode()).hexdigest()[:12]}"
    if not hasattr(getattr(torch.ops, _NAMESPACE), name):  # it has, if the operator was defined anew
        _LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=[torch.Tag.needs_exact_strides])
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd", allow_override=True)
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY, allow_override=True)
    hide_code_from_dynamo(real.__code__)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default

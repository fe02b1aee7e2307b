"""The npu device as a device of its own, backed by the CPU."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from uncann.ascend import environment
from uncann.ascend.device import (
    accelerator,
    autocast,
    dispatch,
    generators,
    graph_dumps,
    host,
    kernels,
    ledger,
    native,
    private,
    rules,
    signatures,
    state,
    storages,
)
from uncann.ascend.device.races import switch
from uncann.ascend.device.stand_ins import stand_in
from uncann.runtime import hooks


def _generator(device: Any = "cpu") -> torch.Generator:
    if device is None or not accelerator.is_npu(device):
        return generators.HostGenerator(device)
    generators.watch_the_cpus_draws()
    return generators.on_device(torch.device(device))


def _run_on_host(name: str, arguments: Sequence[str], outputs: int, function: Callable[..., Any], *tensors: Any) -> Any:
    """Call `function(*tensors)` on host views, for one of uncann's own operators. It writes the last `outputs`."""
    written = frozenset(arguments[len(tensors) - outputs : len(tensors)])
    return dispatch.call_on_host(signatures.Signature(name, tuple(arguments), written), function, tensors, {})


def _on_its_own_device(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make a tensor's device current during one of its methods. C++ does so, but tells no device made in Python."""

    @functools.wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if tensor.device.type != "npu" or kwargs.get("device") is not None:
            return method(tensor, *args, **kwargs)
        with host.device(tensor.device):
            return method(tensor, *args, **kwargs)

    return call


def _after_fork() -> None:
    if not rules.forked_from and state.is_used():
        rules.forked_from.append(os.getppid())
        native.divert(True)


def install(module: Any) -> None:
    ledger.open_accounts(shared=bool(native.library))
    if native.library:
        private.name_device(module)
        native.library.install_device(ctypes.addressof(ledger.numbers), state.count, native.LARGE)
    else:
        private.register_device(module)
    module.default_generators = generators.defaults()
    vars(module).update(host.ONLY_EMULATED)
    hooks.run_on_host = _run_on_host
    environment.on_change.append(ledger.set_limits)
    environment.on_change.append(switch.update)
    os.register_at_fork(after_in_child=_after_fork)
    everything, aten = private.lasting_library("_", "IMPL"), private.lasting_library("aten", "IMPL")
    kernels.register(everything, aten)
    autocast.register(everything, aten)
    storages.register(aten)
    graph_dumps.register()
    private.hide_from_dynamo(autocast, dispatch, generators, graph_dumps, kernels, storages)
    accelerator.install()
    torch.Generator = stand_in(torch.Generator, _generator)  # type: ignore[misc, assignment]
    if state.count > 1:
        for name in ("new", "new_tensor"):
            setattr(torch.Tensor, name, _on_its_own_device(getattr(torch.Tensor, name)))

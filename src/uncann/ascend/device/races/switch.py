"""Turns the detector on and off, and follows what passes no operator: backward passes, and the methods of storages."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from uncann.ascend.device import native, private, queues, state
from uncann.ascend.device.races import accesses, calls, clocks, pinned, rules


def _set_unplaced(change: int) -> None:
    calls.thread.unplaced += change
    if native.library:
        native.library.pause_stamps(calls.thread.unplaced > 0)


def _backward(engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a backward pass, and order the streams around it.

    The chip runs each node on its forward's stream, with waits of the engine's. Here all run on the current one. So
    unless the two must be the same, the pass is not followed, and the streams that it may use meet around it.
    """
    if not clocks.on:
        return engine(*args, **kwargs)
    devices = range(state.count)
    lines = {clocks.of(queue(index)) for index in devices for queue in (queues.default, queues.current)}
    lines |= calls.differentiated
    if len(lines) == len(devices):
        return engine(*args, **kwargs)
    clocks.meet(lines)
    _set_unplaced(1)
    try:
        return engine(*args, **kwargs)
    finally:
        _set_unplaced(-1)
        clocks.meet(lines)


@functools.cache
def _intercept() -> None:
    resize, copy = UntypedStorage.resize_, UntypedStorage.copy_

    def resize_(storage: UntypedStorage, size: int) -> Any:
        if clocks.on and storage.device.type == "npu":
            accesses.forget(storage)
        return resize(storage, size)

    def copy_(storage: UntypedStorage, source: Any, *args: Any, **kwargs: Any) -> Any:
        result = copy(storage, source, *args, **kwargs)
        for device in {storage.device, source.device} if clocks.on and storage.device != source.device else ():
            if device.type == "npu":
                clocks.synchronize(queues.current(device.index))
        return result

    for method in (resize_, copy_):
        setattr(UntypedStorage, method.__name__, method)
    run = functools.partial(_backward, torch.autograd._engine_run_backward)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run
    private.hide_from_dynamo(sys.modules[__name__], pinned)
    for function in (pinned.InFlight.__torch_function__, pinned._Operators.__torch_dispatch__):
        private.hide_code_from_dynamo(function.__code__)


def update() -> None:
    """Turn the detector on or off, as the settings say. What came before a change counts as done."""
    if (wanted := rules.are_looked_for()) == clocks.on:
        return
    if wanted:
        _intercept()
    for index in range(state.count):
        clocks.synchronize_device(index)
    pinned.release()
    calls.differentiated.clear()
    clocks.on = wanted
    if native.library:
        native.library.track(clocks.default_ticks if wanted else None, accesses.file_number)

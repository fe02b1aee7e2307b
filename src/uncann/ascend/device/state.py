"""How many npu devices there are, and which is current."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from uncann.ascend import settings
from uncann.ascend.device import ledger, native

count = 1
"""The number of devices that this process sees."""
ids = [0]
"""The machine's id for each of those devices."""
_to_choose_from = 0  # until the device's first use, after which ASCEND_RT_VISIBLE_DEVICES is not read again
on_leaving_the_first: list[Callable[[], None]] = []
"""Functions that are called once, when a device other than npu:0 first becomes current."""


class _Current(threading.local):
    index: int | None = None


_thread = _Current()
_process = [0]  # for a thread that has chosen none: the main thread's choice
was_started = False


def exists() -> bool:
    """Whether this process has the npu device. The C runtime reads this module without it too."""
    return "npu" in vars(torch)


class _OnHost(threading.local):
    """A context in which this thread's calls are uncann's own, on the npu's behalf, and give no findings."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: Any) -> None:
        self.depth -= 1


on_host = _OnHost()


def is_on_host() -> bool:
    return on_host.depth > 0 or bool(native.library and native.library.is_inside())


def show_visible() -> None:
    """Apply `ASCEND_RT_VISIBLE_DEVICES`. Call this once all the machine's devices are set up."""
    global _to_choose_from
    _to_choose_from = count
    device_count()


def device_count() -> int:
    global count, ids
    if _to_choose_from:
        ids = settings.visible_devices(_to_choose_from)
        count = len(ids)
    return count


def initialize() -> None:
    """Make the count of devices final, because one is being used."""
    global _to_choose_from
    if not device_count():
        raise _invalid(0)
    for hidden in range(count, _to_choose_from):  # with no room on it, the fast path leaves a call to Python's check
        ledger.set_fraction(hidden, -1.0)
    _to_choose_from = 0


def start() -> None:
    """Note a query by which the vendor starts its runtime, after which a forked child cannot use the device."""
    global was_started
    was_started = True


def is_used() -> bool:
    """Whether the device has been used.

    The vendor counts any use. Here it is an allocation, or one of the queries that call `start`.
    """
    return was_started or any(ledger.tally(index, kind=ledger.COUNT).allocated for index in range(count))


def _invalid(index: int) -> RuntimeError:
    hint = "`uncann run --devices N` or UNCANN_DEVICES gives more"
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        hint += f", and ASCEND_RT_VISIBLE_DEVICES, now {visible!r}, must list their ids in ascending order"
    return RuntimeError(f"Invalid device npu:{index}: there {'is' if count == 1 else 'are'} {count}. {hint}")


def current() -> int:
    return _process[0] if _thread.index is None else _thread.index


def index_of(device: Any) -> int:
    """The index of a device that is given as an int, a name or a `torch.device`.

    None, and "npu" alone, mean the current one.
    """
    if _to_choose_from:
        initialize()
    if isinstance(device, str | torch.device):
        kind, _, number = str(device).partition(":")
        if kind != torch.device("npu").type and kind != "npu":
            raise ValueError(f"device must be an npu device, got {device}")
        device = int(number) if number else None
    if device is None:
        return current()
    if isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(f"device must be an int, a str or a torch.device, got {type(device).__name__}")
    if not 0 <= device < count:
        raise _invalid(device)
    return int(device)


def device_of(device: torch.device) -> torch.device:
    """An npu device, with its index."""
    return torch.device("npu", index_of(device.index))


def select(index: int) -> None:
    while index and on_leaving_the_first:
        on_leaving_the_first.pop()()
    _thread.index = index
    if is_main := threading.current_thread() is threading.main_thread():
        _process[0] = index
    if native.library:
        native.library.select_device(index, is_main)

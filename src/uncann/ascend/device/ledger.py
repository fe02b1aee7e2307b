"""How much memory each device has given out, as the vendor's allocator would count it, and how much it may.

The numbers are one flat array, which the fast path reads and writes too: a header, and an account for each device.
The header is the padding, the granule and the largest small size. An account is `[pool, kind, field of a Tally]`, 3 by
3 by 3, and then the device's limit.
"""

import ctypes
import re
from collections import Counter
from typing import Any, NamedTuple

import torch

from uncann.ascend import findings, settings
from uncann.ascend.device import rules

POOLS = ("all", "small_pool", "large_pool")
COUNT, ROUNDED, REQUESTED = range(3)
"""What a tally counts: allocations, or their bytes after and before rounding."""

_GRANULE, _SMALL = 512, 1 << 20
_PADDING_OF_910B = 32
_HEADER, _LIMIT = 3, len(POOLS) * 3 * 3
_ACCOUNT = _LIMIT + 1
_UNLIMITED = 2**62
_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")

numbers: Any = [0, _GRANULE, _SMALL, *([0] * _LIMIT + [_UNLIMITED]) * settings.MAX_DEVICES]
fractions: dict[int, float] = {}
refusals: Counter[int] = Counter()


class Tally(NamedTuple):
    allocated: int
    freed: int
    peak: int

    @property
    def current(self) -> int:
        return self.allocated - self.freed


def open_accounts(*, shared: bool) -> None:
    """Set up the accounts. `shared` puts the numbers where C++ can reach them."""
    global numbers
    numbers[0] = _PADDING_OF_910B if settings.chip() == settings.ASCEND_910B else 0
    if shared:
        numbers = (ctypes.c_int64 * len(numbers))(*numbers)
    set_limits()


def _enforced(index: int) -> int:
    is_given = index in fractions or settings.memory()
    return int(fractions.get(index, 1.0) * capacity()) if is_given else _UNLIMITED


def set_limits() -> None:
    """Set the size beyond which an allocation comes to `check_room`: the user's, or else the chip's."""
    chips = _UNLIMITED if settings.memory() else rules.CHIP_MEMORY[settings.chip()]
    for index in range(settings.MAX_DEVICES):
        numbers[_place(index) + _LIMIT] = min(_enforced(index), chips)


def _place(index: int, pool: int = 0, kind: int = 0) -> int:
    return _HEADER + index * _ACCOUNT + 3 * (3 * pool + kind)


def tally(index: int, pool: int = 0, kind: int = ROUNDED) -> Tally:
    start = _place(index, pool, kind)
    return Tally(*numbers[start : start + 3])


def reset_peaks(index: int) -> None:
    for start in range(_place(index), _place(index) + _LIMIT, 3):
        numbers[start + 2] = numbers[start] - numbers[start + 1]


def rounded(nbytes: int) -> int:
    return nbytes and (nbytes + numbers[0] + _GRANULE - 1) // _GRANULE * _GRANULE


def enter(index: int, nbytes: int, *, freed: bool) -> None:
    """Count an allocation, or its release. The fast path has its own copy of this."""
    size, first, book = rounded(nbytes), _HEADER + index * _ACCOUNT, numbers
    for start in (first, first + (9 if size <= _SMALL else 18)) if size else ():
        if freed:
            book[start + 1] += 1
            book[start + 4] += size
            book[start + 7] += nbytes
            continue
        for place, amount in ((start, 1), (start + 3, size), (start + 6, nbytes)):
            book[place] += amount
            if (current := book[place] - book[place + 1]) > book[place + 2]:
                book[place + 2] = current


def capacity() -> int:
    """Each device's memory in bytes. Unless the user has given one, it is the host's, and is not enforced."""
    return settings.memory() or settings.host_memory()


def set_fraction(index: int, fraction: float) -> None:
    fractions[index] = fraction
    set_limits()


def in_words(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes > 1 << shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes} bytes"


def out_of_memory(index: int, nbytes: int, why: str = "") -> torch.OutOfMemoryError:
    """The error for an allocation that does not fit.

    It starts as the vendor's does, since programs that retry with a smaller batch look for those words.
    """
    refusals[index] += 1
    used, total = tally(index).current, capacity()
    allowed = f"; {in_words(int(fractions[index] * total))} allowed" if fractions.get(index, 1) < 1 else ""
    state = f"{in_words(total)} total capacity; {in_words(used)} already allocated{allowed}"
    why = why or "`uncann run --memory` and torch.npu.set_per_process_memory_fraction set the size"
    return torch.OutOfMemoryError(
        f"NPU out of memory. Tried to allocate {in_words(nbytes)} (NPU {index}; {state}). {why}"
    )


def check_host(index: int, error: RuntimeError) -> None:
    """Raise the device's error if this one says that the host is out of memory."""
    if wanted := _HOST_IS_FULL.search(str(error)):
        raise out_of_memory(index, int(wanted[1]), "The host has no more") from None


def check_room(index: int, nbytes: int) -> None:
    start = _HEADER + index * _ACCOUNT
    if not nbytes or (wanted := numbers[start + 3] - numbers[start + 4] + rounded(nbytes)) <= numbers[start + _LIMIT]:
        return
    if wanted > _enforced(index):
        raise out_of_memory(index, nbytes)
    message = f"NPU out of memory. Tried to allocate {in_words(nbytes)}, which brings npu:{index} to {in_words(wanted)}"
    findings.found(rules.MEMORY, message, error=torch.OutOfMemoryError)

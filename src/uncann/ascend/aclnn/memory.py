"""The memory of `aclrtMalloc`, which is the host's.

Addresses go up through *arenas* and are not reused, while the pages are given back at once. So a pointer to freed
memory is known for that, and cannot reach a later allocation.
"""

import bisect
import ctypes
import errno
import mmap
import os
import sys
import threading
from typing import Any, NamedTuple

from uncann.ascend import settings
from uncann.ascend.device import memory as npu_memory
from uncann.ascend.status import Refusal, Status

_ARENA = 1 << 30
_SPENT_ARENAS = 16  # are remembered, for a few megabytes of page tables
_HUGE_PAGE = 2 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_MS_ASYNC = 1

_msync = ctypes.CDLL(None, use_errno=True).msync
_msync.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Allocation(NamedTuple):
    address: int
    size: int
    on_host: bool
    owner: Any
    """Keeps the addresses mapped for a launch, even if another thread frees them."""


class _Arena:
    def __init__(self, size: int) -> None:
        self.pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self.start = self.next = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.end, self.allocations = self.start + size, 0


_lock = threading.Lock()
_arenas: list[_Arena] = []
_addresses: list[int] = []  # sorted
live: dict[int, Allocation] = {}


def check_mapped(status: Status, name: str, address: int, size: int) -> None:
    """Check that the program's own memory is mapped, which is all that can be known of it.

    `msync` fails for pages that the process does not have.
    """
    before, possible = address % mmap.PAGESIZE, 0 < address < 2**63 - size
    if not possible or (_msync(address - before, before + size, _MS_ASYNC) and ctypes.get_errno() == errno.ENOMEM):
        got = f"{address:#x}, where the process does not have them"
        raise Refusal(status, f"{name} must point to {size} bytes of memory, got {got}")


def _page_size(size: int) -> int:
    return _HUGE_PAGE if size >= 2 * _HUGE_PAGE else mmap.PAGESIZE


def allocate(size: int, *, on_host: bool) -> int:
    if size <= 0:
        raise Refusal(Status.ACL_ERROR_INVALID_PARAM, f"size must be at least 1, got {size}")
    if size > (most := settings.host_memory()):
        raise Refusal(Status.ACL_ERROR_BAD_ALLOC, f"size must fit this machine's {most} bytes, got {size}")
    unit = _page_size(size)
    room = size + -size % unit
    with _lock:
        if not _arenas or _arenas[-1].next + room + unit > _arenas[-1].end:
            for spent in [arena for arena in _arenas if not arena.allocations][:-_SPENT_ARENAS]:
                _arenas.remove(spent)
            _arenas.append(_Arena(max(_ARENA, room + unit)))
        arena = _arenas[-1]
        address = arena.next + -arena.next % unit
        arena.next, arena.allocations = address + room, arena.allocations + 1
        live[address] = Allocation(address, size, on_host, arena)
        bisect.insort(_addresses, address)
    if unit == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") and os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        arena.pages.madvise(mmap.MADV_HUGEPAGE, address - arena.start, room)
    return address


def free(name: str, address: int, *, on_host: bool) -> None:
    with _lock:
        if address not in live or live[address].on_host != on_host:
            source = "aclrtMallocHost" if on_host else "aclrtMalloc"
            got = f"{address:#x}, which is not, or has been freed" if address else "a null pointer"
            status = Status.ACL_ERROR_RT_PARAM_INVALID if address else Status.ACL_ERROR_INVALID_PARAM
            raise Refusal(status, f"{name} must be a pointer from {source}, got {got}")
        _, size, _, arena = live.pop(address)
        del _addresses[bisect.bisect_left(_addresses, address)]
        arena.allocations -= 1
    arena.pages.madvise(mmap.MADV_DONTNEED, address - arena.start, size + -size % _page_size(size))


def _of_a_tensor(address: int) -> Allocation | None:
    """The allocation behind an npu tensor's `data_ptr()`, which a Python program may pass."""
    host = npu_memory.holding(address)
    return None if host is None else Allocation(host.data_ptr(), host.nbytes(), False, host)


def find(
    status: Status, name: str, address: int, size: int, *, on_host: bool | None, aligned: bool = False
) -> Allocation | None:
    """The allocation that holds these bytes, or None for the program's own memory. `on_host=None` allows both.

    With `aligned`, one of `aclrtMalloc` counts up to a multiple of 32 bytes, as the vendor's does.
    """
    if not address:
        raise Refusal(status, f"{name} must point to memory, got a null pointer")
    with _lock:
        place = bisect.bisect_right(_addresses, address)
        below = live[_addresses[place - 1]] if place else None
        ours = any(arena.start <= address < arena.end for arena in _arenas)
    found = below if below and address < below.address + below.size else None if ours else _of_a_tensor(address)
    if found is None and (ours or on_host is False):
        got = "memory that has been freed or was never allocated" if ours else "other memory"
        raise Refusal(status, f"{name} must point into a live allocation of aclrtMalloc, got {address:#x}, in {got}")
    if found is None:
        check_mapped(status, name, address, size)
    if found and on_host not in (None, found.on_host):
        sides = ("device", "host")
        raise Refusal(status, f"{name} must point to {sides[bool(on_host)]} memory, got {sides[found.on_host]} memory")
    slack = -found.size % 32 if found and aligned and ours else 0
    if found and size - slack > (left := found.address + found.size - address):
        raise Refusal(
            status, f"{name} must lie within its allocation, which has {left} bytes from there, but takes {size}"
        )
    return found

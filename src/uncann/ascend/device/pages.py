"""Zeros that take none of the host's memory until they are written."""

import ctypes
import functools
import mmap
import sys

from torch import UntypedStorage

LEAST_BYTES = 1 << 16
"""The least size for which handing pages back is worth the system call and the later page faults."""

_libc = functools.cache(lambda: ctypes.CDLL(None))


def clear(storage: UntypedStorage) -> None:
    """Zeroes a host storage that no other process shares. Linux gives zeros for private pages that were handed back."""
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    pages = ctypes.c_void_p(first), ctypes.c_size_t(max(last - first, 0))
    if end - start < LEAST_BYTES or sys.platform != "linux" or _libc().madvise(*pages, mmap.MADV_DONTNEED):
        first = last = end
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)

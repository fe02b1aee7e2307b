"""Large tensors of zeros that take the host's memory only where they are written."""

import ctypes
import functools
import math
import mmap
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import capture, dispatch, memory

_LARGE = 1 << 24
"""Elements."""

_zeros: Any = torch.ops.aten.zeros.default


def _clear(tensor: Tensor) -> bool:
    """Linux gives zeros for the private pages that a process has handed back."""
    data = memory.host_view(tensor).view(-1).view(torch.uint8)
    start = -data.data_ptr() % mmap.PAGESIZE
    end = len(data) - (len(data) - start) % mmap.PAGESIZE
    data[:start], data[end:] = 0, 0
    address, nbytes = ctypes.c_void_p(data.data_ptr() + start), ctypes.c_size_t(end - start)
    return bool(ctypes.CDLL(None).madvise(address, nbytes, mmap.MADV_DONTNEED) == 0)


def _lazy_zeros(size: list[int], **options: Any) -> Tensor:
    if math.prod(size) < _LARGE or capture.under_way:
        return dispatch.run(_zeros, size, **options)
    tensor = torch.empty(size, **options)
    return tensor if sys.platform == "linux" and _clear(tensor) else tensor.zero_()


@functools.cache
def install() -> torch.library.Library:
    """It costs each `torch.zeros` on the npu a call of Python, so it is for programs that are known to gain."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that this overrides a kernel, which is our own
        library.impl(_zeros, _lazy_zeros, "PrivateUse1", allow_override=True)
    return library

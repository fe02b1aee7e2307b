"""Large tensors of zeros that take the host's memory only where they are written."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.device import capture, dispatch, memory, pages

_LARGE = 1 << 24
"""The number of elements from which a tensor counts as large."""

_zeros: Any = torch.ops.aten.zeros.default


def _lazy_zeros(size: list[int], **options: Any) -> Tensor:
    if math.prod(size) < _LARGE or capture.under_way:
        return dispatch.run(_zeros, size, **options)
    tensor = torch.empty(size, **options)
    pages.clear(memory.host_storage(tensor.untyped_storage()))
    return tensor


@functools.cache
def install() -> torch.library.Library:
    """Make large `torch.zeros` on the npu lazy.

    It costs each `torch.zeros` on the npu a call of Python, so it is for programs that are known to gain.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that this overrides a kernel, which is our own
        library.impl(_zeros, _lazy_zeros, "PrivateUse1", allow_override=True)
    return library

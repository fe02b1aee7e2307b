"""Which bytes a tensor occupies, and whether two tensors share any."""

from types import SimpleNamespace

import numpy as np
import torch

# NumPy's solver decides interleaved slices in a few steps. A layout that takes more than this counts as shared.
_MAX_WORK = 100_000


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _dimensions(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride, size) of each dimension that has more than one entry."""
    return [(stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some dimension steps inside the span of the finer ones, as in an expanded or unfolded tensor."""
    span = 1
    for stride, size in sorted(_dimensions(tensor)):
        if stride < span:
            return tensor.numel() > 0
        span += (size - 1) * stride
    return False


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one shape and dtype keep each element at the same address."""
    return a.data_ptr() == b.data_ptr() and _dimensions(a) == _dimensions(b)


def _footprint(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses. It is never read, so they may be a GPU's."""
    dimensions = _dimensions(tensor)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(size for _, size in dimensions),
        "strides": tuple(stride * tensor.itemsize for stride, _ in dimensions),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two non-empty tensors have a byte in common. Two column ranges of one matrix do not."""
    try:
        return bool(np.shares_memory(_footprint(a), _footprint(b), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True

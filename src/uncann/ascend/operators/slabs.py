"""Float32 arithmetic on 16-bit tensors, a slab at a time, so that the widened values never leave the CPU's cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_PER_THREAD = 1 << 16
"""Elements. Three float32 temporaries of this size take 768 KiB, within the 1 MiB of L2 cache of a Xeon core."""


def slabs(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views that cover the tensors, in whole rows. A GPU gets the tensors as they are.

    All have the rank of the first and, but for the last dimension, its sizes. A size of 1 is broadcast, and not cut.
    """
    if tensors[0].is_cpu:
        yield from _cut(tensors, 0, _PER_THREAD * torch.get_num_threads())
    else:
        yield tensors


def _cut(tensors: Sequence[Tensor], dim: int, limit: int) -> Iterator[Sequence[Tensor]]:
    model = tensors[0]
    if model.numel() <= limit or dim == model.ndim - 1:
        yield tensors
        return
    size = model.shape[dim]
    step = max(limit * size // model.numel(), 1)
    count = -(-size // step)
    for parts in zip(*(t.split(step, dim) if t.shape[dim] > 1 else [t] * count for t in tensors), strict=True):
        yield from _cut(parts, dim + 1, limit)


def widened(tensor: Tensor) -> Tensor:
    """A contiguous float32 copy, which may be overwritten."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

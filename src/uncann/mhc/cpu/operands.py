"""How mHC's tensors reach a kernel: as they are where it can address them, and otherwise through a contiguous copy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.mhc import shapes
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.job import Absent, Fixed
from uncann.runtime.cpu.pointer import Ptr, seek
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run

MAX_STREAMS = 8
MAX_MATRIX = MAX_STREAMS * MAX_STREAMS
MAX_LOGITS = MAX_MATRIX + 2 * MAX_STREAMS
assert MAX_STREAMS == shapes.MAX_STREAMS, "the kernels' scratch is sized by a constant that the cache's key covers"


class Streams(NamedTuple):
    """`[..., n, D]`: the first stream's rows, one for each token, and the distance from a stream to the next."""

    first: Ptr
    step: int


@inline
def at_token(x: Streams, token: int, column: int) -> Streams:
    return Streams(seek(x.first, token, column), x.step)


@inline
def stream(x: Streams, index: int) -> Ptr:
    return seek(x.first, 0, index * x.step)


def as_streams(x: Tensor | None, dtype: torch.dtype | None = None) -> Streams:
    """A kernel's argument. Without `x`, it is absent, and of this dtype."""
    return Streams(Absent(dtype or torch.float32), 0) if x is None else Streams(x.select(-2, 0), x.stride(-2))


def or_absent(tensor: Tensor | None) -> Tensor | Absent:
    return Absent() if tensor is None else tensor


def stream_count(n: int) -> Fixed | int:
    """Four streams get kernels of their own, with the loops over streams unrolled. All other counts share one."""
    return Fixed(n) if n == 4 else n


class Need(NamedTuple):
    """A tensor, and what to copy it to if the kernel cannot take it as it is."""

    tensor: Tensor | None
    copy_as: torch.dtype | None = None


def rows(x: Tensor | None) -> Need:
    return Need(x) if x is None or row_stride(x) is not None else Need(x, x.dtype)


def streams(x: Tensor | None) -> Need:
    return Need(x) if x is None or row_stride(x.select(-2, 0)) is not None else Need(x, x.dtype)


def dense(x: Tensor | None) -> Need:
    """Contiguous float32, which a kernel indexes as flat."""
    return Need(x) if x is None or (x.dtype == torch.float32 and x.is_contiguous()) else Need(x, torch.float32)


def staged(prepare: Callable[..., Run], inputs: Sequence[Need], outputs: Sequence[Need]) -> Run:
    """`prepare(*tensors)`, which sees only tensors that meet their needs."""
    needs = [*inputs, *outputs]
    kernel = prepare(
        *(torch.empty(t.shape, dtype=dtype, device="meta") if t is not None and dtype else t for t, dtype in needs)
    )
    allocators = [dtype and pages.allocator(tuple(t.shape), dtype) for t, dtype in needs if t is not None]
    if not any(allocators):
        return kernel
    read = sum(need.tensor is not None for need in inputs)

    @torch.no_grad()
    def run(*tensors: Tensor) -> None:
        copies = {index: allocate() for index, allocate in enumerate(allocators) if allocate}
        for index, copy in copies.items():
            if index < read:
                copy.copy_(tensors[index])
        kernel(*(copies.get(index, tensor) for index, tensor in enumerate(tensors)))
        for index, copy in copies.items():
            if index >= read:
                tensors[index].copy_(copy)

    return run

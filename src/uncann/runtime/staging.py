"""Allocation on any device, and contiguous stand-ins for the tensors that a kernel cannot address."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.runtime.cpu import pages
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    if device.type == "cpu":
        return pages.allocator(tuple(shape), dtype)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)


class Need(NamedTuple):
    """A tensor, and what to copy it to if the kernel cannot take it as it is."""

    tensor: Tensor | None
    copy_as: torch.dtype | None = None


def rows(x: Tensor | None) -> Need:
    """The need for contiguous rows that are evenly spaced."""
    return Need(x) if x is None or row_stride(x) is not None else Need(x, x.dtype)


def streams(x: Tensor | None) -> Need:
    """The need for `rows` at each index of the last dimension but one."""
    return Need(x) if x is None or row_stride(x.select(-2, 0)) is not None else Need(x, x.dtype)


def contiguous(x: Tensor | None) -> Need:
    return Need(x) if x is None or x.is_contiguous() else Need(x, x.dtype)


def dense(x: Tensor | None) -> Need:
    """The need for contiguous float32."""
    return contiguous(x) if x is None or x.dtype == torch.float32 else Need(x, torch.float32)


def staged(prepare: Callable[..., Run], inputs: Sequence[Need], outputs: Sequence[Need]) -> Run:
    """`prepare(*tensors)`, for a kernel that sees only tensors that meet their needs. Others go through copies."""
    needs = [*inputs, *outputs]
    kernel = prepare(
        *(torch.empty(t.shape, dtype=dtype, device="meta") if t is not None and dtype else t for t, dtype in needs)
    )
    device = next(t.device for t, _ in inputs if t is not None)
    allocators = [dtype and allocator(t.shape, dtype, device) for t, dtype in needs if t is not None]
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

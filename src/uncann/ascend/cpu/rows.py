"""Launching a kernel on matrices of contiguous rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.runtime.cpu import job, pages
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.slabs import row_stride


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if row_stride(tensor) is None else tensor


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return pages.allocator(tuple(shape), dtype)()


def launch(kernel: Kernel, items: int, *arguments: Any, **costs: int) -> None:
    """`costs` are those of `Kernel.prepare`."""
    tensors = [value for value in job.flatten(arguments) if isinstance(value, Tensor)]
    kernel.prepare(items, *arguments, **costs)(*tensors)

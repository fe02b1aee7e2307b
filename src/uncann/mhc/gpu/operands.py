"""Streams, as the kernels address them."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.gpu.tiles import Matrix, Scalar

Streams: TypeAlias = tl.tuple
"""A pointer, the distance between tokens, and the distance between streams."""


def as_streams(x: Tensor | None) -> tuple[Tensor, int | None, int] | None:
    if x is None:
        return None
    n, width = x.shape[-2:]
    return (x, n * width, width) if x.is_contiguous() else (x, row_stride(x.select(-2, 0)), x.stride(-2))


@triton.jit
def stream(x: Streams, index: Scalar) -> Matrix:
    return x[0] + tl.cast(index, tl.int64) * x[2], x[1]

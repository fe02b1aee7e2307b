"""How mHC's Triton kernels address the streams."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.gpu.floats import Tile, widen
from uncann.runtime.gpu.tiles import Matrix, Scalar

Streams: TypeAlias = tl.tuple
"""A pointer, the distance between tokens, and the distance between streams."""

AS_USUAL, LAST_USE = tl.constexpr(""), tl.constexpr("evict_first")
"""The caches' policies for what a kernel reads or writes."""


def as_streams(x: Tensor | None) -> tuple[Tensor, int | None, int] | None:
    """Describe `x` as a kernel's `Streams`."""
    if x is None:
        return None
    n, width = x.shape[-2:]
    return (x, n * width, width) if x.is_contiguous() else (x, row_stride(x.select(-2, 0)), x.stride(-2))


@triton.jit
def stream(x: Streams, index: Scalar) -> Matrix:
    return x[0] + tl.cast(index, tl.int64) * x[2], x[1]


@triton.jit
def load_streams(
    x: Streams, token: Tile, column: Tile, mask: Tile, N: tl.constexpr, EVICTION: tl.constexpr = AS_USUAL
) -> tl.tuple:
    """Load a tile of each stream, as float32."""
    tiles = ()
    for i in tl.static_range(N):
        at = stream(x, i)[0] + token * x[1] + column
        tiles += (widen(tl.load(at, mask, other=0.0, eviction_policy=EVICTION)),)  # type: ignore[assignment]
    return tiles

"""The rotation of a block in Triton, which the quantiser inlines, and `mx_rotate`."""

import triton
import triton.language as tl
from torch import Tensor

from uncann.mx import formats
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile, bits_of, float_of
from uncann.runtime.gpu.launch import Streaming, matrix
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, load, locate, rows_from, store

_GAIN = tl.constexpr(formats.ROTATION_GAIN)
_SETTINGS = Settings("rotate", Streaming(4096), Streaming(2048), Streaming(8192, warps=8))


@triton.jit
def _butterflies(v: Tile, DISTANCE: tl.constexpr) -> Tile:
    """(a, b) becomes (a + b, a - b), for values DISTANCE apart along the rows.

    A partner's bits are the pair's sum as integers, less one's own. Unlike a split and a join, a sum leaves every value
    in its thread: it is free within one, and a single shuffle between two.
    """
    pairs = tl.reshape(v, v.shape[0] * v.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    partner = float_of(tl.sum(bits_of(pairs), 1, keep_dims=True) - bits_of(pairs))
    sign = tl.where(tl.arange(0, 2)[None, :, None] == 0, 1.0, -1.0)
    return tl.reshape(tl.fma(pairs, sign, partner), v.shape[0], v.shape[1])  # the product is exact


@triton.jit
def rotate_rows(v: Tile) -> Tile:
    """Rotate the blocks that lie along a tile's rows."""
    for stage in tl.static_range(5):
        v = _butterflies(v, 1 << stage)
    return v * _GAIN


@triton.jit
def _rotate(x: Matrix, y: Matrix, rows: Scalar, width: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    band, start = locate(width, COLUMNS)
    row, column = rows_from(band * ROWS, ROWS), columns_from(start, COLUMNS)
    mask = (row < rows) & (column < width)
    store(y, row, column, mask, rotate_rows(load(x, row, column, mask)))


def mx_rotate(x: Tensor, y: Tensor) -> Run:
    schedule = Schedule(x)
    (x,), (y,) = schedule.reads(staging.rows(x)), schedule.writes(staging.rows(y))
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    tiling = schedule.flat_tiling(_SETTINGS, rows, width, x.dtype)
    schedule.launch(_rotate, tiling.tiles(rows, width), tiling, x=matrix(x), y=matrix(y), rows=rows, width=width)
    return schedule.finish()

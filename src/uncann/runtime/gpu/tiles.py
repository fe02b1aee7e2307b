"""Tiles of a matrix: where they lie, loading and storing them as float32, and sums in a fixed order."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import triton
import triton.language as tl

from uncann.runtime.gpu.floats import Tile, narrow, widen
from uncann.runtime.gpu.launch import INTERPRETED

Matrix: TypeAlias = tl.tuple
"""A pointer and the distance between its rows, which are contiguous. One that is optional may be None."""

Ptr: TypeAlias = tl.tensor
"""A pointer to contiguous elements."""

Scalar: TypeAlias = tl.tensor
"""A number. An integer argument that is 1 arrives as a constant, and so has no methods."""


def _interpreted_span(start: Scalar, stop: Scalar, step: Scalar, **_hints: Any) -> Iterator[Scalar]:
    while start < stop:
        yield start
        start = start + step


span: Any = _interpreted_span if INTERPRETED else tl.range
"""`tl.range`, which loads `num_stages - 1` iterations ahead. The interpreter's own takes only constant bounds."""


@triton.jit
def program() -> Scalar:
    """This program's index. It has 64 bits, and so has every offset that is made from it."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def rows_from(start: Scalar, ROWS: tl.constexpr) -> Tile:
    return start + tl.arange(0, ROWS)[:, None]


@triton.jit
def columns_from(start: Scalar, COLUMNS: tl.constexpr) -> Tile:
    return start + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def count_tiles(length: Scalar, SIZE: tl.constexpr) -> Scalar:
    """`tl.cdiv` would overflow just below 2^31."""
    return (length - 1) // SIZE + 1


@triton.jit
def locate(width: Scalar, COLUMNS: tl.constexpr) -> tuple[Scalar, Scalar]:
    """This program's row of tiles, and its first column."""
    across = tl.cast(count_tiles(width, COLUMNS), tl.int32)  # a division in 64 bits is a subroutine
    return (tl.program_id(0) // across).to(tl.int64), (tl.program_id(0) % across).to(tl.int64) * COLUMNS


@triton.jit
def load_raw(x: Matrix, row: Tile, column: Tile, mask: Tile) -> Tile:
    return tl.load(x[0] + row * x[1] + column, mask, other=0.0)


@triton.jit
def load(x: Matrix, row: Tile, column: Tile, mask: Tile) -> Tile:
    """Zeros where there is no `mask`."""
    return widen(load_raw(x, row, column, mask))


@triton.jit
def load_flat(x: Ptr, index: Tile, mask: Tile) -> Tile:
    return widen(tl.load(x + index, mask, other=0.0))


@triton.jit
def store(x: Matrix, row: Tile, column: Tile, mask: Tile, v: Tile) -> None:
    tl.store(x[0] + row * x[1] + column, narrow(v, x[0].dtype.element_ty), mask)


@triton.jit
def unzip(v: Tile) -> tuple[Tile, Tile]:
    """`tl.split` for integers. It costs nothing where a thread holds both, and a shuffle where two lanes do.

    After unaligned loads they do, and Triton 3.6 would split by handing every thread half the tile. That can take it
    minutes to compile.
    """
    second = tl.arange(0, 2) == 1
    return tl.sum(tl.where(second, 0, v), -1), tl.sum(tl.where(second, v, 0), -1)


# The order of `tl.sum` follows the layout that the compiler picks, which follows the pointers' alignment. A sum of two
# has no order. So these give the same bits for any strides, on any GPU and in the interpreter.


@triton.jit
def add_halves(v: Tile, LEFT: tl.constexpr) -> Tile:
    """Add each row's second half to its first, until at most LEFT columns remain."""
    for _ in tl.static_range(16):
        if v.shape[1] > LEFT:
            v = tl.sum(tl.reshape(v, v.shape[0], 2, v.shape[1] // 2), 1)
    return v


@triton.jit
def add_neighbours(v: Tile, LEFT: tl.constexpr) -> Tile:
    """Add each row's neighbours, level by level, until at most LEFT columns remain."""
    for _ in tl.static_range(16):
        if v.shape[1] > LEFT:
            v = tl.sum(tl.reshape(v, v.shape[0], v.shape[1] // 2, 2), 2)
    return v


@triton.jit
def add_across_warps(v: Tile) -> Tile:
    """`add_neighbours(v, 1)`, with one barrier for a single row, where each level between warps would take three.

    A split makes Triton hand every warp all of the last 64 sums, two to a thread. Shuffles do the rest.
    """
    if v.shape[0] == 1 and v.shape[1] >= 64:
        even, odd = tl.split(tl.reshape(add_neighbours(v, 64), 1, 32, 2))
        v = even + odd
    return add_neighbours(v, 1)


@triton.jit
def row_sums(v: Tile) -> Tile:
    """`[rows, 1]`. Both the halves of a long row and the nearest neighbours lie within one thread."""
    return add_neighbours(add_halves(v, 2048), 1)

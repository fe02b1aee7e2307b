"""`mx_quantize` and `mx_dequantize` in Triton, with blocks along the rows of a matrix or down its columns."""

import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mx import formats
from uncann.mx.gpu.codec import (
    BLOCK,
    decode,
    load_codes,
    make_codec,
    quantize_blocks,
    quantize_rows,
    scale_columns,
    store_codes,
)
from uncann.mx.gpu.rotate import mx_rotate
from uncann.mx.rotate import on_rotated
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile
from uncann.runtime.gpu.launch import Tiling, architecture, flat_tiling, launch, matrix, power_of_two, prepared
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, count_tiles, load, locate, rows_from


@triton.jit
def _rows_of(band: Scalar, length: Scalar, DOWN: tl.constexpr, ROWS: tl.constexpr) -> tuple[Tile, Tile]:
    """A band's rows, and which of them exist. DOWN the columns it is one block, and every `length` rows start anew."""
    if DOWN:
        blocks = count_tiles(length, BLOCK)
        within = rows_from(band % blocks * BLOCK, BLOCK)
        row = band // blocks * length + within
    else:
        within = rows_from(band * ROWS, ROWS)
        row = within
    return row, within < length


@triton.jit(do_not_specialize=["mode"])
def _quantize(
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
    length: Scalar,
    width: Scalar,
    mode: Scalar,
    CODEC: tl.constexpr,
    DOWN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band, start = locate(width, COLUMNS)
    row, inside = _rows_of(band, length, DOWN, ROWS)
    column = columns_from(start, COLUMNS)
    v = load(x, row, column, inside & (column < width))
    if DOWN:
        q, b = quantize_blocks(v, 0, mode, x[0].dtype.element_ty, CODEC)
        store_codes(codes, row, inside, start, width, q, CODEC)
        tl.store(scales[0] + band * scales[1] + column, b, column < width)
    else:
        quantize_rows(v, codes, scales, row, inside, start, width, mode, x[0].dtype.element_ty, CODEC)


@triton.jit
def _dequantize(
    y: Matrix,
    codes: Matrix,
    scales: Matrix,
    length: Scalar,
    width: Scalar,
    code_bytes: Scalar,
    CODEC: tl.constexpr,
    DOWN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`code_bytes`, those of a row, follows from `width`. As an argument, Triton knows what it is a multiple of."""
    band, start = locate(width, COLUMNS)
    row, inside = _rows_of(band, length, DOWN, ROWS)
    column = columns_from(start, COLUMNS)
    q = load_codes(codes, row, inside, start, code_bytes, COLUMNS, CODEC)
    if DOWN:
        v = decode(q, tl.load(scales[0] + band * scales[1] + column, column < width), y[0].dtype.element_ty, CODEC)
    else:
        block, exists = scale_columns(start, width, COLUMNS)
        b = tl.load(scales[0] + row * scales[1] + block, inside & exists)[:, :, None]
        v = decode(tl.reshape(q, ROWS, COLUMNS // BLOCK, BLOCK), b, y[0].dtype.element_ty, CODEC)
        v = tl.reshape(v, ROWS, COLUMNS)
    tl.store(y[0] + row * y[1] + column, v, inside & (column < width))


def _launch(kernel: Any, axis: int, values: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> None:
    tensors, shape = (values, codes, scales), values.shape
    if axis == values.ndim - 1:
        length, width = shape[:-1].numel(), shape[-1]
        tiling = flat_tiling(length, width, architecture(values))
        launch(kernel, tiling.tiles(length, width), tiling, *map(matrix, tensors), length, width, *rest, DOWN=False)
        return
    length, width = shape[axis], shape[axis + 1 :].numel()
    tiling = Tiling(formats.BLOCK, min(max(power_of_two(width), 16), 128 if architecture(values) else 4096), 4)
    matrices = [(tensor, math.prod(tensor.shape[axis + 1 :])) for tensor in tensors]
    launch(
        kernel, shape[:axis].numel() * tiling.tiles(length, width), tiling, *matrices, length, width, *rest, DOWN=True
    )


def mx_quantize(
    x: Tensor, codes: Tensor, scales: Tensor, fmt: str, scale_rule: str, rounding: str, axis: int, rotate: bool = False
) -> Run:
    if rotate and axis % x.ndim != x.ndim - 1:
        return on_rotated(mx_rotate, lambda x: mx_quantize(x, codes, scales, fmt, scale_rule, rounding, axis), x, axis)
    axis = int(axis) % x.ndim
    need = staging.rows if axis == x.ndim - 1 else staging.contiguous
    function = partial(_launch, _quantize, axis)
    return prepared(function, [need(x)], [need(codes), need(scales)], *make_codec(fmt, scale_rule, rounding, rotate))


def mx_dequantize(codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    axis = int(axis) % y.ndim
    need = staging.rows if axis == y.ndim - 1 else staging.contiguous
    code_bytes = codes.shape[min(axis + 1, y.ndim - 1) :].numel()

    def function(codes: Tensor, scales: Tensor, y: Tensor) -> None:
        _launch(_dequantize, axis, y, codes, scales, code_bytes, make_codec(fmt)[1])

    return prepared(function, [need(codes), need(scales)], [need(y)])

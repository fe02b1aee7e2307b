"""`mx_quantize` and `mx_dequantize` in Triton, with blocks along the rows of a matrix or down its columns."""

import math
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
    pack,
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
from uncann.runtime.gpu.launch import Streaming, Tiling, matrix, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, count_tiles, load, locate, rows_from

_CANDIDATES = (Streaming(4096), Streaming(2048), Streaming(8192), Streaming(8192, warps=8))
_QUANTIZE, _DEQUANTIZE = Settings("quantize", *_CANDIDATES), Settings("dequantize", *_CANDIDATES)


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
        store_codes(codes, row, inside, start, width, pack(q, CODEC), CODEC)
        tl.store(scales[0] + band * scales[1] + column, b, column < width)
    else:
        quantize_rows(v, codes, scales, row, inside, start, width, mode, x[0].dtype.element_ty, CODEC, ROUNDED=True)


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


def _launch(
    schedule: Schedule,
    kernel: Any,
    settings: Settings[Streaming],
    fmt: str,
    axis: int,
    tensors: dict[str, Tensor],
    **rest: Any,
) -> None:
    """`tensors` are the kernel's matrices by name, with the floats first."""
    values = next(iter(tensors.values()))
    shape, down = values.shape, axis != values.ndim - 1
    if down:
        count, length, width = shape[:axis].numel(), shape[axis], shape[axis + 1 :].numel()
        tiling = Tiling(formats.BLOCK, min(max(power_of_two(width), 16), 128 if schedule.gpu.architecture else 4096), 4)
    else:
        count, length, width = 1, shape[:-1].numel(), shape[-1]
        tiling = schedule.flat_tiling(settings, length, width, values.dtype, fmt)
    matrices = {name: (t, math.prod(t.shape[axis + 1 :])) if down else matrix(t) for name, t in tensors.items()}
    programs = count * tiling.tiles(length, width)
    schedule.launch(kernel, programs, tiling, **matrices, length=length, width=width, DOWN=down, **rest)


def mx_quantize(
    x: Tensor, codes: Tensor, scales: Tensor, fmt: str, scale_rule: str, rounding: str, axis: int, rotate: bool = False
) -> Run:
    if rotate and axis % x.ndim != x.ndim - 1:
        return on_rotated(mx_rotate, lambda x: mx_quantize(x, codes, scales, fmt, scale_rule, rounding, axis), x, axis)
    axis = int(axis) % x.ndim
    need = staging.rows if axis == x.ndim - 1 else staging.contiguous
    schedule = Schedule(x)
    (x,), (codes, scales) = schedule.reads(need(x)), schedule.writes(need(codes), need(scales))
    mode, codec = make_codec(fmt, scale_rule, rounding, rotate)
    _launch(
        schedule, _quantize, _QUANTIZE, fmt, axis, {"x": x, "codes": codes, "scales": scales}, mode=mode, CODEC=codec
    )
    return schedule.finish()


def mx_dequantize(codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    axis = int(axis) % y.ndim
    need = staging.rows if axis == y.ndim - 1 else staging.contiguous
    schedule = Schedule(codes)
    (codes, scales), (y,) = schedule.reads(need(codes), need(scales)), schedule.writes(need(y))
    tensors, code_bytes = {"y": y, "codes": codes, "scales": scales}, codes.shape[min(axis + 1, y.ndim - 1) :].numel()
    _launch(schedule, _dequantize, _DEQUANTIZE, fmt, axis, tensors, code_bytes=code_bytes, CODEC=make_codec(fmt)[1])
    return schedule.finish()

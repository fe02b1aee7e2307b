"""`mx_linear` in Triton, on the bfloat16 matrix units.

A code times its scale is a bfloat16 value, so the decoded weights lose nothing. They are the left operand, which Hopper
takes from registers, and the tokens the right one, of which it needs only 16. float16 and float32 go in as `pieces`.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.codec import BLOCK, decode, load_codes, make_codec, scale_columns
from uncann.mx.gpu.rotate import mx_rotate
from uncann.mx.linear_slabs import on_decoded_activations
from uncann.mx.rotate import on_rotated
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import NATIVE, Tile, bits_of, high_half
from uncann.runtime.gpu.launch import Tiling, architecture, launch, matrix, power_of_two, prepared
from uncann.runtime.gpu.products import pieces_of, product
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    columns_from,
    load_flat,
    load_raw,
    locate,
    rows_from,
    store,
)


def linear_tiling(tokens: int, itemsize: int, architecture: int) -> tuple[int, Tiling]:
    """The tokens of a program, and the tile of weights that it takes in each step."""
    if not architecture:
        return min(max(power_of_two(tokens), 16), 128), Tiling(128, 512, 4)
    if tokens <= 16:
        return 16, Tiling(64, 256, 4, stages=3)
    return min(power_of_two(tokens), 256 // itemsize), Tiling(128, 64, 8, stages=3)


@triton.jit
def _add_products(
    total: Tile,
    codes: Matrix,
    b: Tile,
    v: Tile,
    row: Tile,
    inside: Tile,
    start: Scalar,
    length: Scalar,
    CODEC: tl.constexpr,
    FMT: tl.constexpr,
) -> Tile:
    ROWS: tl.constexpr = b.shape[0]
    COLUMNS: tl.constexpr = v.shape[0]
    if NATIVE and FMT != "e1m2" and v.dtype == tl.bfloat16:
        # Triton decodes these formats two at a time, and straight into the matrix units' layout.
        column = columns_from(start // (8 // CODEC.bits), COLUMNS * CODEC.bits // 8)
        total = tl.dot_scaled(load_raw(codes, row, column, inside & (column < length)), b, FMT, v, None, "bf16", total)
    else:
        q = tl.reshape(load_codes(codes, row, inside, start, length, COLUMNS, CODEC), ROWS, COLUMNS // BLOCK, BLOCK)
        w = tl.reshape(high_half(bits_of(decode(q, b[:, :, None], tl.float32, CODEC))), ROWS, COLUMNS)
        total += product((w,), pieces_of(v))
    return total


@triton.jit
def _linear(
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
    bias: Ptr,
    y: Matrix,
    tokens: Scalar,
    rows: Scalar,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    FMT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs that read the same weights are neighbours."""
    band, first = locate(tokens, TOKENS)
    row, token = rows_from(band * ROWS, ROWS), columns_from(first, TOKENS)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        down = rows_from(start, COLUMNS)
        block, exists = scale_columns(start, WIDTH, COLUMNS)
        v = load_raw(x, token, down, (token < tokens) & (down < WIDTH))
        b = load_raw(scales, row, block, (row < rows) & exists)
        total = _add_products(total, codes, b, v, row, row < rows, start, WIDTH * CODEC.bits // 8, CODEC, FMT)
    if bias is not None:
        total += load_flat(bias, row, row < rows)
    store(y, token, row, (token < tokens) & (row < rows), total)


def _launch(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, fmt: str) -> None:
    tokens, rows = x.shape[:-1].numel(), len(codes)
    at_once, tiling = linear_tiling(tokens, x.itemsize, architecture(x))
    operands = (matrix(x), matrix(codes), matrix(scales), bias, matrix(y), tokens, rows)
    programs = tiling.tiles(rows, 1) * -(-tokens // at_once)
    launch(_linear, programs, tiling, *operands, x.shape[-1], make_codec(fmt)[1], fmt, at_once)


@partial(on_decoded_activations, torch.bfloat16)
def _prepare(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, fmt: str) -> Run:
    return prepared(_launch, [staging.rows(tensor) for tensor in (x, codes, scales, bias)], [staging.rows(y)], fmt)


def mx_linear(x: Tensor, *operands: Any) -> Run:
    """x is rotated once, in a launch of its own. Within `_linear`, every band of the weight would do that again."""
    *others, rotate = operands
    return on_rotated(mx_rotate, lambda x: _prepare(x, *others), x) if rotate else _prepare(x, *others)

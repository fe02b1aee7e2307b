"""`mx_linear` for many tokens: a float32 matrix product whose packing step decodes.

Tokens lie along the vector lanes and weights are broadcast, so a weight's rows are decoded as they are stored. x is
transposed once, into *panels* of `[width, _PANEL]`, and the sums are transposed back as they are written.

| Held in | For 256 tokens |
|---|---|
| Registers | The sums of `_TILE` rows for one panel |
| First cache level | Those rows' decoded `_CHUNK`: 12 KiB |
| Second | Every panel's chunk, 256 KiB, and the sums of a band of rows, 96 KiB |

The gradient is the same product with the weight *turned*: its columns play the rows, and are transposed as they decode.
"""

import numpy as np
import torch
from torch import Tensor

from uncann.mx.cpu.linear_operands import Decoding, Packed, Shape, code_bytes, decode, from_row, store_sums
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.arrays import Vecs, vectors
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, blockwise, load_weights, zeros
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line, unrolled
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, load, prefetch, seek, stack, store
from uncann.runtime.cpu.shuffles import transpose
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.cpu.vector import Vec, muladd, splat
from uncann.runtime.definition import Run

_PANEL = 2 * REGISTER_LANES
_TILE = 3 * REGISTERS // 8  # the sums take three quarters of the registers
_CHUNK = 256
_BAND_ROWS = 96  # a whole number of tiles, and of blocks of results
_BAND_TOKENS = 256
_DECODED, _SQUARES, _TOTALS = _TILE * _CHUNK, REGISTER_LANES * LANES, _BAND_ROWS * _BAND_TOKENS

LEAST_TOKENS = max(_PANEL // 2, 8) + 1
"""With fewer, a panel would be half empty."""


@Kernel
def _pack(start: int, stop: int, x: Weights, panels: Ptr, shape: Shape) -> None:
    """An item is half a panel. Its missing tokens and its columns up to a whole block are zeros."""
    squares, every = stack("float32", _SQUARES), Block(0, LANES)
    for item in range(start, stop):
        first, half = item * REGISTER_LANES, seek(panels, item >> 1, (item & 1) * REGISTER_LANES)
        for column in range(0, shape.width, LANES):
            for token in range(REGISTER_LANES):
                v = zeros()
                if first + token < shape.tokens:
                    v = load_weights(x, (first + token) * shape.x_stride, block_at(column, shape.width), v)
                seek(squares, 0, token * LANES)[every] = v
            for k in range(0, LANES, REGISTER_LANES):
                transpose(seek(half, 0, (column + k) * _PANEL), _PANEL, seek(squares, 0, k), LANES)


@blockwise
def _decode_row(at: Block, decoded: Ptr, weight: Packed) -> None:
    decoded[Block(at.start, LANES)] = decode(weight, 0, at)


@inline
def _decode_columns(decoded: Ptr, weight: Packed, rows: int, columns: int) -> None:
    """Fill a band's chunk, `[_BAND_ROWS, _CHUNK]`, with this corner of the weight transposed, and zeros around it."""
    keep_out_of_line()
    squares, every = stack("float32", _SQUARES), Block(0, LANES)
    for first in range(0, rows, REGISTER_LANES):
        for column in range(0, _BAND_ROWS, LANES):
            for row in range(first, first + REGISTER_LANES):
                line = seek(squares, 0, (row - first) * LANES)
                if row < rows and column < columns:
                    prefetch(seek(weight.codes, row + _CHUNK, 0), code_bytes(weight.tables, column + LANES - 1), 1)
                    prefetch(seek(weight.scales, row + _CHUNK, 0), column >> 5, 1)
                    line[every] = decode(weight, row, block_at(column, columns))
                else:
                    line[every] = zeros()
            for k in range(0, LANES, REGISTER_LANES):
                transpose(seek(decoded, 0, (column + k) * _CHUNK + first), _CHUNK, seek(squares, 0, k), LANES)


@inline
def _panel_row() -> Vec:
    return splat(0.0, np.float32, _PANEL)


@unrolled(_TILE)
def _step(row: int, sums: Vecs, v: Vec, decoded: Ptr) -> None:
    sums[row] = muladd(v, decoded[row * _CHUNK], sums[row])
    keep_order()


@inline
def _multiply(totals: Ptr, panel: Ptr, decoded: Ptr, size: int) -> None:
    """Add a tile's products over one chunk, of an even `size`, to its totals."""
    keep_out_of_line()
    sums, k = vectors(_panel_row(), _TILE), 0
    for row in range(_TILE):
        sums[row] = _panel_row()
    while k < size:
        _step(sums, load(panel, k * _PANEL, _PANEL, _PANEL), seek(decoded, 0, k))
        _step(sums, load(panel, (k + 1) * _PANEL, _PANEL, _PANEL), seek(decoded, 0, k + 1))
        k += 2
    _add(cached(totals), sums)


@unrolled(_TILE)
def _add(row: int, totals: Ptr, sums: Vecs) -> None:
    store(totals, row * _PANEL, _PANEL, load(totals, row * _PANEL, _PANEL, _PANEL) + sums[row])


@Kernel
def _tiled(
    start: int,
    stop: int,
    tables: Ptr,
    panels: Ptr,
    codes: Ptr,
    scales: Ptr,
    bias: Weights,
    y: Weights,
    totals: Ptr,
    shape: Shape,
    decoding: Decoding,
    turned: int,
) -> None:
    """An item is a band of rows for a band of tokens. Its `totals` are `[panels, _BAND_ROWS, _PANEL]`.

    A turned weight's decoded chunk follows them.
    """
    decoded, squares = stack("float32", _DECODED), stack("float32", _SQUARES)
    bands = (shape.rows + _BAND_ROWS - 1) // _BAND_ROWS
    for item in range(start, stop):
        first_token, first_row = item // bands * _BAND_TOKENS, item % bands * _BAND_ROWS
        tokens, rows = min(shape.tokens - first_token, _BAND_TOKENS), min(shape.rows - first_row, _BAND_ROWS)
        count = (tokens + _PANEL - 1) // _PANEL
        for index in range(0, count * _BAND_ROWS * _PANEL, LANES):
            totals[Block(index, LANES)] = zeros()

        for column in range(0, shape.width, _CHUNK):
            size, chunk = min(shape.width - column, _CHUNK), seek(panels, first_token // _PANEL, column * _PANEL)
            top, left = (column, first_row) if turned else (first_row, column)
            band = Packed(seek(codes, top, code_bytes(tables, left)), seek(scales, top, left >> 5), tables, decoding)
            if turned:
                _decode_columns(seek(totals, 0, _TOTALS), band, size, rows)
            for tile in range(0, rows, _TILE):
                if turned:
                    decoded = seek(totals, 0, _TOTALS + tile * _CHUNK)
                else:
                    for row in range(_TILE):  # rows past the last repeat it
                        source = from_row(band, min(tile + row, rows - 1))
                        _decode_row(size, seek(decoded, 0, row * _CHUNK), source)
                        prefetch(source.codes, code_bytes(tables, _CHUNK), _CHUNK)
                for panel in range(count):
                    sums = seek(totals, 0, (panel * _BAND_ROWS + tile) * _PANEL)
                    _multiply(sums, seek(chunk, panel, 0), decoded, (size + 1) & -2)

        for first in range(0, tokens, REGISTER_LANES):
            sums = seek(totals, 0, first // _PANEL * _BAND_ROWS * _PANEL + first % _PANEL)
            for row in range(0, rows, LANES):
                for k in range(0, LANES, REGISTER_LANES):
                    transpose(seek(squares, 0, k), LANES, seek(sums, 0, (row + k) * _PANEL), _PANEL)
                at = block_at(first_row + row, shape.rows)
                for token in range(min(REGISTER_LANES, tokens - first)):
                    v = squares[Block(token * LANES, LANES)]
                    store_sums(y, (first_token + first + token) * shape.y_stride, at, v, bias, decoding.gain)


def prepare(
    shape: Shape, decoding: Decoding, tables: Tensor, x: Tensor, *operands: Tensor | Absent, turned: bool = False
) -> Run:
    """The operands are codes, scales, bias and y."""
    size = (-(-shape.tokens // _PANEL), -(-shape.width // LANES) * LANES * _PANEL)
    allocate, like = pages.allocator(size, torch.float32), torch.empty(size, dtype=torch.float32, device="meta")
    pack = _pack.prepare(2 * size[0], x, like, shape)
    items, flops = -(-shape.tokens // _BAND_TOKENS) * -(-shape.rows // _BAND_ROWS), 2 * like.numel() * shape.rows
    totals = Scratch(_TOTALS + turned * _BAND_ROWS * _CHUNK)
    multiply = _tiled.prepare(items, tables, like, *operands, totals, shape, decoding, turned, traffic=0, flops=flops)

    def run(x: Tensor, *tensors: Tensor) -> None:
        pack(x, panels := allocate())
        multiply(tables, panels, *tensors)

    return run

"""`mx_linear` for many tokens: a matrix product in panels whose packing step decodes.

Tokens lie along the vector lanes and weights are repeated, so a weight's rows are decoded as they are stored. x is
transposed once, into panels, and the sums are transposed back as they are written.

| Held in | For 256 tokens |
|---|---|
| Registers | The sums of a tile of rows for one panel |
| First cache level | Those rows' decoded chunk: 12 KiB |
| Second | Every panel's chunk, 256 KiB, and the sums of a band of rows, 96 KiB |

The gradient is the same product with the weight transposed, which is done as its columns are decoded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uncann.mx.cpu.linear_bands import BAND_ROWS, SQUARES, TOTALS, begin_band, count_bands, totals_at, write_band
from uncann.mx.cpu.linear_operands import (
    Decoder,
    Fp4,
    Fp4Pairs,
    Fp8,
    Fp8Pairs,
    PackedWeight,
    Shape,
    by_decoder,
    count_codes,
    decode,
    from_row,
    load_factor,
)
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, blockwise, zeros
from uncann.runtime.cpu.inlining import keep_out_of_line
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import as_held, view
from uncann.runtime.cpu.pointer import Ptr, prefetch, retype, seek, stack, store
from uncann.runtime.cpu.products import CHUNK, PANEL, TILE, multiply_panel
from uncann.runtime.cpu.shuffles import transpose
from uncann.runtime.cpu.target import REGISTER_LANES
from uncann.runtime.definition import Run

_DECODED, _PAIRS = TILE * CHUNK, LANES // 2


def _by_word(floats: Callable[..., Any], pairs: Callable[..., Any]) -> Callable[..., Any]:
    return by_decoder({Fp4: floats, Fp8: floats, Fp4Pairs: pairs, Fp8Pairs: pairs})


_as_words = _by_word(lambda decoder, p: p, lambda decoder, p: retype(p, "uint32"))
_per_word = _by_word(lambda decoder: 1, lambda decoder: 2)
# Pairs stay in the order in which they decode, which is x's too. Floats are put in order, as transposing needs.
_store_words = _by_word(
    lambda decoder, words, column, v: store(words, column, LANES, v),
    lambda decoder, words, column, v: store(words, column >> 1, _PAIRS, view(as_held(v), np.float32)),
)


@Kernel
def _pack(start: int, stop: int, x: Weights, panels: Ptr, decoder: Decoder, shape: Shape) -> None:
    """Pack x into panels. An item is half a panel. Its missing tokens and its columns up to a whole block are zeros."""
    squares, nothing = stack("float32", SQUARES), stack("uint8", LANES)
    nothing[0], words = 0, LANES // _per_word(decoder)
    template = decode(PackedWeight(nothing, nothing, decoder), 0, Block(0, 0))
    for item in range(start, stop):
        first, half = item * REGISTER_LANES, seek(panels, item >> 1, (item & 1) * REGISTER_LANES)
        for column in range(0, shape.width, LANES):
            for token in range(REGISTER_LANES):
                line = seek(squares, 0, token * LANES)
                if first + token < shape.tokens:
                    v = load_factor(x, (first + token) * shape.x_stride, block_at(column, shape.width), template)
                    _store_words(decoder, line, 0, v)
                else:
                    line[Block(0, LANES)] = zeros()
            for k in range(0, words, REGISTER_LANES):
                transpose(seek(half, 0, ((column >> 5) * words + k) * PANEL), PANEL, seek(squares, 0, k), LANES)


@blockwise
def _decode_row(at: Block, decoded: Ptr, weight: PackedWeight) -> None:
    _store_words(weight.decoder, decoded, at.start, decode(weight, 0, at))


def _decode_columns(decoder: Decoder, decoded: Ptr, weight: PackedWeight, rows: int, columns: int) -> None:
    """Fill a band's chunk, `[BAND_ROWS, CHUNK]`, with this corner of the weight transposed, and zeros around it."""
    keep_out_of_line()
    squares, every = stack("float32", SQUARES), Block(0, LANES)
    for first in range(0, rows, REGISTER_LANES):
        for column in range(0, BAND_ROWS, LANES):
            for row in range(first, first + REGISTER_LANES):
                line = seek(squares, 0, (row - first) * LANES)
                if row < rows and column < columns:
                    prefetch(seek(weight.codes, row + CHUNK, 0), count_codes(decoder, column + LANES - 1), 1)
                    prefetch(seek(weight.scales, row + CHUNK, 0), column >> 5, 1)
                    line[every] = decode(weight, row, block_at(column, columns))
                else:
                    line[every] = zeros()
            for k in range(0, LANES, REGISTER_LANES):
                transpose(seek(decoded, 0, (column + k) * CHUNK + first), CHUNK, seek(squares, 0, k), LANES)


# Pairs are never transposed.
_decode_transposed = _by_word(_decode_columns, lambda decoder, decoded, weight, rows, columns: None)


@Kernel
def _tiled(
    start: int,
    stop: int,
    decoder: Decoder,
    panels: Ptr,
    codes: Ptr,
    scales: Ptr,
    bias: Weights,
    y: Weights,
    totals: Ptr,
    shape: Shape,
    transposed: int,
) -> None:
    """Multiply the panels by the weight. An item is a band. A transposed weight's decoded chunk follows its totals."""
    decoded, per_word = stack("float32", _DECODED), _per_word(decoder)
    step = CHUNK * per_word
    for item in range(start, stop):
        band = begin_band(item, shape, totals)
        for column in range(0, shape.width, step):
            size, chunk = min(shape.width - column, step), seek(panels, 0, column // per_word * PANEL)
            words = (size + 1) & -2 if per_word == 1 else ((size + LANES - 1) & -LANES) >> 1
            top, left = (column, band.first_row) if transposed else (band.first_row, column)
            weight = PackedWeight(seek(codes, top, count_codes(decoder, left)), seek(scales, top, left >> 5), decoder)
            if transposed:
                _decode_transposed(decoder, seek(totals, 0, TOTALS), weight, size, band.rows)
            for tile in range(0, band.rows, TILE):
                if transposed:
                    decoded = seek(totals, 0, TOTALS + tile * CHUNK)
                else:
                    for row in range(TILE):  # rows past the last repeat it
                        source = from_row(weight, min(tile + row, band.rows - 1))
                        _decode_row(size, seek(decoded, 0, row * CHUNK), source)
                        for ahead in range(step, 2 * step, CHUNK):
                            prefetch(source.codes, count_codes(decoder, ahead), CHUNK)
                        prefetch(source.scales, 2 * step >> 5, 1)
                for token in range(0, band.tokens, PANEL):
                    sums, panel = totals_at(totals, token, tile), seek(chunk, (band.first_token + token) // PANEL, 0)
                    multiply_panel(sums, panel, _as_words(decoder, decoded), words, band.tokens - token)
        write_band(band, shape, totals, y, bias, decoder.gain)


def prepare(shape: Shape, decoder: Decoder, x: Tensor, *operands: Tensor | Absent, transposed: bool = False) -> Run:
    """Prepare the packing and the product. The operands are codes, scales, bias and y."""
    words = _PAIRS if isinstance(decoder, Fp4Pairs | Fp8Pairs) else LANES
    size = (-(-shape.tokens // PANEL), -(-shape.width // LANES) * words * PANEL)
    allocate, like = pages.allocator(size, torch.float32), torch.empty(size, dtype=torch.float32, device="meta")
    pack, tables = _pack.prepare(2 * size[0], x, like, decoder, shape), decoder.tables
    totals, flops = Scratch(TOTALS + (BAND_ROWS * CHUNK if transposed else 0)), 2 * like.numel() * shape.rows
    multiply = _tiled.prepare(
        count_bands(shape), decoder, like, *operands, totals, shape, transposed, traffic=0, flops=flops
    )

    def run(x: Tensor, *tensors: Tensor) -> None:
        pack(x, panels := allocate(), tables)
        multiply(tables, panels, *tensors)

    return run

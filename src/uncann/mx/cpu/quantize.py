"""`mx_quantize` on the CPU."""

import numpy as np
from torch import Tensor

from uncann.mx.cpu.axis import along_axis, locate_rows
from uncann.mx.cpu.codec import Codec, make_codec, seek_codes, store_codes
from uncann.mx.cpu.encode import (
    choose_scales,
    encode_exact,
    encode_fp4,
    encode_fp8,
    load_keys,
    magnitude_bits,
    needs_exact,
)
from uncann.mx.cpu.rotate import mx_rotate
from uncann.mx.cpu.tile import quantize_tile
from uncann.mx.rotate import on_rotated
from uncann.runtime.cpu.blocks import LANES, Block, block_at, blockwise, zeros
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import any_set, cast
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, retype, seek, stack
from uncann.runtime.cpu.tiles import TILE, locate_tile
from uncann.runtime.cpu.vector import maximum
from uncann.runtime.definition import Run


@Kernel
def _rows(start: int, stop: int, x: Ptr, codes: Ptr, scales: Ptr, width: int, codec: Codec) -> None:
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        next_row, next_column, _ = locate_tile(item + 2, width)
        quantize_tile(seek(x, row, column), size, codes, scales, row, column, codec, seek(x, next_row, next_column))


@blockwise
def _raise_maxima(at: Block, x: Ptr, maxima: Ptr) -> None:
    bits, mask = magnitude_bits(x)
    prefetch(seek(x, 2, 0), at.start, LANES)
    retype(maxima, bits)[at] = maximum(retype(maxima, bits)[at], bits[at] & mask)


@blockwise
def _encode_across(at: Block, x: Ptr, scales: Ptr, offsets: Ptr, limits: Ptr, codes: Ptr, codec: Codec) -> None:
    keys = load_keys(x, at)
    # Even a zero needs the exact path under the scale 255, and the NaN that set that scale lies in another row.
    if any_set(needs_exact(keys, limits[at]) | (limits[at] >> 15)):
        encoded = encode_exact(x, at, cast(scales[at], np.int32), codec)
    elif codec.bits == 8:
        encoded = encode_fp8(x, keys, offsets[at], codec)
    else:
        encoded = encode_fp4(x, keys, offsets[at], codec)
    store_codes(codes, at, encoded, codec)


@Kernel
def _columns(start: int, stop: int, x: Ptr, codes: Ptr, scales: Ptr, length: int, width: int, codec: Codec) -> None:
    """Quantise down the columns.

    Each lane follows a block of its own down the rows, so nothing is reduced across lanes.
    """
    maxima, offsets, limits = stack(x, TILE), stack("uint16", TILE), stack("uint16", TILE)
    for item in range(start, stop):
        scale_row, column, size = locate_tile(item, width)
        first, count = locate_rows(scale_row, length)
        tile_scales = cached(seek(scales, scale_row, column))

        for lane in range(0, size, LANES):
            maxima[Block(lane, LANES)] = zeros()
        for row in range(first, first + count):
            _raise_maxima(size, seek(x, row, column), maxima)
        for lane in range(0, size, LANES):
            whole = Block(lane, LANES)
            tile_scales[block_at(lane, size)], offsets[whole], limits[whole] = choose_scales(x, maxima[whole], codec)
        for row in range(first, first + count):
            target = seek_codes(codes, row, column, codec)
            _encode_across(size, seek(x, row, column), tile_scales, offsets, limits, target, codec)


def mx_quantize(
    x: Tensor, codes: Tensor, scales: Tensor, fmt: str, scale_rule: str, rounding: str, axis: int, rotate: bool = False
) -> Run:
    if rotate and axis % x.ndim != x.ndim - 1:
        return on_rotated(mx_rotate, lambda x: mx_quantize(x, codes, scales, fmt, scale_rule, rounding, axis), x, axis)
    codec = make_codec(fmt, scale_rule, rounding, rotate)
    return along_axis(_rows.prepare, _columns.prepare, x, codes, scales, axis, codec, encode=True)

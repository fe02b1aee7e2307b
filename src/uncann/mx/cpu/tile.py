"""Quantising a *tile*: up to 32 consecutive blocks of one row, whose scales fill one vector.

A fused kernel computes a tile into scratch in the input's dtype, where it stays in the first cache level, and hands it
to `quantize_tile`. That rounds twice, as the vendor does, and gives the bytes of the separate operators.
"""

import numpy as np

from uncann.mx.cpu.codec import Codec, seek_codes, store_codes, store_nibbles
from uncann.mx.cpu.encode import choose_scales, doubts, encode_exact, encode_fp4, encode_fp8, magnitude_bits
from uncann.runtime.cpu.blocks import LANES, Block, block_at, blockwise, fold, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import any_set, reduce_max
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, retype, seek, stack
from uncann.runtime.cpu.vector import Vec, splat

TILE = LANES * LANES


@blockwise
def _find_maxima(at: Block, x: Ptr, maxima: Ptr) -> None:
    bits, mask = magnitude_bits(x)
    retype(maxima, bits)[at.start >> 5] = reduce_max(bits[at] & mask)


@fold
def _encode_fp8(
    at: Block, doubt: Vec, x: Ptr, offsets: Ptr, limits: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr
) -> Vec:
    prefetch(upcoming, at.start, LANES)
    doubt |= doubts(x, at, limits[at.start >> 5])
    codes[at] = encode_fp8(x, at, offsets[at.start >> 5], codec)
    return doubt


@blockwise
def _encode_fp4(at: Block, x: Ptr, offsets: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr) -> None:
    prefetch(upcoming, at.start, LANES)
    store_nibbles(codes, at, encode_fp4(x, at, offsets[at.start >> 5], codec))


@inline
def _redo_exactly(size: int, x: Ptr, scales: Ptr, limits: Ptr, codes: Ptr, codec: Codec) -> None:
    keep_out_of_line()
    for start in range(0, size, LANES):
        at = block_at(start, size)
        if any_set(doubts(x, at, limits[start >> 5])):
            store_codes(codes, at, encode_exact(x, at, splat(scales[start >> 5], np.int32, LANES), codec), codec)


@inline
def quantize_tile(
    x: Ptr, size: int, codes: Ptr, scales: Ptr, row: int, column: int, codec: Codec, upcoming: Ptr
) -> None:
    """Quantise `size` values at `x` into this row and column of the output, and prefetch as many `upcoming`."""
    maxima, offsets, limits = stack(x, LANES), stack("uint16", LANES), stack("uint16", LANES)
    codes, scales = seek_codes(codes, row, column, codec), cached(seek(scales, row, column >> 5))
    every, used = Block(0, LANES), Block(0, (size + LANES - 1) >> 5)

    maxima[every] = zeros()
    _find_maxima(size, x, maxima)
    scales[used], offsets[every], limits[every] = choose_scales(x, maxima[every], codec)
    if codec.bits == 8:
        doubt = _encode_fp8(size, splat(0, np.uint16, LANES), x, offsets, limits, codes, codec, upcoming)
    else:
        _encode_fp4(size, x, offsets, codes, codec, upcoming)
        doubt = limits[every]  # all or nothing, for FP4
    if any_set(doubt):
        _redo_exactly(size, x, scales, limits, codes, codec)

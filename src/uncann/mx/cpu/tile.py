"""Quantising a *tile*: up to 32 consecutive blocks of one row, whose scales fill one vector.

A fused kernel computes a tile into scratch in the input's dtype, where it stays in the first cache level, and hands it
to `quantize_tile`. That rounds twice, as the vendor does, and gives the bytes of the separate operators.
"""

import numpy as np

from uncann.mx.cpu.codec import Codec, seek_codes, store_codes, store_nibbles
from uncann.mx.cpu.encode import choose_scales, doubts, encode_exact, encode_fp4, encode_fp8, load_keys, magnitude_bits
from uncann.runtime.cpu.blocks import LANES, Block, block_at, blockwise, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import any_set, concatenate, reduce_max
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, retype, seek, stack, store
from uncann.runtime.cpu.shuffles import row_maxima
from uncann.runtime.cpu.target import BYTE_LANES
from uncann.runtime.cpu.vector import Vec, splat

TILE = LANES * LANES


@blockwise
def _find_maxima(at: Block, x: Ptr, maxima: Ptr) -> None:
    bits, mask = magnitude_bits(x)
    retype(maxima, bits)[at.start >> 5] = reduce_max(bits[at] & mask)


@inline
def _load_block(x: Ptr, at: Block, offsets: Ptr, limits: Ptr) -> tuple[Vec, Vec, Vec]:
    """The keys, and each one's offset and limit."""
    block = at.start >> 5
    return load_keys(x, at), splat(offsets[block], np.uint16, LANES), splat(limits[block], np.uint16, LANES)


@inline
def _load_two_blocks(x: Ptr, at: Block, offsets: Ptr, limits: Ptr) -> tuple[Vec, Vec, Vec]:
    a = _load_block(x, Block(at.start, LANES), offsets, limits)
    b = _load_block(x, Block(at.start + LANES, LANES), offsets, limits)
    return concatenate(a[0], b[0]), concatenate(a[1], b[1]), concatenate(a[2], b[2])


# Codes are bytes, so with AVX-512 it takes two blocks to fill a register.
_SPAN, _load_span = (2 * LANES, _load_two_blocks) if BYTE_LANES > LANES else (LANES, _load_block)


@inline
def _encode(size: int, x: Ptr, offsets: Ptr, limits: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr) -> bool:
    """Returns whether any code is in doubt."""
    keep_out_of_line()
    start, doubt = 0, splat(0, np.uint16, _SPAN)
    while codec.bits == 8 and start < size & -_SPAN:
        prefetch(upcoming, start, _SPAN)
        keys, offset, limit = _load_span(x, Block(start, _SPAN), offsets, limits)
        doubt |= doubts(keys, limit)
        store(codes, start, _SPAN, encode_fp8(x, keys, offset, codec))
        start += _SPAN
    while codec.bits == 4 and start < size & -_SPAN:
        prefetch(upcoming, start, _SPAN)
        keys, offset, _ = _load_span(x, Block(start, _SPAN), offsets, limits)
        store_nibbles(codes, Block(start, _SPAN), encode_fp4(x, keys, offset, codec))
        start += _SPAN
    in_doubt = any_set(doubt) if codec.bits == 8 else any_set(limits[Block(0, LANES)])  # all or nothing, for FP4
    for first in range(start, size, LANES):
        at = block_at(first, size)
        last, its_offset, its_limit = _load_block(x, at, offsets, limits)
        in_doubt |= any_set(doubts(last, its_limit))
        if codec.bits == 8:
            codes[at] = encode_fp8(x, last, its_offset, codec)
        else:
            store_nibbles(codes, at, encode_fp4(x, last, its_offset, codec))
    return in_doubt


@inline
def _redo_exactly(size: int, x: Ptr, scales: Ptr, limits: Ptr, codes: Ptr, codec: Codec) -> None:
    keep_out_of_line()
    for start in range(0, size, LANES):
        at = block_at(start, size)
        if any_set(doubts(load_keys(x, at), limits[start >> 5])):
            store_codes(codes, at, encode_exact(x, at, splat(scales[start >> 5], np.int32, LANES), codec), codec)


@inline
def quantize_tile(
    x: Ptr, size: int, codes: Ptr, scales: Ptr, row: int, column: int, codec: Codec, upcoming: Ptr
) -> None:
    """Quantise `size` values at `x` into this row and column of the output, and prefetch as many `upcoming`."""
    maxima, offsets, limits = stack(x, LANES), stack("uint16", LANES), stack("uint16", LANES)
    codes, scales = seek_codes(codes, row, column, codec), cached(seek(scales, row, column >> 5))
    every, used = Block(0, LANES), Block(0, (size + LANES - 1) >> 5)

    if size == TILE:
        bits, mask = magnitude_bits(x)
        retype(maxima, bits)[every] = row_maxima(bits, mask)
    else:
        maxima[every] = zeros()
        _find_maxima(size, x, maxima)
    scales[used], offsets[every], limits[every] = choose_scales(x, maxima[every], codec)
    if _encode(size, x, offsets, limits, codes, codec, upcoming):
        _redo_exactly(size, x, scales, limits, codes, codec)

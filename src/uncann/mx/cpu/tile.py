"""Quantising a *tile*: up to 32 consecutive blocks of one row, whose scales fill one vector.

A fused kernel computes a tile into scratch in the input's dtype, where it stays in the first cache level, and hands it
to `quantize_tile`. That rounds twice, as the vendor does, and gives the bytes of the separate operators.
"""

import numpy as np

from uncann.mx.cpu.codec import Codec, seek_codes, store_codes, store_nibbles
from uncann.mx.cpu.encode import (
    choose_scales,
    encode_exact,
    encode_fp4,
    encode_fp8,
    load_keys,
    magnitude_bits,
    needs_exact,
)
from uncann.mx.cpu.rotate import rotate_blocks
from uncann.runtime.cpu.blocks import LANES, SPAN, Block, Span, block_at, blockwise, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import any_set, cast, concatenate, reduce_max, view
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, retype, seek, stack
from uncann.runtime.cpu.shuffles import row_maxima
from uncann.runtime.cpu.tiles import TILE
from uncann.runtime.cpu.vector import Vec, splat

_PAIRS, _HALF_SPAN, _QUARTER = LANES // 2, SPAN // 2, TILE // 4


@blockwise
def _find_maxima(at: Block, x: Ptr, maxima: Ptr) -> None:
    bits, mask = magnitude_bits(x)
    retype(maxima, bits)[at.start >> 5] = reduce_max(bits[at] & mask)


@inline
def _twice(words: Vec) -> Vec:
    """Each word in both halves of 32 bits. A load can repeat 32 bits by itself, but needs a shuffle to repeat 16."""
    wide = cast(words, np.uint32)
    return wide | (wide << 16)


@inline
def _of_block(pairs: Ptr, start: int) -> Vec:
    """The word of the block at `start`, in each of its lanes."""
    return view(splat(pairs[start >> 5], np.uint32, _PAIRS), np.uint16)


@inline
def _of_two_blocks(pairs: Ptr, start: int) -> Vec:
    return concatenate(_of_block(pairs, start), _of_block(pairs, start + LANES))


_of_span = _of_two_blocks if SPAN > LANES else _of_block


@inline
def _encode(size: int, x: Ptr, offsets: Ptr, limits: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr) -> bool:
    """Encode a tile the fast way, and return whether any code may need `encode_exact`."""
    keep_out_of_line()
    start, inexact = 0, splat(0, np.uint16, SPAN)
    while codec.bits == 8 and start < size & -SPAN:
        prefetch(upcoming, start >> 1, _HALF_SPAN)
        keys = load_keys(x, Span(start, SPAN))
        inexact |= needs_exact(keys, _of_span(limits, start))
        codes[Span(start, SPAN)] = encode_fp8(x, keys, _of_span(offsets, start), codec)
        start += SPAN
    while codec.bits == 4 and start < size & -SPAN:
        prefetch(upcoming, start >> 1, _HALF_SPAN)
        keys = load_keys(x, Span(start, SPAN))
        store_nibbles(codes, Span(start, SPAN), encode_fp4(x, keys, _of_span(offsets, start), codec))
        start += SPAN
    if start < size:
        at = Span(start, size - start)
        keys, offset = load_keys(x, at), _of_span(offsets, start)
        inexact |= needs_exact(keys, _of_span(limits, start))
        if codec.bits == 8:
            codes[at] = encode_fp8(x, keys, offset, codec)
        else:
            store_nibbles(codes, at, encode_fp4(x, keys, offset, codec))
    return any_set(inexact) if codec.bits == 8 else any_set(limits[Block(0, LANES)])  # all or nothing, for FP4


@inline
def _redo_exactly(size: int, x: Ptr, scales: Ptr, limits: Ptr, codes: Ptr, codec: Codec) -> None:
    keep_out_of_line()
    for start in range(0, size, LANES):
        at = block_at(start, size)
        if any_set(needs_exact(load_keys(x, at), _of_block(limits, start))):
            store_codes(codes, at, encode_exact(x, at, splat(scales[start >> 5], np.int32, LANES), codec), codec)


@inline
def _rotated(x: Ptr, size: int, room: Ptr, rotation: bool | None, upcoming: Ptr) -> Ptr:
    if rotation is None:
        return x
    rotate_blocks(size, x, cached(room), upcoming)
    return room


@inline
def quantize_tile(
    x: Ptr, size: int, codes: Ptr, scales: Ptr, row: int, column: int, codec: Codec, upcoming: Ptr
) -> None:
    """Quantise `size` values at `x` into this row and column of the output, and prefetch as many `upcoming`."""
    x = _rotated(x, size, stack(x, TILE), codec.rotation, upcoming)
    maxima, offsets, limits = stack(x, LANES), stack("uint32", LANES), stack("uint32", LANES)
    codes, scales = seek_codes(codes, row, column, codec), cached(seek(scales, row, column >> 5))
    every, used = Block(0, LANES), Block(0, (size + LANES - 1) >> 5)

    # Each of the three steps fetches a part, so that memory is never idle.
    prefetch(upcoming, 0, _QUARTER)
    if size == TILE:  # all 32 blocks at once, in a fifth of the instructions
        bits, mask = magnitude_bits(x)
        retype(maxima, bits)[every] = row_maxima(bits, mask)
    else:
        maxima[every] = zeros()
        _find_maxima(size, x, maxima)
    prefetch(upcoming, _QUARTER, _QUARTER)
    scales[used], offset, limit = choose_scales(x, maxima[every], codec)
    offsets[every], limits[every] = _twice(offset), _twice(limit)
    if _encode(size, x, offsets, limits, codes, codec, seek(upcoming, 0, 2 * _QUARTER)):
        _redo_exactly(size, x, scales, limits, codes, codec)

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
    underflow_limit,
)
from uncann.runtime.cpu.blocks import LANES, Block, blockwise
from uncann.runtime.cpu.inlining import inline, outline
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, retype, seek, stack
from uncann.runtime.cpu.vector import reduce_max, splat

TILE = LANES * LANES


@blockwise
def _find_maxima(at: Block, x: Ptr, maxima: Ptr) -> None:
    bits, mask = magnitude_bits(x)
    retype(maxima, bits)[at.start >> 5] = reduce_max(bits[at] & mask)


@outline
def _encode_exactly(at: Block, x: Ptr, scale: int, codes: Ptr, codec: Codec) -> None:
    store_codes(codes, at, encode_exact(x[at], splat(scale, np.int32, LANES), underflow_limit(x), codec), codec)


@blockwise
def _encode_fp8(at: Block, x: Ptr, scales: Ptr, origins: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr) -> None:
    prefetch(upcoming, at.start, LANES)
    origin = origins[at.start >> 5]
    encoded, right = encode_fp8(load_keys(x, at), origin, codec)
    if right and origin:
        codes[at] = encoded
    else:
        _encode_exactly(at, x, scales[at.start >> 5], codes, codec)


@blockwise
def _encode_fp4(at: Block, x: Ptr, scales: Ptr, origins: Ptr, codes: Ptr, codec: Codec, upcoming: Ptr) -> None:
    prefetch(upcoming, at.start, LANES)
    origin = origins[at.start >> 5]
    if origin:
        store_nibbles(codes, at, encode_fp4(load_keys(x, at), origin, codec))
    else:
        _encode_exactly(at, x, scales[at.start >> 5], codes, codec)


@inline
def quantize_tile(x: Ptr, size: int, codes: Ptr, scales: Ptr, row: int, column: int, codec: Codec, upcoming: Ptr) -> None:
    """Quantise `size` values at `x` into this row and column of the output, and meanwhile prefetch as many `upcoming`."""
    maxima, origins = stack(x, LANES), stack("uint16", LANES)
    codes, scales = seek_codes(codes, row, column, codec), cached(seek(scales, row, column >> 5))
    every = Block(0, LANES)

    maxima[every] = splat(0.0, np.float32, LANES)
    _find_maxima(size, x, maxima)
    scales[Block(0, (size + LANES - 1) >> 5)], origins[every] = choose_scales(maxima[every], codec)
    if codec.bits == 8:
        _encode_fp8(size, x, scales, origins, codes, codec, upcoming)
    else:
        _encode_fp4(size, x, scales, origins, codes, codec, upcoming)

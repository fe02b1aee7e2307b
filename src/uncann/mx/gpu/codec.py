"""The block quantiser that every kernel inlines, its inverse, and how codes lie in memory."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import target_info

from uncann.mx import formats
from uncann.mx.gpu.rotate import rotate_rows
from uncann.runtime.gpu.floats import Tile, bits_of, float_of, fp8_bytes, narrow, native
from uncann.runtime.gpu.launch import INTERPRETED
from uncann.runtime.gpu.pairs import BOTH, SIGNS, both, larger, multiply, multiply_add, pair, rounded, smaller
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, unzip

BLOCK = tl.constexpr(formats.BLOCK)

_RCEIL, _EVEN = (tl.constexpr(formats.SCALE_RULES.index(rule)) for rule in ("rceil", "even"))
_INTERPRETED = tl.constexpr(INTERPRETED)
_INFINITY = tl.constexpr(0x7F800000)


class Codec(NamedTuple):
    """What is compiled into a kernel. The scale rule, which costs little, is its argument `mode`."""

    bits: int
    mantissa_bits: int
    bias: int
    emax: int
    largest_code: int
    largest: float
    rounds_down: bool
    ties_away: bool
    rotates: bool


@functools.cache
def make_codec(fmt: str, scale_rule: str = "floor", rounding: str = "rint", rotate: bool = False) -> tuple[int, Codec]:
    """A kernel's `mode` and `CODEC`."""
    form = formats.FORMATS[fmt]
    parts = (form.bits, form.mantissa_bits, form.bias, form.emax, form.largest_code, form.largest)
    return formats.SCALE_RULES.index(scale_rule), Codec(*parts, rounding == "floor", rounding == "round", rotate)


@triton.jit
def _scale(amax: Tile, rule: Scalar, CODEC: tl.constexpr) -> tuple[Tile, Tile]:
    """The byte b and the multiplier 2^(127 - b), from the bits of a finite block's largest magnitude."""
    # b = exponent(amax * factor, rounded) - emax. Each rule's rounding is a carry from the fraction into the exponent.
    bits = bits_of(float_of(amax) * tl.where(rule == _RCEIL, 1 / CODEC.largest, 1.0))
    carry = tl.where(rule == _RCEIL, 0x7FFFFF, tl.where(rule == _EVEN, 1 << (22 - CODEC.mantissa_bits), 0))
    b = ((bits + carry) >> 23) - tl.where(rule == _RCEIL, 0, CODEC.emax)
    b = tl.where(bits > 0x400000, tl.maximum(b, 0), 0)  # up to 2^-127, nothing rounds up
    multiplier = (254 - b) << 23
    if CODEC.emax == 0:  # no other format's b reaches 254, whose multiplier is subnormal
        b, multiplier = tl.minimum(b, 254), tl.maximum(multiplier, 0x400000)
    return b, float_of(tl.where((b == 0) & (rule != _RCEIL), 0, multiplier))


@triton.jit
def _encode(v: Tile, multiplier: Tile, finite: Tile, dtype: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """The code of each `v * multiplier`, saturated. A block that is not `finite` saturates at zero, unsigned."""
    M: tl.constexpr = CODEC.mantissa_bits
    limit = tl.where(finite, CODEC.largest, 0.0).to(tl.uint32, bitcast=True)
    size = float_of(tl.minimum((tl.abs(v) * multiplier).to(tl.uint32, bitcast=True), limit))  # NaN is above any limit
    if CODEC.ties_away:
        size = float_of(bits_of(size) | 1)  # the last bit lifts a tie, and moves nothing else past one
    # One ulp of 2^(e + 23 - M) is the format's spacing at exponent e, so adding it rounds, and leaves the significand
    # in the low bits. The exponent field's part of the code, (e - least) << M, is put there beforehand. Being even, it
    # changes no tie. Subnormals are spaced like the least exponent.
    LEAST: tl.constexpr = 128 - CODEC.bias
    exponent = tl.maximum(bits_of(size) >> 23, LEAST)
    magic = float_of(exponent * ((1 << 23) + (1 << M)) + (((23 - M) << 23) - (LEAST << M)))
    total = size + magic
    code, sign = bits_of(total), bits_of(v) >> 31
    if CODEC.rounds_down:
        # The product is taken in bfloat16 for bfloat16, where up to 2^-134 (bits 0x8000) it underflows to zero.
        survives = bits_of(size) > (0x8000 if dtype == tl.bfloat16 else 0)
        nearest = total - magic
        code += tl.where(sign < 0, ((nearest < size) & survives).to(tl.int32), -(nearest > size).to(tl.int32))
    return code | (sign & tl.where(finite, 1 << (CODEC.bits - 1), 0))


@triton.jit
def quantize_blocks(
    v: Tile, AXIS: tl.constexpr, mode: Scalar, dtype: tl.constexpr, CODEC: tl.constexpr
) -> tuple[Tile, Tile]:
    """The codes, one to a byte, and the scales of blocks along AXIS. `v` holds values of `dtype` as float32."""
    amax = tl.max(bits_of(v) & 0x7FFFFFFF, AXIS, keep_dims=True)  # as integers, so that no NaN is dropped
    b, multiplier = _scale(amax, mode, CODEC)
    finite = amax < _INFINITY
    if native() and CODEC.bits == 8 and target_info.cuda_capability_geq(9, 0):
        codes = fp8_bytes(tl.where(finite, v * multiplier, 0.0), CODEC.mantissa_bits)
    else:
        codes = _encode(v, multiplier, finite, dtype, CODEC)
    return codes.to(tl.uint8), tl.where(finite, b, 255).to(tl.uint8)


@triton.jit
def _quantize_pairs(v: Tile, mode: Scalar, CODEC: tl.constexpr) -> tuple[Tile, Tile]:
    """`quantize_blocks` for FP4 from bfloat16, two values at a time. It rounds `v` to bfloat16, and packs the codes."""
    ROWS: tl.constexpr = v.shape[0]
    BLOCKS: tl.constexpr = v.shape[1] // BLOCK
    # Values i and i + 4 of eight make a pair, so that four pairs' codes interleave into a word.
    low, high = unzip(tl.permute(tl.reshape(bits_of(v), ROWS, BLOCKS, 4, 2, 4), 0, 1, 2, 4, 3))
    pairs = pair(float_of(low), float_of(high))
    size = pairs & ~SIGNS
    even, odd = unzip(tl.reshape(size, ROWS, BLOCKS, 4, 2, 2))
    first, second = unzip(larger(even, odd))
    amax = larger(first, second)
    amax = tl.max(tl.maximum(amax << 16, amax & -0x10000), 2)
    b, multiplier = _scale(amax, mode, CODEC)
    p = multiply(size, ((bits_of(multiplier) >> 16) * BOTH)[:, :, None, None])
    if CODEC.ties_away:
        p |= BOTH  # the last bit lifts a tie, and moves nothing else past one
    # One ulp of 128 is 1, so adding it rounds to an integer, which lands in the low bits.
    code = smaller(multiply_add(p, both(2.0**CODEC.mantissa_bits), both(128.0)), both(128.0 + 7))
    if CODEC.emax == 2:
        # E2M1's codes are rint(min(2p, p + 2, p / 2 + 4)): a line for each spacing of its values.
        code = smaller(code, multiply_add(p, both(1.0), both(128.0 + 2)))
        code = smaller(code, multiply_add(p, both(0.5), both(128.0 + 4)))
    place = 4 * tl.arange(0, 4)
    signs = ((pairs & SIGNS).to(tl.uint32) >> (12 - place).to(tl.uint32)).to(tl.int32)
    words = tl.sum(((code - both(128.0)) << place) + signs, 3)
    finite = amax < _INFINITY
    words = tl.where(finite[:, :, None], words, 0)
    packed = (words[:, :, :, None] >> (8 * tl.arange(0, 4))).to(tl.uint8)
    return tl.reshape(packed, ROWS, BLOCKS * BLOCK // 2), tl.where(finite, b, 255).to(tl.uint8)


@triton.jit
def pack(codes: Tile, CODEC: tl.constexpr) -> Tile:
    """Codes as they lie in memory: FP4 two to a byte."""
    if CODEC.bits == 4:
        even, odd = tl.split(tl.reshape(codes, codes.shape[0], codes.shape[1] // 2, 2))
        codes = even | (odd << 4)
    return codes


@triton.jit
def store_codes(
    codes: Matrix, row: Tile, inside: Tile, start: Scalar, width: Scalar, v: Tile, CODEC: tl.constexpr
) -> None:
    """Write the tile of packed codes `v` from column `start` on, in the rows that are `inside`."""
    PER_BYTE: tl.constexpr = 8 // CODEC.bits
    column = columns_from(start // PER_BYTE, v.shape[1])
    # A thread stores the codes of the eight values that it loaded. Wider stores would go through shared memory.
    offsets = tl.max_contiguous(row * codes[1] + column, [1, 8 // PER_BYTE])
    tl.store(codes[0] + offsets, v, inside & (column < width // PER_BYTE))


@triton.jit
def load_codes(
    codes: Matrix, row: Tile, inside: Tile, start: Scalar, length: Scalar, COLUMNS: tl.constexpr, CODEC: tl.constexpr
) -> Tile:
    """A tile of codes, one to an element, from rows of `length` bytes."""
    PER_BYTE: tl.constexpr = 8 // CODEC.bits
    column = columns_from(start // PER_BYTE, COLUMNS // PER_BYTE)
    v = tl.load(codes[0] + row * codes[1] + column, inside & (column < length), other=0).to(tl.int32)
    if CODEC.bits == 4:
        v = tl.interleave(v & 15, v >> 4)
    return v


@triton.jit
def scale_columns(start: Scalar, width: Scalar, COLUMNS: tl.constexpr) -> tuple[Tile, Tile]:
    """The blocks of these columns, and which of them exist."""
    block = columns_from(start // BLOCK, COLUMNS // BLOCK)
    return block, block * BLOCK < width


@triton.jit
def quantize_rows(
    v: Tile,
    codes: Matrix,
    scales: Matrix,
    row: Tile,
    inside: Tile,
    start: Scalar,
    width: Scalar,
    mode: Scalar,
    dtype: tl.constexpr,
    CODEC: tl.constexpr,
    ROUNDED: tl.constexpr = False,
) -> None:
    """Quantise and write a tile whose blocks lie along its rows. Past `width` it must hold zeros.

    `v` is float32, and is rounded to `dtype` first, unless it is ROUNDED already.
    """
    ROWS: tl.constexpr = v.shape[0]
    COLUMNS: tl.constexpr = v.shape[1]
    if CODEC.rotates:
        v = rotate_rows(v if ROUNDED else rounded(v, dtype))
    # On a GPU, the twins of the operations on pairs would be slower than single values. The interpreter tests them.
    if CODEC.bits == 4 and dtype == tl.bfloat16 and not CODEC.rounds_down and (native() or _INTERPRETED):
        q, b = _quantize_pairs(v, mode, CODEC)
    else:
        v = v if ROUNDED and not CODEC.rotates else rounded(v, dtype)
        q, b = quantize_blocks(tl.reshape(v, ROWS, COLUMNS // BLOCK, BLOCK), 2, mode, dtype, CODEC)
        q = pack(tl.reshape(q, ROWS, COLUMNS), CODEC)
    store_codes(codes, row, inside, start, width, q, CODEC)
    block, exists = scale_columns(start, width, COLUMNS)
    tl.store(scales[0] + row * scales[1] + block, tl.reshape(b, ROWS, COLUMNS // BLOCK), inside & exists)


@triton.jit
def decode(codes: Tile, b: Tile, dtype: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    """The codes' values under the scale bytes `b`, in `dtype`."""
    size = codes & ((1 << (CODEC.bits - 1)) - 1)
    # With the fields moved into place, only the exponent's bias is wrong. Subnormals come out right too.
    bits = size << (23 - CODEC.mantissa_bits)
    if CODEC.bits == 8:
        bits = tl.where(size > CODEC.largest_code, bits | _INFINITY, bits)  # whose mantissa tells NaN from Inf
    value = float_of(bits | ((codes ^ size) << (32 - CODEC.bits))) * (2.0 ** (127 - CODEC.bias))
    b = b.to(tl.int32)
    y = value * float_of(tl.where(b == 255, 0x7FC00000, tl.maximum(b << 23, 0x400000)))
    if dtype == tl.float16 or (dtype == tl.bfloat16 and CODEC.bits == 8):
        # The Ascend 950's saturating cast. From FP8 it also loses the sign of zero.
        LARGEST: tl.constexpr = 65504.0 if dtype == tl.float16 else 255.0 * 2.0**120
        # The bits of half the least subnormal, 2^-25 or 2^-134: the most that rounds to zero.
        vanishing = float_of(tl.full((), (127 - 25) << 23 if dtype == tl.float16 else 0x8000, tl.int32))
        kept = tl.abs(y) > vanishing if CODEC.bits == 8 else y == y
        y = tl.where(kept, tl.minimum(tl.maximum(y, -LARGEST), LARGEST), 0.0)
    return narrow(y, dtype)

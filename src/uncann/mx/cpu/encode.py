"""The block quantiser, which every kernel that writes codes inlines.

`encode_exact` is the definition, in float32 lanes. `encode_fp8` and `encode_fp4` give the same codes from 16-bit and
8-bit lanes, in a third of the instructions, for all but rare blocks.

They work on *keys*, which are 16-bit floats. A bfloat16 or float16 value is its own key. A float32 value is cut to
bfloat16, and the lowest bit set if anything was cut off: with four more bits than any code, that key lies on the same
side of every rounding boundary as the value, and on one only if the value does.
"""

from typing import NamedTuple

import numpy as np

from uncann.mx.cpu.codec import DOWN, EVEN, RCEIL, TIES_AWAY, TIES_EVEN, Codec
from uncann.runtime.cpu.blocks import LANES, Block, by_element
from uncann.runtime.cpu.floats import split_words
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.lanes import cast, saturate, view
from uncann.runtime.cpu.pointer import Ptr, retype
from uncann.runtime.cpu.vector import Vec, add_saturating, maximum, minimum, ordered_like, splat, sub_saturating, where

_INF = 0x7F800000
_EVERY_KEY = -1  # as a limit, 0xFFFF: the only one with its top bit set
_BELOW_HALF = 0.5 - 2.0**-25  # the float32 before 0.5


class _Input(NamedTuple):
    mantissa_bits: int  # of a key
    bias: int  # of a key
    underflow: float  # the largest product that is zero in the dtype that the vendor multiplies in


_describe = by_element(
    bfloat16=lambda x: _Input(7, 127, 2.0**-134),
    float16=lambda x: _Input(10, 15, 0.0),
    float32=lambda x: _Input(7, 127, 0.0),
)


def _own_keys(x: Ptr, at: Block) -> Vec:
    return retype(x, "uint16")[at]


def _cut_keys(x: Ptr, at: Block) -> Vec:
    high, low = split_words(x[at])
    return high | minimum(low, 1)


load_keys = by_element(bfloat16=_own_keys, float16=_own_keys, float32=_cut_keys)

# `x` as integers, and a mask. Without the sign, floats order as their bits do, and NaN comes out on top.
magnitude_bits = by_element(
    bfloat16=lambda x: (retype(x, "uint16"), 0x7FFF),
    float16=lambda x: (retype(x, "uint16"), 0x7FFF),
    float32=lambda x: (retype(x, "uint32"), 0x7FFFFFFF),
)


@inline
def _scale_bytes(amax: Vec, codec: Codec) -> Vec:
    bits = view(amax, np.int32)
    if codec.scale_rule == RCEIL:
        # ceil(log2(amax / largest)): any fraction carries into the exponent. 0x400000 is 2^-127, the least scale.
        ratio = view(amax * codec.inverse_largest, np.int32)
        scale = where(ratio > 0x400000, (ratio + 0x7FFFFF) >> 23, 0)
    else:
        # floor(log2(amax)) - emax; "even" first adds half a unit of the format's last mantissa bit
        half = 1 << (22 - codec.mantissa_bits) if codec.scale_rule == EVEN else 0
        scale = maximum(((bits + half) >> 23) - codec.emax, 0)
    return where(bits >= _INF, 255, minimum(scale, 254))


@inline
def choose_scales(x: Ptr, amax: Vec, codec: Codec) -> tuple[Vec, Vec, Vec]:
    """The scale bytes, offsets and limits of 32 blocks of `x` with these largest magnitudes.

    The offset takes a key to the scaled value. A block needs `encode_exact` if it has a non-zero key up to its limit.
    """
    key, m = _describe(x), codec.mantissa_bits
    scale = cast(_scale_bytes(amax, codec), np.int16)
    # The exponent field of the key of the format's first normal value, 2^(1 - bias) * 2^(scale - 127)
    normal = scale + (1 - codec.bias - 127 + key.bias)
    if codec.bits == 8:
        # That binade becomes the field 1. Half a unit of the code's last bit, less one, comes along for the rounding.
        offset = (1 << (key.mantissa_bits - m - 1)) - 1 - ((normal - 1) << key.mantissa_bits)
        subnormals = (maximum(normal, 1) << key.mantissa_bits) - 1  # whether as codes or as keys
        limit = where((scale == 0) | (scale == 255), _EVERY_KEY, subnormals)
    else:
        quarter_step = normal - (m + 2)
        offset = maximum(quarter_step, 0) << key.mantissa_bits
        usual = (quarter_step >= 0) & (scale != 255)
        limit = where(usual, _EVERY_KEY if codec.rounding == DOWN else 0, splat(_EVERY_KEY, np.int16, LANES))
    limit = where(amax == 0, 0, limit)
    return cast(scale, np.uint8), view(offset, np.uint16), view(limit, np.uint16)


@inline
def _signs(keys: Vec) -> Vec:
    """0x80 where the key is negative. Narrowing with saturation keeps the sign, and is one instruction."""
    return view(saturate(keys, np.int8), np.uint8) & 0x80


@inline
def needs_exact(keys: Vec, limit: Vec) -> Vec:
    """A vector that is not zero in the lanes that only `encode_exact` gets right."""
    return sub_saturating(limit, (keys & 0x7FFF) - 1)


@inline
def encode_fp8(x: Ptr, keys: Vec, offset: Vec, codec: Codec) -> Vec:
    """The FP8 codes of a block's keys. `x`, which the keys come from, only tells their type."""
    dropped = _describe(x).mantissa_bits - codec.mantissa_bits
    size = keys & 0x7FFF
    # Among normal numbers, scaling is an addition and rounding a shift. The last bit that stays breaks ties to even.
    code = (size + offset + ((size >> dropped) & 1)) >> dropped
    # Every key past the limit is greater than any code, so the minimum with it changes only zeros.
    return minimum(saturate(minimum(code, size), np.uint8), codec.largest_code) | _signs(keys)


@inline
def encode_fp4(x: Ptr, keys: Vec, offset: Vec, codec: Codec) -> Vec:
    """The FP4 codes of a block's keys. This rounds to nearest only."""
    dropped = _describe(x).mantissa_bits - 4
    # Count from a quarter step, 16 to a binade: three mantissa bits, and a fourth that is set if any lower one is.
    above = sub_saturating(keys & 0x7FFF, offset)
    u = saturate(above >> dropped, np.uint8) | minimum(saturate(above & ((1 << dropped) - 1), np.uint8), 1)
    # From logarithmic to 32 * code. Half a step is at 16, as it should be. From one step (32) up to the first normal
    # value (64 for E2M1, 128 for E1M2), each binade is twice as wide as the one before.
    u = add_saturating(u, sub_saturating(u, 32))
    u = add_saturating(u, sub_saturating(u, 64))
    u = add_saturating(u, sub_saturating(u, 128 if codec.mantissa_bits == 2 else 255))
    # Add half a code, less one unless a tie goes up. Saturating at 255 is saturating at the largest code, 7.
    ties_up = ((u >> 5) & 1) | (codec.rounding == TIES_AWAY)
    return (add_saturating(u, ties_up + 15) >> 5) | (_signs(keys) >> 4)


@inline
def encode_exact(x: Ptr, at: Block, scale: Vec, codec: Codec) -> Vec:
    """The codes of any values, under these int32 scale bytes."""
    values = x[at]
    scale = ordered_like(scale, values)  # and so is all below: NEON would reorder a mask lane by lane
    # p = |v| * 2^(127 - scale). 2^-127 is the subnormal 0x400000, and only "rceil" multiplies under the scale 0.
    multiplier = where(
        scale == 0, 0 if codec.scale_rule != RCEIL else 254 << 23, maximum((254 - scale) << 23, 0x400000)
    )
    bits = where(scale == 255, 0, view(values, np.int32))
    p = view(bits & 0x7FFFFFFF, np.float32) * view(multiplier, np.float32)

    # steps = p / (the spacing of the format's values around p), exactly
    first_normal = 127 + 1 - codec.bias
    exponent = maximum(view(p, np.int32) >> 23, first_normal)
    steps = p * view((254 + codec.mantissa_bits - exponent) << 23, np.float32)
    whole = cast(steps, np.int32)
    rest = steps - cast(whole, np.float32)
    # The largest rest that is dropped. The branches give numbers, because NEON would pass on a mask lane by lane.
    dropped = ordered_like(splat(_BELOW_HALF, np.float32, LANES), p)
    if codec.rounding == TIES_EVEN:
        dropped = where((whole & 1) == 1, dropped, 0.5)
    elif codec.rounding == DOWN:
        dropped = where((bits < 0) & (p > _describe(x).underflow), 0.0, rest)

    code = ((exponent - first_normal) << codec.mantissa_bits) + whole + cast(rest > dropped, np.int32)
    return cast(minimum(code, codec.largest_code) | ((bits >> 31) & (1 << (codec.bits - 1))), np.uint8)

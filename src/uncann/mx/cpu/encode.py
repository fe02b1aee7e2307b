"""The block quantiser, which every kernel that writes codes inlines.

`encode_exact` is the definition, in float32 lanes. `encode_fp8` and `encode_fp4` give the same codes from 16-bit and
8-bit lanes, in a third of the instructions, and hand back the rare blocks that they cannot do.

They work on *keys*: values cut to bfloat16, with the lowest bit set if anything was cut off. A key keeps four more
bits than any code, so it lies on the same side of every rounding boundary as its value, and on one only if that does.
"""

import numpy as np

from uncann.mx.cpu.codec import DOWN, EVEN, RCEIL, TIES_AWAY, TIES_EVEN, Codec
from uncann.runtime.cpu.blocks import Block, by_element
from uncann.runtime.cpu.floats import split_words
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.pointer import Ptr, retype
from uncann.runtime.cpu.vector import Vec, add_saturating, cast, maximum, minimum, reduce_max, sub_saturating, view, where

_INF = 0x7F800000


def _rounded_keys(x: Ptr, at: Block) -> Vec:
    high, low = split_words(x[at])
    return high | minimum(low, 1)


load_keys = by_element(bfloat16=lambda x, at: retype(x, "uint16")[at], float16=_rounded_keys, float32=_rounded_keys)

# Floats order by magnitude as their bits do without the sign, and NaN comes out on top.
magnitude_bits = by_element(
    bfloat16=lambda x: (retype(x, "uint16"), 0x7FFF),
    float16=lambda x: (retype(x, "uint16"), 0x7FFF),
    float32=lambda x: (retype(x, "uint32"), 0x7FFFFFFF),
)

# The largest product that underflows to zero: half the least subnormal of the dtype that the vendor multiplies in.
underflow_limit = by_element(bfloat16=lambda x: 2.0**-134, float16=lambda x: 0.0, float32=lambda x: 0.0)


@inline
def choose_scales(amax: Vec, codec: Codec) -> tuple[Vec, Vec]:
    """The scale byte and the *origin* of 32 blocks, from their largest magnitudes.

    The origin is the key of a quarter of the block's smallest step. It is 0 for a block that needs `encode_exact`.
    """
    bits = view(amax, np.int32) & 0x7FFFFFFF
    if codec.scale_rule == RCEIL:
        # ceil(log2(amax / largest)): any fraction carries into the exponent. 0x400000 is 2^-127, the least scale.
        ratio = view(amax * codec.inverse_largest, np.int32)
        scale = where(ratio > 0x400000, (ratio + 0x7FFFFF) >> 23, 0)
    else:
        # floor(log2(amax)) - emax; "even" first adds half a unit of the format's last mantissa bit
        half = 1 << (22 - codec.mantissa_bits) if codec.scale_rule == EVEN else 0
        scale = maximum(((bits + half) >> 23) - codec.emax, 0)
    scale = where(bits >= _INF, 255, minimum(scale, 254))

    # The smallest step is 2^(1 - bias - mantissa_bits) * 2^(scale - 127). Keys are logarithmic only among normal numbers.
    exponent = scale - (codec.bias + codec.mantissa_bits + 1)
    origin = where(bits == 0, 1, where(bits >= _INF, 0, maximum(exponent, 0))) << 7  # any origin encodes zeros
    return cast(scale, np.uint8), cast(origin * (codec.rounding != DOWN), np.uint16)


@inline
def _signs(keys: Vec) -> Vec:
    """0x80 where the key is negative. Narrowing with saturation keeps the sign, and is one instruction."""
    return cast(minimum(maximum(view(keys, np.int16), -128), 127), np.uint8) & 0x80


@inline
def _to_bytes(words: Vec) -> Vec:
    return cast(minimum(maximum(view(words, np.int16), 0), 255), np.uint8)


@inline
def encode_fp8(keys: Vec, origin: Vec, codec: Codec) -> tuple[Vec, bool]:
    """The codes, and whether they are right: they are unless a value lands among the subnormals."""
    m = codec.mantissa_bits
    # Above the origin, a key is a binade count and a mantissa. Round away all but m bits of that, ties to even.
    above = sub_saturating(keys & 0x7FFF, origin)
    dropped = 7 - m
    rounded = _to_bytes((above + ((above >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped)
    # The first normal binade is m + 2 above the origin, and has the exponent field 1. The origin itself rounds to zero.
    subnormal = reduce_max(rounded - 1 < ((m + 2) << m) - 1)
    return minimum(sub_saturating(rounded, (m + 1) << m), codec.largest_code) | _signs(keys), not subnormal


@inline
def encode_fp4(keys: Vec, origin: Vec, codec: Codec) -> Vec:
    """The codes, for rounding to nearest."""
    # 16 to a binade, in a byte: three mantissa bits, and a last one that is set if any below them is.
    above = sub_saturating(keys & 0x7FFF, origin)
    u = _to_bytes((above | ((above & 7) + 7)) >> 3)
    # From logarithmic to 32 * code. A quarter step is at 0 and half a step at 16, as they should be. From one step
    # (32) up to the first normal number (64 for E2M1, 128 for E1M2), each binade is twice as wide as the one before.
    u = add_saturating(u, sub_saturating(u, 32))
    u = add_saturating(u, sub_saturating(u, 64))
    u = add_saturating(u, sub_saturating(u, 128 if codec.mantissa_bits == 2 else 255))
    # Add half a code, less one unless a tie goes up. Saturating at 255 is saturating at the largest code, 7.
    ties_up = ((u >> 5) & 1) | (codec.rounding == TIES_AWAY)
    return (add_saturating(u, ties_up + 15) >> 5) | (_signs(keys) >> 4)


@inline
def encode_exact(v: Vec, scale: Vec, underflow: float, codec: Codec) -> Vec:
    """The codes of any float32 values under these int32 scale bytes."""
    # p = |v| * 2^(127 - scale). 2^-127 is the subnormal 0x400000, and only "rceil" multiplies under the scale 0.
    multiplier = where(scale == 0, 0 if codec.scale_rule != RCEIL else 254 << 23, maximum((254 - scale) << 23, 0x400000))
    bits = view(v, np.int32)
    p = view(where(scale == 255, 0, bits & 0x7FFFFFFF), np.float32) * view(multiplier, np.float32)

    # steps = p / (the spacing of the format's values around p), exactly
    first_normal = 127 + 1 - codec.bias
    exponent = maximum(view(p, np.int32) >> 23, first_normal)
    steps = p * view((254 + codec.mantissa_bits - exponent) << 23, np.float32)
    whole = cast(steps, np.int32)
    rest = steps - cast(whole, np.float32)
    if codec.rounding == TIES_EVEN:
        up = (rest > 0.5) | ((rest == 0.5) & ((whole & 1) == 1))
    elif codec.rounding == TIES_AWAY:
        up = rest >= 0.5
    else:
        up = (rest > 0) & (bits < 0) & (p > underflow)

    code = ((exponent - first_normal) << codec.mantissa_bits) + whole + cast(up, np.int32)
    signed = minimum(code, codec.largest_code) | ((bits >> 31) & (1 << (codec.bits - 1)))
    return cast(where(scale == 255, 0, signed), np.uint8)

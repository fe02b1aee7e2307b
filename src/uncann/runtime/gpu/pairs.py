"""Arithmetic on *pairs*: two bfloat16 values in an int32, which a GPU works on with one instruction.

In a native build each operation is a line of PTX. No interpreter can run that, so `conversions` checks it on the GPU.
In the integer build a twin gives the same bits.
"""

import triton
import triton.language as tl

from uncann.runtime.gpu.floats import Tile, bits_of, float_of, narrow, native, widen

BOTH = tl.constexpr(0x10001)
"""Times this, 16 bits stand in both halves."""

SIGNS = tl.constexpr(0x80008000 - (1 << 32))
"""The sign bits of both halves, as an int32."""


@triton.jit
def _low(pairs: Tile) -> Tile:
    return float_of(pairs << 16)


@triton.jit
def _high(pairs: Tile) -> Tile:
    return float_of(pairs & -0x10000)


@triton.jit
def _rounded_bits(v: Tile) -> Tile:
    return narrow(v, tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def pair(low: Tile, high: Tile) -> Tile:
    """Round two float32 tiles to nearest even."""
    if native():
        pairs = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1)
    else:
        pairs = _rounded_bits(low) | (_rounded_bits(high) << 16)
    return pairs


@triton.jit
def rounded(v: Tile, dtype: tl.constexpr) -> Tile:
    """The nearest value of `dtype`, as float32. Over a low half of zero, a pair is that in one instruction."""
    return float_of(pair(tl.zeros_like(v), v)) if dtype == tl.bfloat16 and native() else widen(narrow(v, dtype))


@triton.jit
def unpair(pairs: Tile) -> Tile:
    """As bfloat16, along a new last dimension: the low half, then the high one."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def multiply_add(a: Tile, b: Tile, c: Tile) -> Tile:
    """a * b + c, rounded once. `b` holds powers of two, and `c` -0 or a number from 128 to 255.

    For others the twin, which rounds to float32 first, could differ.
    """
    if native():
        pairs = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        pairs = pair(_low(a) * _low(b) + _low(c), _high(a) * _high(b) + _high(c))
    return pairs


@triton.jit
def multiply(a: Tile, b: Tile) -> Tile:
    """Adding -0 changes nothing. Before compute capability 9.0 there is no plain product."""
    return multiply_add(a, b, tl.full((), SIGNS, tl.int32))


@triton.jit
def smaller(a: Tile, b: Tile) -> Tile:
    """Of values without a sign. A NaN in one of them loses."""
    if native():
        pairs = tl.inline_asm_elementwise("min.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        pairs = tl.minimum(a & 0xFFFF, b & 0xFFFF) | tl.minimum(a & -0x10000, b & -0x10000)
    return pairs


@triton.jit
def larger(a: Tile, b: Tile) -> Tile:
    """Of values without a sign. A NaN wins."""
    if native():
        pairs = tl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        pairs = tl.maximum(a & 0xFFFF, b & 0xFFFF) | tl.maximum(a & -0x10000, b & -0x10000)
    return pairs


@triton.jit
def both(value: tl.constexpr) -> Tile:
    """The pair of a positive constant that is a bfloat16 value."""
    return (bits_of(tl.full((), value, tl.float32)) >> 16) * BOTH

"""Conversions to and from float32, and `exp`.

By default bfloat16 and FP8 are rounded in integer arithmetic, which Triton's interpreter runs faithfully and so can
test. Its own casts to them are wrong. `UNCANN_NATIVE_CONVERSIONS=1` takes the hardware's instructions instead.
"""

import os
from typing import TypeAlias

import triton
import triton.language as tl

from uncann.runtime import exponential
from uncann.runtime.gpu.launch import INTERPRETED

Tile: TypeAlias = tl.tensor
"""A Triton tensor, in a kernel's annotations. Triton would take `int` and `float` there to fix an argument's type."""

NATIVE = tl.constexpr(os.environ.get("UNCANN_NATIVE_CONVERSIONS") == "1" and not INTERPRETED)


@triton.jit
def bits_of(v: Tile) -> Tile:
    return v.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: Tile) -> Tile:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(v: Tile) -> Tile:
    return float_of(v.to(tl.uint16, bitcast=True).to(tl.uint32) << 16) if v.dtype == tl.bfloat16 else v.to(tl.float32)


@triton.jit
def high_half(bits: Tile) -> Tile:
    """The bfloat16 that these float32 bits start with."""
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow(v: Tile, dtype: tl.constexpr) -> Tile:
    """Round float32 to nearest even."""
    if dtype == tl.bfloat16 and not NATIVE:
        # Just under half an ulp, and the rest of the half if that makes the result even. A NaN's payload could carry.
        bits = bits_of(v)
        rounded = high_half(tl.where(v == v, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FFFFFFF))
    else:
        rounded = v.to(dtype)
    return rounded


@triton.jit
def exp(x: Tile) -> Tile:
    """The CPU's e^x, step for step. See `exponential`. NaN stays NaN."""
    x = tl.where(x < exponential.LOWEST, exponential.LOWEST, tl.where(x > exponential.HIGHEST, exponential.HIGHEST, x))
    rounded = tl.fma(x, exponential.LOG2_E, exponential.ROUNDER)
    n = rounded - exponential.ROUNDER
    r = tl.fma(n, -exponential.LN2_LOW, tl.fma(n, -exponential.LN2_HIGH, x))
    q = tl.fma(tl.fma(r, exponential.Q4, exponential.Q3), r, exponential.Q2)
    q = tl.fma(tl.fma(q, r, exponential.Q1), r, exponential.Q0)
    return tl.fma(tl.fma(q, r, 2.0), r, 2.0) * float_of(bits_of(rounded) << 23)


@triton.jit
def reciprocal(x: Tile) -> Tile:
    """Correctly rounded. Triton's `/` is not."""
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def sigmoid(x: Tile) -> Tile:
    return reciprocal(1.0 + exp(-x))

"""Conversions to and from float32, and `exp`.

A kernel has two builds, which give the same bytes. The *native* one takes the hardware's conversions. The other rounds
bfloat16 and FP8 in integer arithmetic, which Triton's interpreter runs faithfully: its own casts to them are wrong.
`conversions` decides which a GPU gets.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

from uncann.runtime import exponential
from uncann.runtime.gpu.launch import INTERPRETED

Tile: TypeAlias = tl.tensor
"""A Triton tensor, in a kernel's annotations. Triton would take `int` and `float` there to fix an argument's type."""


def build_options(native: bool) -> dict[str, Any]:
    """Triton's options for either build. No product is fused with a sum unless the kernel says `fma`.

    The integer build is the one for a target without FP8 types. As an option, that is part of every key of Triton's
    caches, and reaches every helper without being passed down.
    """
    return {"enable_fp_fusion": False} | ({} if native else {"supported_fp8_dtypes": ()})


@tl.core.builtin
def _has_fp8_types(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(bool(_semantic.builder.options.supported_fp8_dtypes))


native = (lambda: False) if INTERPRETED else _has_fp8_types
"""In a kernel, `native()` says which build is being compiled."""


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
    if dtype == tl.bfloat16 and not native():
        # Just under half an ulp, and the rest of the half if that makes the result even. A NaN's payload could carry.
        bits = bits_of(v)
        rounded = high_half(tl.where(v == v, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FFFFFFF))
    else:
        rounded = v.to(dtype)
    return rounded


@triton.jit
def fp8_bytes(v: Tile, MANTISSA_BITS: tl.constexpr) -> Tile:
    """The hardware's saturating cast, for native builds from compute capability 9.0. Older GPUs round twice."""
    return v.to(tl.float8e4nv if MANTISSA_BITS == 3 else tl.float8e5).to(tl.uint8, bitcast=True)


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

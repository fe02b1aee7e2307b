"""Matrix products of float32 accuracy, on the bfloat16 matrix units.

A float is the exact sum of a few bfloat16 *pieces*, each with eight bits of its significand: one piece for bfloat16,
two for float16 and three for float32. Products of pieces are exact. So bfloat16 times float32 takes three passes and
loses nothing, where TF32 would take two passes' time and cut the float32 to 10 bits.
"""

import triton
import triton.language as tl

from uncann.runtime.gpu.floats import Tile, bits_of, float_of, high_half, widen
from uncann.runtime.gpu.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def pieces_of(v: Tile) -> tl.tuple:
    """The largest first."""
    pieces = (v,)
    if v.dtype != tl.bfloat16:
        rest = widen(v)
        pieces = (high_half(bits_of(rest)),)
        for _ in tl.static_range(1 if v.dtype == tl.float16 else 2):
            rest -= float_of(bits_of(rest) & -0x10000)
            pieces += (high_half(bits_of(rest)),)  # type: ignore[assignment]
    return pieces


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> Tile:
    """a @ b, from their pieces, without the terms of 2^-24 and less. Both may be batches of matrices.

    The matrix units truncate as they add, so the small terms go first, and a long sum should be kept outside.
    """
    if len(a[0].shape) == 2:
        total = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    else:
        total = tl.zeros((a[0].shape[0], a[0].shape[1], b[0].shape[2]), tl.float32)
    for order in tl.static_range(2, -1, -1):
        for i in tl.static_range(len(a)):
            if i <= order and order - i < len(b):
                if _INTERPRETED:
                    # It would multiply bfloat16's bits as integers. In float32, BLAS rounds a row by its position.
                    left, right = widen(a[i]).to(tl.float64), widen(b[order - i]).to(tl.float64)
                    total += tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
                else:
                    total = tl.dot(a[i], b[order - i], total)
    # Triton would fold `long_sum += product(...)` into the dot. `total * 1 + -0` hides that, and LLVM then drops it.
    return tl.fma(total, 1.0, float_of(tl.full((), -0x80000000, tl.int32)))

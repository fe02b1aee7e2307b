"""Elementary functions that need no C library."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.lanes import view
from uncann.runtime.cpu.vector import Vec, VectorType, call_llvm, maximum, minimum, muladd, suffix

_LOG2_E = 1.4426950408889634
# ln 2 in two parts. The first has 9 significant bits, so its product with any n below is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH
# One ulp of 1.5 * 2^23 is 1, so adding it rounds to an integer, which lands in the low bits. 126 biases n - 1.
_ROUNDER = 1.5 * 2**23 + 126


@inline
def exp(x: Vec) -> Vec:
    """e^x, within 1.5 ulp. It is 0 below x = -87, where the true value nears the subnormals, and Inf on overflow."""
    x = minimum(maximum(x, -87.5), 89.0)
    # e^x = 2^n * e^r, with n = rint(x / ln 2) and |r| <= ln(2) / 2
    rounded = muladd(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = muladd(n, -_LN2_LOW, muladd(n, -_LN2_HIGH, x))
    # 2 e^r = 2 + 2r + r^2 q(r). q is the quartic of least relative error in e^r, 3.1e-09, by a minimax fit.
    q = muladd(muladd(muladd(muladd(r, 0.00276289345, 0.0167375617), r, 0.0833367854), r, 0.333330393), r, 0.999999881)
    twice = muladd(muladd(q, r, 2.0), r, 2.0)
    # 2^(n-1), because 2^n is out of range at n = 128
    return twice * view(view(rounded, np.uint32) << 23, np.float32)


@inline
def sigmoid(x: Vec) -> Vec:
    return 1.0 / (1.0 + exp(0.0 - x))


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    """The correctly rounded square root of a scalar, or of each lane."""
    name = f"sqrt.{suffix(x.llvm)}" if isinstance(x, VectorType) else f"sqrt.f{x.bitwidth}"
    return x(x), lambda context, builder, _, args: call_llvm(builder, name, args[0].type, args[0])

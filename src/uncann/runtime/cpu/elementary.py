"""Elementary functions that need no C library."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.lanes import view
from uncann.runtime.cpu.vector import Vec, VectorType, call_llvm, maximum, minimum, muladd, suffix
from uncann.runtime.exponential import HIGHEST, LN2_HIGH, LN2_LOW, LOG2_E, LOWEST, Q0, Q1, Q2, Q3, Q4, ROUNDER


@inline
def exp(x: Vec) -> Vec:
    """e^x, within 1.5 ulp. It is 0 below x = -87, where the true value nears the subnormals, and Inf on overflow."""
    x = minimum(maximum(x, LOWEST), HIGHEST)
    rounded = muladd(x, LOG2_E, ROUNDER)
    n = rounded - ROUNDER
    r = muladd(n, -LN2_LOW, muladd(n, -LN2_HIGH, x))
    q = muladd(muladd(muladd(muladd(r, Q4, Q3), r, Q2), r, Q1), r, Q0)
    return muladd(muladd(q, r, 2.0), r, 2.0) * view(view(rounded, np.uint32) << 23, np.float32)


@inline
def sigmoid(x: Vec) -> Vec:
    return 1.0 / (1.0 + exp(0.0 - x))


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    """The correctly rounded square root of a scalar, or of each lane."""
    name = f"sqrt.{suffix(x.llvm)}" if isinstance(x, VectorType) else f"sqrt.f{x.bitwidth}"
    return x(x), lambda context, builder, _, args: call_llvm(builder, name, args[0].type, args[0])

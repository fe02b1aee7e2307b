"""`triton.language.extra.cann.libdevice`. Narrow floats are computed in float32, and rounded once."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.core import builtin

from uncann.ascend import missing
from uncann.ascend.triton import kinds
from uncann.ascend.triton.arithmetic import through_torch
from uncann.ascend.triton.cann.guard import on_npu
from uncann.ascend.triton.kinds import Array


def _elementwise(function: Any, result: Any = None, *, takes_float64: bool = True) -> Any:
    """An elementwise function for kernels. `result` is its dtype, if that is not the operands'."""

    def call(*operands: Any, _semantic: Any = None) -> Any:
        tensors = on_npu(_semantic).promoted(*operands)
        if not tensors[0].dtype.is_floating():
            tensors = [_semantic.cast(each, tl.float32) for each in tensors]
        if tensors[0].dtype.is_fp64() and not takes_float64:
            raise TypeError("this function must be given floats of at most 32 bits, got fp64")
        builder, handles = _semantic.builder, [each.handle for each in tensors]
        if result is None:
            return tl.tensor(builder.on_floats(function, *handles), tensors[0].type)
        handle = builder.elementwise(function, *map(builder.widened, handles), kind=result.to_ir(builder))
        return tl.tensor(handle, tensors[0].type.with_element_ty(result))

    return builtin(call)


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: torch.Tensor) -> torch.Tensor:
    """The gamma function.

    It is negative where `floor(x)` is negative and odd, and undefined at the negative integers.
    """
    sign = torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1)
    value = (x.double().lgamma().exp() * sign).to(x.dtype)
    return value.masked_fill((x < 0) & (x == x.floor()), torch.nan)


def _exponent(x: Array) -> Array:
    return np.floor(np.log2(np.abs(x.astype(np.float64)))).astype(x.dtype)


acos, asin, atan, atan2 = map(_elementwise, (np.arccos, np.arcsin, np.arctan, np.arctan2))
acosh, asinh, atanh = map(_elementwise, (np.arccosh, np.arcsinh, np.arctanh))
cosh, sinh, tanh, tan = map(_elementwise, (np.cosh, np.sinh, np.tanh, np.tan))
expm1, log1p, log10, fast_expf = map(_elementwise, (np.expm1, np.log1p, np.log10, np.exp))
pow, hypot, fmod, copysign = map(_elementwise, (np.power, np.hypot, np.fmod, np.copysign))
reciprocal, fast_dividef, ilogb = map(_elementwise, (np.reciprocal, np.divide, _exponent))
trunc, nearbyint, rint, round = map(_elementwise, (np.trunc, np.rint, np.rint, _round_half_away))
erfinv, lgamma, gamma = (_elementwise(through_torch(each)) for each in (torch.erfinv, torch.lgamma, _gamma))
cyl_bessel_i0 = _elementwise(through_torch(torch.i0))
relu = _elementwise(lambda x: np.maximum(x, x.dtype.type(0)))
ldexp = _elementwise(lambda x, n: np.ldexp(x, n.astype(np.int32)))
div_rz = _elementwise(
    lambda a, b: kinds.rounding("fp32", True)(a.astype(np.float64) / b.astype(np.float64)), takes_float64=False
)
isnan, isinf, signbit = (_elementwise(each, tl.int1) for each in (np.isnan, np.isinf, np.signbit))
isfinited = finitef = _elementwise(np.isfinite, tl.int1)
float_as_int = _elementwise(lambda x: x.view(np.int32), tl.int32, takes_float64=False)


@builtin
def nextafter(x: Any, toward: Any, _semantic: Any = None) -> Any:
    """The next float after `x`, in the operands' own dtype."""
    x, toward = on_npu(_semantic).promoted(x, toward)
    if not x.dtype.is_standard_floating():
        raise TypeError(f"nextafter must be given floats of 16 bits or more, got {x.dtype}")
    step = through_torch(lambda a, b: a.view(torch.bfloat16).nextafter(b.view(torch.bfloat16)).view(torch.int16))
    handle = _semantic.builder.elementwise(step if x.dtype.is_bf16() else np.nextafter, x.handle, toward.handle)
    return tl.tensor(handle, x.type)


abs, ceil, cos, div_rn, erf, exp, exp2, fdiv = tl.abs, tl.ceil, tl.cos, tl.div_rn, tl.erf, tl.exp, tl.exp2, tl.fdiv
floor, fma, log, log2, rsqrt, sin, sqrt = tl.floor, tl.fma, tl.log, tl.log2, tl.rsqrt, tl.sin, tl.sqrt
sqrt_rn, umulhi = tl.sqrt_rn, tl.umulhi

__getattr__ = missing.attribute_hook("triton.language.extra.cann.libdevice")

"""The part of the builder that makes types, constants, casts and elementwise operations.

A builder is what Triton's semantic calls for each operation. Its methods' names and parameters are Triton's.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from uncann.ascend.triton import kinds, memory
from uncann.ascend.triton.kinds import Array, held_as, unsigned
from uncann.ascend.triton.program import Program, Shape, Value

Type = str | tuple[str, Shape]
"""A kind, or a block's kind and shape."""


def kind_of(type: Type) -> str:
    return type if isinstance(type, str) else type[0]


def integers(numbers: Any) -> Shape:
    """Plain ints, from numbers that may each be wrapped in a `constexpr`."""
    return tuple(map(operator.index, numbers))


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    """A torch function on arrays, for what NumPy lacks."""
    return lambda *arrays: function(*(torch.from_numpy(np.array(each)) for each in arrays)).numpy()


def _typed(kind: str) -> Callable[[Any], str]:
    return lambda self: kind


def _constant(kind: str) -> Callable[[Any, Any], Value]:
    return lambda self, number: self.number(number, kind)


def _on_floats(function: Callable[..., Array], name: str = "") -> Callable[..., Value]:
    def create(self: "Arithmetic", *operands: Value) -> Value:
        result = self.on_floats(function, *operands)
        result.made_by = name, operands
        return result

    return create


def _on_integers(function: Callable[..., Array], name: str = "", *, on_bits: Any = None) -> Callable[..., Value]:
    """An integer operation. `on_bits` is the same operation modulo 2, where NumPy's on booleans is another."""

    def create(self: "Arithmetic", *operands: Value) -> Value:
        result = self.elementwise(on_bits if on_bits and operands[0].kind == "int1" else function, *operands)
        result.made_by = name, operands
        return result

    return create


def _as_unsigned(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(unsigned(a), unsigned(b)).astype(a.dtype)


def _compare_floats(function: Callable[[Array, Array], Array]) -> Callable[..., Value]:
    return lambda self, a, b: self.elementwise(function, self.widened(a), self.widened(b), kind="int1")


def _compare(function: Callable[[Array, Array], Array]) -> Callable[..., Value]:
    return lambda self, a, b: self.elementwise(function, a, b, kind="int1")


def _compare_unsigned(function: Callable[[Array, Array], Array]) -> Callable[..., Value]:
    return _compare(lambda a, b: function(unsigned(a), unsigned(b)))


def _divide_toward_zero(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _high_half(a: Array, b: Array) -> Array:
    """The high half of the unsigned product, from halves: a b = a1 b1 2^2h + (a1 b0 + a0 b1) 2^h + a0 b0."""
    half = a.dtype.type(4 * a.itemsize)
    low = a.dtype.type((1 << int(half)) - 1)
    a1, a0, b1, b0 = a >> half, a & low, b >> half, b & low
    first = a1 * b0 + (a0 * b0 >> half)
    second = a0 * b1 + (first & low)
    return a1 * b1 + (first >> half) + (second >> half)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """a * b + c. The product of two float32 numbers is exact in float64."""
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)


class Arithmetic(Program):
    get_void_ty, get_int1_ty, get_int8_ty = _typed("void"), _typed("int1"), _typed("int8")
    get_int16_ty, get_int32_ty, get_int64_ty = _typed("int16"), _typed("int32"), _typed("int64")
    get_fp8e4nv_ty, get_fp8e5_ty, get_bf16_ty = _typed("fp8e4nv"), _typed("fp8e5"), _typed("bf16")
    get_half_ty, get_float_ty, get_double_ty = _typed("fp16"), _typed("fp32"), _typed("fp64")

    def get_ptr_ty(self, element: Type, address_space: int) -> str:
        return "*" + kind_of(element)

    def get_block_ty(self, element: str, shape: Any) -> Type:
        return element, integers(shape)

    get_int1 = _constant("int1")
    get_int8 = get_uint8 = _constant("int8")
    get_int16 = get_uint16 = _constant("int16")
    get_int32 = get_uint32 = _constant("int32")
    get_int64 = get_uint64 = _constant("int64")
    get_fp8e4nv, get_fp8e5, get_bf16 = _constant("fp8e4nv"), _constant("fp8e5"), _constant("bf16")
    get_fp16, get_fp32, get_fp64 = _constant("fp16"), _constant("fp32"), _constant("fp64")

    def number(self, number: Any, kind: str) -> Value:
        return self.constant(kinds.scalar(getattr(number, "value", number), kind), kind)

    def get_null_value(self, type: Type) -> Value:
        return self.number(0, kind_of(type))

    def get_all_ones_value(self, type: Type) -> Value:
        return self.number(-1, kind_of(type))

    def widened(self, x: Value) -> Value:
        return self.elementwise(kinds.widening(x.kind), x, kind="fp32") if x.kind in kinds.NARROW else x

    def rounded(self, x: Value, kind: str, *, toward_zero: bool = False) -> Value:
        return x if x.kind == kind else self.elementwise(kinds.rounding(kind, toward_zero), x, kind=kind)

    def on_floats(self, function: Callable[..., Array], *operands: Value) -> Value:
        return self.rounded(self.elementwise(function, *map(self.widened, operands)), operands[0].kind)

    def create_fp_to_fp(self, x: Value, type: Type, rounding: Any = None) -> Value:
        return self.rounded(self.widened(x), kind_of(type), toward_zero=getattr(rounding, "name", "") == "RTZ")

    create_fp_ext = create_fp_trunc = create_fp_to_fp

    def create_int_cast(self, x: Value, type: Type, is_signed: bool) -> Value:
        dtype = held_as(kind := kind_of(type))
        if kind == x.kind:
            return x
        return self.elementwise(lambda a: (a if is_signed else unsigned(a)).astype(dtype), x, kind=kind)

    def create_si_to_fp(self, x: Value, type: Type, read: Callable[[Array], Array] = lambda a: a) -> Value:
        first = "fp32" if kind_of(type) == "fp32" else "fp64"
        dtype = held_as(first)
        return self.rounded(self.elementwise(lambda a: read(a).astype(dtype), x, kind=first), kind_of(type))

    def create_ui_to_fp(self, x: Value, type: Type) -> Value:
        return self.create_si_to_fp(x, type, unsigned)

    def create_fp_to_si(self, x: Value, type: Type, sign: str = "i") -> Value:
        """Convert a float to an integer. To 32 or 64 bits it saturates. To fewer it keeps the low bits of the int32."""
        dtype = held_as(kind := kind_of(type))
        first = np.dtype(f"{sign}{dtype.itemsize}" if dtype.itemsize >= 4 else "i4")
        return self.elementwise(lambda a: kinds.saturated(a, first).astype(dtype), self.widened(x), kind=kind)

    def create_fp_to_ui(self, x: Value, type: Type) -> Value:
        return self.create_fp_to_si(x, type, "u")

    def create_bitcast(self, x: Value, type: Type) -> Value:
        dtype = held_as(kind := kind_of(type))
        return x.seen_as(kind) if dtype == held_as(x.kind) else self.elementwise(lambda a: a.view(dtype), x, kind=kind)

    def create_int_to_ptr(self, x: Value, type: Type) -> Value:
        return self.create_int_cast(x, "int64", False).seen_as(kind_of(type))

    def create_ptr_to_int(self, x: Value, type: Type) -> Value:
        self.written.append(x)
        return self.elementwise(lambda a: a & memory.ADDRESS, x, kind="int64")

    def create_addptr(self, pointer: Value, offset: Value) -> Value:
        size = np.int64(held_as(pointer.kind[1:]).itemsize)
        nbytes = self.elementwise(lambda a: a.astype(np.int64) * size, offset, kind="int64")
        return self.elementwise(operator.add, nbytes, pointer)

    create_fadd, create_fmul = _on_floats(operator.add, "add"), _on_floats(operator.mul, "multiply")
    create_fsub, create_frem, create_fneg = _on_floats(operator.sub), _on_floats(np.fmod), _on_floats(operator.neg)
    create_fdiv = create_precise_divf = _on_floats(operator.truediv)
    create_minnumf, create_minimumf = _on_floats(np.fmin, "fmin"), _on_floats(np.minimum, "minimum")
    create_maxnumf, create_maximumf = _on_floats(np.fmax, "fmax"), _on_floats(np.maximum, "maximum")
    create_fabs, create_floor, create_ceil = _on_floats(np.abs), _on_floats(np.floor), _on_floats(np.ceil)
    create_exp, create_exp2, create_erf = _on_floats(np.exp), _on_floats(np.exp2), _on_floats(through_torch(torch.erf))
    create_log, create_log2 = _on_floats(np.log), _on_floats(np.log2)
    create_sin, create_cos = _on_floats(np.sin), _on_floats(np.cos)
    create_sqrt = create_precise_sqrt = _on_floats(np.sqrt)
    create_rsqrt = _on_floats(lambda x: np.reciprocal(np.sqrt(x)))

    def create_fma(self, a: Value, b: Value, c: Value) -> Value:
        if not kinds.is_float(a.kind):
            return self.create_add(self.create_mul(a, b), c)
        exact = self.elementwise(_fused_multiply_add, *map(self.widened, (a, b, c)), kind="fp64")
        return self.rounded(exact, a.kind)

    def create_clampf(self, x: Value, low: Value, high: Value, propagate_nan: Any) -> Value:
        larger, smaller = (np.maximum, np.minimum) if propagate_nan.name == "ALL" else (np.fmax, np.fmin)
        return self.on_floats(lambda a, b, c: smaller(larger(a, b), c), x, low, high)

    create_add = _on_integers(operator.add, "add", on_bits=operator.xor)
    create_sub = _on_integers(operator.sub, on_bits=operator.xor)
    create_mul = _on_integers(operator.mul, "multiply")
    create_sdiv, create_udiv = _on_integers(_divide_toward_zero), _on_integers(_as_unsigned(operator.floordiv))
    create_srem, create_urem = _on_integers(np.fmod), _on_integers(_as_unsigned(operator.mod))
    create_shl, create_ashr = _on_integers(operator.lshift, on_bits=operator.gt), _on_integers(operator.rshift)
    create_lshr, create_umulhi = _on_integers(_as_unsigned(operator.rshift)), _on_integers(_as_unsigned(_high_half))
    create_and, create_or = _on_integers(operator.and_, "bitwise_and"), _on_integers(operator.or_, "bitwise_or")
    create_xor, create_iabs = _on_integers(operator.xor, "bitwise_xor"), _on_integers(np.abs)
    create_minsi, create_minui = _on_integers(np.minimum, "minimum"), _on_integers(_as_unsigned(np.minimum))
    create_maxsi, create_maxui = _on_integers(np.maximum, "maximum"), _on_integers(_as_unsigned(np.maximum))

    create_icmpEQ, create_icmpNE = _compare(operator.eq), _compare(operator.ne)
    create_icmpSLT, create_icmpSLE = _compare(operator.lt), _compare(operator.le)
    create_icmpSGT, create_icmpSGE = _compare(operator.gt), _compare(operator.ge)
    create_icmpULT, create_icmpULE = _compare_unsigned(operator.lt), _compare_unsigned(operator.le)
    create_icmpUGT, create_icmpUGE = _compare_unsigned(operator.gt), _compare_unsigned(operator.ge)
    create_fcmpOEQ, create_fcmpUNE = _compare_floats(operator.eq), _compare_floats(operator.ne)
    create_fcmpOLT, create_fcmpOLE = _compare_floats(operator.lt), _compare_floats(operator.le)
    create_fcmpOGT, create_fcmpOGE = _compare_floats(operator.gt), _compare_floats(operator.ge)

    def create_select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.elementwise(np.where, condition, a, b)

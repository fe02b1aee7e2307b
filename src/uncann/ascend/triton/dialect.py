"""Where Triton-Ascend's `triton.language` takes more than Triton's."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin
from triton.language.semantic import TritonSemantic

from uncann.ascend.triton import kinds

REPLACED: dict[int, Any] = {}
"""What a kernel on the npu calls in place of each of Triton's functions, by the id of that function."""

_MOST_ELEMENTS = 1 << 20
_is_reading = contextvars.ContextVar("is_reading", default=False)
_count_powers_of_two = tl.core.validate_block_shape


def _count_elements(shape: list[int]) -> int:
    if not _is_reading.get():
        return _count_powers_of_two(shape)
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise TypeError(f"a block's sizes must be constant integers above 0, got {shape}")
    if (count := math.prod(shape)) > _MOST_ELEMENTS:
        raise ValueError(f"a block must have at most {_MOST_ELEMENTS} elements, got {count}")
    return count


tl.core.validate_block_shape = _count_elements


@contextlib.contextmanager
def blocks_of_any_size() -> Iterator[None]:
    """A context in which this thread's blocks may have any size. Triton's must be powers of two."""
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


class Semantic(TritonSemantic):
    def arange(self, start: int, end: int, *, ret_ty: Any = None) -> Any:
        if not (isinstance(start, int) and isinstance(end, int) and start < end):
            return super().arange(start, end)  # which raises
        type = tl.block_type(tl.int32, [end - start])
        return tl.tensor(self.builder.create_make_range(type, start, end), type)

    def logical_and(self, a: Any, b: Any) -> Any:
        return self.and_(self.cast(a, tl.int1), self.cast(b, tl.int1))

    def logical_or(self, a: Any, b: Any) -> Any:
        return self.or_(self.cast(a, tl.int1), self.cast(b, tl.int1))

    def not_(self, x: Any) -> Any:
        """Logical not. Of an integer, it inverts every bit."""
        return self.invert(x)

    def dot_scaled(self, a: Any, a_scale: Any, a_format: Any, b: Any, b_scale: Any, *others: Any) -> Any:
        """A product of MX operands.

        A scale in int8 is the exponent itself. One in uint8 is E8M0, which has 127 added.
        """
        a_scale, b_scale = (
            self.add(scale, 127, False) if getattr(scale, "dtype", None) == tl.int8 else scale
            for scale in (a_scale, b_scale)
        )
        return super().dot_scaled(a, a_scale, a_format, b, b_scale, *others)

    def cast(self, x: Any, dtype: Any, fp_downcast_rounding: Any = None) -> Any:
        """Convert to another dtype. FP8 converts to and from integers too."""
        if (x.dtype.is_fp8() and dtype.scalar.is_int()) or (x.dtype.is_int() and dtype.scalar.is_fp8()):
            x = super().cast(x, tl.float32)
        return super().cast(x, dtype, fp_downcast_rounding)

    def _signed(self, x: Any) -> Any:
        """An index as a signed integer, since the builder is not told its sign."""
        return self.cast(x, tl.int64) if x.dtype.is_int_unsigned() else x

    def gather(self, x: Any, index: Any, axis: int) -> Any:
        return super().gather(x, self._signed(index), axis)

    def histogram(self, x: Any, *others: Any) -> Any:
        return super().histogram(self._signed(x), *others)

    def multiple_of(self, x: Any, values: Any) -> Any:
        return x

    max_contiguous = max_constancy = multiple_of

    def atom_red_typechecking_impl(self, pointer: Any, value: Any, mask: Any, op: str) -> tuple[Any, Any, Any]:
        """Check an atomic's operands, which may have any dtype."""
        if not pointer.dtype.is_ptr():
            raise TypeError(f"atomic_{op} must be given pointers, got {pointer.type}")
        if pointer.dtype.element_ty.is_bool():
            pointer = self.cast(pointer, tl.pointer_type(tl.int8))
        mask = self.to_tensor(True) if mask is None else self.cast(mask, tl.int1)
        return self.broadcast_tensors(pointer, self.cast(value, pointer.dtype.element_ty), mask)

    def _atomic_extreme(self, name: str, pointer: Any, value: Any, mask: Any) -> Any:
        pointer, value, mask = self.atom_red_typechecking_impl(pointer, value, mask, name.lower())
        operation = getattr(ir.ATOMIC_OP, f"U{name}" if value.dtype.is_int_unsigned() else name)
        return tl.tensor(
            self.builder.create_atomic_rmw(operation, pointer.handle, value.handle, mask.handle), value.type
        )

    def atomic_max(self, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        return self._atomic_extreme("MAX", pointer, value, mask)

    def atomic_min(self, pointer: Any, value: Any, mask: Any, *order: Any) -> Any:
        return self._atomic_extreme("MIN", pointer, value, mask)

    def atomic_cas(self, pointer: Any, expected: Any, value: Any, *order: Any) -> Any:
        pointer, value, _ = self.atom_red_typechecking_impl(pointer, value, None, "cas")
        handles = pointer.handle, self.cast(expected, value.dtype).handle, value.handle
        return tl.tensor(self.builder.create_atomic_cas(*handles), value.type)

    def _str_to_dot_input_precision(self, precision: str) -> None:
        """Accept a product's input precision. Each is computed in full float32."""
        if precision.lower() not in ("ieee", "hf32", "tf32"):
            raise ValueError(f"input_precision must be 'ieee', 'hf32' or 'tf32', got {precision!r}")

    def promoted(self, *operands: Any) -> list[Any]:
        """The operands, in one dtype and one shape."""
        first, *others = map(plain, operands)
        for other in others:
            first, _ = self.binary_op_type_checking_impl(first, other)
        first = self.to_tensor(first)
        return [first, *(self.binary_op_type_checking_impl(first, other)[1] for other in others)]


def _replaces(stock: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        REPLACED[id(stock)] = replacement = builtin(function)
        return replacement

    return register


_load = tl.load


@_replaces(tl.load)
def load(*args: Any, care_padding: bool = True, _semantic: Any = None, **kwargs: Any) -> Any:
    """Load a block.

    Without `other`, the masked lanes are 0. With `care_padding=False` they may be anything, so 0 will do.
    """
    return _load(*args, _semantic=_semantic, **kwargs)


@_replaces(tl.cast)
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: Any = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
    _semantic: Any = None,
) -> Any:
    x, dtype, mode = _semantic.to_tensor(input), plain(dtype), plain(overflow_mode)
    if mode not in (None, "trunc", "saturate"):
        raise ValueError(f"overflow_mode must be 'trunc' or 'saturate', got {mode!r}")
    if plain(bitcast):
        return _semantic.bitcast(x, dtype)
    if mode != "saturate" or not dtype.is_int() or dtype.is_bool() or x.dtype.is_bool():
        return _semantic.cast(x, dtype, plain(fp_downcast_rounding))
    builder, is_unsigned = _semantic.builder, x.dtype.is_int_unsigned()
    target, held = np.dtype(dtype.name), kinds.held_as(kind := dtype.to_ir(builder))

    def saturate(a: kinds.Array) -> kinds.Array:
        return kinds.saturated(kinds.unsigned(a) if is_unsigned else a, target).astype(held)

    return tl.tensor(builder.elementwise(saturate, builder.widened(x.handle), kind=kind), x.type.with_element_ty(dtype))


@_replaces(tl.cdiv)
def cdiv(x: Any, div: Any, _semantic: Any = None) -> Any:
    """Division that rounds up. Of constants it is a constant, and it takes floats."""
    if not isinstance(x := plain(x), tl.tensor) and not isinstance(div := plain(div), tl.tensor):
        return tl.constexpr(int(-(-x // div)))
    x, div = _semantic.promoted(x, div)
    if x.dtype.is_int():
        return _semantic.floordiv(_semantic.add(x, _semantic.sub(div, 1, False), False), div)
    return tl.tensor(_semantic.builder.on_floats(lambda a, b: np.ceil(a / b), x.handle, div.handle), x.type)


_max = tl.max


@_replaces(tl.max)
def max(
    input: Any, *args: Any, propagate_nan: Any = False, _semantic: Any = None, _generator: Any = None, **kwargs: Any
) -> Any:
    largest = _generator.call_JitFunction(_max, [input, *args], kwargs)
    mode = plain(propagate_nan)
    if not mode or getattr(mode, "name", "") == "NONE" or isinstance(largest, tl.tuple) or input.dtype.is_int():
        return largest
    has_nan = _generator.call_JitFunction(_max, [_semantic.not_equal(input, input), *args], kwargs)
    return _semantic.where(_semantic.cast(has_nan, tl.int1), math.nan, largest)


def _on_any_float(name: str, method: str) -> None:
    """Extend a function of Triton's, which takes only float32 and float64, to any float."""

    @_replaces(getattr(tl.math, name))
    def function(*operands: Any, _semantic: Any = None, **named: Any) -> Any:
        x, *_ = tensors = _semantic.promoted(*operands, *named.values())
        if x.dtype.is_int() and name in ("floor", "ceil"):
            return x
        if not x.dtype.is_floating():
            raise TypeError(f"tl.{name} must be given floats, got {x.dtype}")
        return tl.tensor(getattr(_semantic.builder, method)(*(each.handle for each in tensors)), x.type)


for _name in ("exp", "exp2", "log", "log2", "cos", "sin", "sqrt", "rsqrt", "erf", "floor", "ceil"):
    _on_any_float(_name, f"create_{_name}")
_on_any_float("sqrt_rn", "create_sqrt")
_on_any_float("div_rn", "create_fdiv")

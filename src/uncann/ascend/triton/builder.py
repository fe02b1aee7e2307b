"""The builder, with the part of it that depends on a launch: the grid, memory and output."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from uncann.ascend.triton import kinds
from uncann.ascend.triton.arithmetic import integers
from uncann.ascend.triton.blocks import Blocks
from uncann.ascend.triton.kinds import Array, held_as, unsigned
from uncann.ascend.triton.memory import Memory
from uncann.ascend.triton.program import Shape, Value, filled

_ATOMICS: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": np.add,
    "FADD": np.add,
    "MAX": np.fmax,
    "MIN": np.fmin,
    "UMAX": lambda old, new: np.where(unsigned(new) > unsigned(old), new, old),
    "UMIN": lambda old, new: np.where(unsigned(new) < unsigned(old), new, old),
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "XCHG": lambda old, new: new,
}


class LaunchState(Memory):
    """What a running program knows beside its registers."""

    def __init__(self, grid: Sequence[int]) -> None:
        super().__init__()
        self.grid: Sequence[int] = grid
        self.program: Sequence[int] = (0, 0, 0)
        self.signals: collections.Counter[Any] = collections.Counter()


def _lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"uncann cannot run {what} on npu tensors")

    return refuse


class KernelBuilder(Blocks):
    def __init__(self, options: Any, module_map: dict[str, Any]) -> None:
        super().__init__()
        self.options, self.module_map = options, module_map
        self.codegen_fns = {"min_dot_size": lambda a, b: (1, 1, 1)}
        self.launch = self.variable("launch")
        """Whatever takes this as an operand is done in each program, and never folded into a constant."""

    def create_get_program_id(self, axis: int) -> Value:
        return self.compute(lambda launch: np.int32(launch.program[axis]), [self.launch], "int32", ())

    def create_get_num_programs(self, axis: int) -> Value:
        return self.compute(lambda launch: np.int32(launch.grid[axis]), [self.launch], "int32", ())

    def _mask(self, mask: Value | None) -> Value | None:
        """The mask, or None if it is known to let everything through."""
        if mask is None or (mask.is_constant and self.registers[mask.register].all()):
            return None
        return self.whole(mask if mask.kind == "int1" else self.elementwise(lambda a: a != 0, mask, kind="int1"))

    def create_masked_load(self, pointers: Value, mask: Value | None, other: Value | None, *hints: Any) -> Value:
        kind, shape, where = pointers.kind[1:], pointers.shape, self.where
        dtype = held_as(kind)
        if (mask := self._mask(mask)) is None:
            operands = [self.launch, pointers]
            return self.compute(lambda launch, p: launch.read(p, dtype, where), operands, kind, shape, pointers.held)

        def load(launch: LaunchState, p: Array, m: Array, fill: Array) -> Array:
            if not shape:
                return launch.read(p, dtype, where) if m else fill
            values = filled(fill, shape)
            values[m] = launch.read(p[m], dtype, where)
            return values

        return self.compute(load, [self.launch, self.whole(pointers), mask, other or self.number(0, kind)], kind, shape)

    def create_load(self, pointers: Value, *hints: Any) -> Value:
        return self.create_masked_load(pointers, None, None)

    def create_masked_store(self, pointers: Value, values: Value, mask: Value | None, *hints: Any) -> Value:
        where, shape = self.where, pointers.shape
        self.written.append(pointers)
        if values.kind[0] == "*":
            values = self.create_ptr_to_int(values, "int64")
        operands = [self.launch, self.whole(pointers), values]
        if (mask := self._mask(mask)) is None:
            return self.compute(lambda launch, p, x: launch.write(p, x, where), operands, "void", ())

        def store(launch: LaunchState, p: Array, x: Array, m: Array) -> None:
            if shape:
                launch.write(p[m], x[m] if x.ndim else x, where)
            elif m:
                launch.write(p, x, where)

        return self.compute(store, [*operands[:2], self.whole(values) if values.held else values, mask], "void", ())

    def create_store(self, pointers: Value, values: Value, *hints: Any) -> Value:
        return self.create_masked_store(pointers, values, None)

    def _atomic(self, combine: Callable[..., Array], pointers: Value, mask: Value, *values: Value) -> Value:
        where, shape = self.where, pointers.shape
        self.written.append(pointers)

        def update(launch: LaunchState, *arrays: Array) -> Array:
            p, m, *operands = (filled(each, shape) for each in arrays)
            before = np.zeros(shape, operands[0].dtype)
            before[m] = launch.update(p[m], [each[m] for each in operands], combine, where)
            return before

        return self.compute(update, [self.launch, pointers, mask, *values], values[0].kind, shape)

    def create_atomic_rmw(self, operation: Any, pointers: Value, values: Value, mask: Value, *order: Any) -> Value:
        combine = _ATOMICS[operation.name]
        if values.kind in kinds.NARROW and operation.name != "XCHG":
            widen, narrow = kinds.widening(values.kind), kinds.rounding(values.kind)
            return self._atomic(lambda old, new: narrow(combine(widen(old), widen(new))), pointers, mask, values)
        return self._atomic(combine, pointers, mask, values)

    def create_atomic_cas(self, pointers: Value, expected: Value, values: Value, *order: Any) -> Value:
        bits = np.dtype(f"i{held_as(values.kind).itemsize}")

        def swap(old: Array, wanted: Array, new: Array) -> Array:
            return np.where(old.view(bits) == wanted.view(bits), new, old)

        return self._atomic(swap, pointers, self.number(True, "int1"), expected, values)

    # A block pointer or a descriptor is a window on a strided tensor. Its register holds the tuple (base, sizes,
    # strides, offsets), and its kind is the pointer's kind, the block's shape and any padding, with spaces between.

    def _window(self, base: Value, parts: Sequence[Sequence[Value]], block: Any, padding: Any = None) -> Value:
        kind = f"{base.kind} {'x'.join(map(str, integers(block)))} {getattr(padding, 'name', '')}"

        def window(launch: LaunchState, pointer: Array, *numbers: Array) -> tuple[Array, ...]:
            return pointer, *np.array([each.item() for each in numbers], np.int64).reshape(3, -1)

        return self.compute(window, [self.launch, base, *(each for part in parts for each in part)], kind, ())

    def create_make_block_ptr(self, base: Value, sizes: Any, strides: Any, offsets: Any, block: Any, _: Any) -> Value:
        return self._window(base, (sizes, strides, offsets), block)

    def create_make_tensor_descriptor(
        self, base: Value, sizes: Any, strides: Any, block: Any, is_signed: bool, padding: Any = None
    ) -> Value:
        return self._window(base, (sizes, strides, [self.number(0, "int32")] * len(sizes)), block, padding)

    def create_advance(self, window: Value, offsets: Sequence[Value]) -> Value:
        return self.compute(lambda w, *steps: (*w[:3], w[3] + steps), [window, *offsets], window.kind, ())

    def _lanes(self, window: Value, checked: Sequence[int] | None) -> tuple[Value, Value]:
        """A block pointer's pointers, and their mask.

        `checked` has the axes whose bounds are kept, and None means all.
        """
        kind, block, _ = window.kind.split(" ")
        shape: Shape = tuple(map(int, block.split("x")))
        axes, size = np.indices(shape, np.int64, sparse=True), held_as(kind[1:]).itemsize

        def pointers(w: Any) -> Array:
            return sum(
                ((axis + start) * (stride * size) for axis, stride, start in zip(axes, *w[2:], strict=True)), w[0]
            )

        def mask(w: Any) -> Array:
            inside = np.ones(shape, bool)
            for axis in range(len(shape)) if checked is None else checked:
                inside &= (axes[axis] >= -w[3][axis]) & (axes[axis] < w[1][axis] - w[3][axis])
            return inside

        return self.compute(pointers, [window], kind, shape), self.compute(mask, [window], "int1", shape)

    def create_tensor_pointer_load(self, window: Value, checked: Any, padding: Any, *hints: Any) -> Value:
        pointers, mask = self._lanes(window, checked)
        pads_with_nan = "PAD_NAN" in (getattr(padding, "name", ""), window.kind.rpartition(" ")[2])
        return self.create_masked_load(
            pointers, mask, self.number(np.nan, pointers.kind[1:]) if pads_with_nan else None
        )

    def create_tensor_pointer_store(self, window: Value, values: Value, checked: Any, *hints: Any) -> Value:
        pointers, mask = self._lanes(window, checked)
        return self.create_masked_store(pointers, values, mask)

    def create_descriptor_load(self, window: Value, offsets: Sequence[Value], *hints: Any) -> Value:
        return self.create_tensor_pointer_load(self.create_advance(window, offsets), None, None)

    def create_descriptor_store(self, window: Value, values: Value, offsets: Sequence[Value]) -> Value:
        return self.create_tensor_pointer_store(self.create_advance(window, offsets), values, None)

    def create_print(self, prefix: str, in_hex: bool, values: Sequence[Value], are_signed: Sequence[bool]) -> Value:
        def show(launch: LaunchState, *arrays: Array) -> None:
            signed = (
                x if x.dtype.kind == "f" or sign else unsigned(x) for x, sign in zip(arrays, are_signed, strict=True)
            )
            with np.printoptions(formatter={"int": hex} if in_hex else None):
                print(f"pid {tuple(launch.program)}{prefix}", *map(np.asarray, signed))

        return self.on_whole(show, [self.launch, *map(self.widened, values)], "void", ())

    def create_assert(self, condition: Value, message: str) -> Value:
        where = self.where

        def check(launch: LaunchState, holds: Array) -> None:
            if not holds.all():
                raise AssertionError(f"{message or 'an assertion failed'}, at {where}")

        return self.compute(check, [self.launch, condition], "void", ())

    def create_assume(self, condition: Value) -> Value:
        return self.create_assert(condition, "what tl.assume was told is false")

    def create_barrier(self) -> None:
        """Do nothing: the lanes of a program are always in step."""

    create_inline_asm = _lacking("inline assembly")
    create_extern_elementwise = _lacking("a function of another backend's libdevice")
    new_block = _lacking("tl.map_elementwise")
    create_descriptor_reduce = create_descriptor_gather = create_descriptor_scatter = _lacking(
        "a descriptor's atomics, gather or scatter"
    )

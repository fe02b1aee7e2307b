"""The part of the builder that reshapes, reduces, scans and multiplies blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uncann.ascend.triton import kinds
from uncann.ascend.triton.arithmetic import Arithmetic, Type, integers
from uncann.ascend.triton.kinds import Array, held_as, unsigned
from uncann.ascend.triton.program import Registers, Shape, Step, Value, filled, run

Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _fold(combine: Combine, arrays: Sequence[Array]) -> list[Array]:
    """Reduce along the first axis, by neighbours, which keeps the order for a function that does not commute."""
    while (count := len(arrays[0])) > 1:
        paired = combine([x[0 : count - 1 : 2] for x in arrays], [x[1::2] for x in arrays])
        arrays = [np.concatenate([y, x[-1:]]) for x, y in zip(arrays, paired, strict=True)] if count % 2 else paired
    return [x[0] for x in arrays]


def _accumulate(combine: Combine, arrays: Sequence[Array]) -> list[Array]:
    """Scan along the first axis.

    After the pass with a distance of d, each place holds the 2 d elements that end there.
    """
    distance = 1
    while distance < len(arrays[0]):
        joined = combine([x[:-distance] for x in arrays], [x[distance:] for x in arrays])
        arrays = [np.concatenate([x[:distance], y]) for x, y in zip(arrays, joined, strict=True)]
        distance *= 2
    return list(arrays)


def _check_alike(what: str, first: Sequence[Value], second: Sequence[Value]) -> None:
    """Refuse two lists of values whose dtypes differ. Triton leaves this to MLIR's verifier."""
    if (found := [", ".join(each.kind for each in values) for values in (first, second)])[0] != found[1]:
        raise TypeError(f"{what} must have the same dtypes, got {found[0]} against {found[1]}")


class Combination:
    """A reduction or a scan, as the front end fills it in: it builds the combining function on scalars."""

    def __init__(self, builder: "Blocks", operands: Sequence[Value], axis: int, *, reverse: bool | None) -> None:
        self.builder, self.operands, self.axis, self.reverse = builder, operands, axis, reverse
        self.steps: list[Step] = []
        self.arguments = [builder.variable(each.kind) for each in [*operands, *operands]]
        self.combined: Sequence[Value] = ()
        self.branches_before = builder.branches

    def get_region(self, index: int) -> "Combination":
        return self

    def arg(self, index: int) -> Value:
        return self.arguments[index]

    def verify(self) -> bool:
        _check_alike("a combining function's results and its blocks", self.combined, self.operands)
        return True

    def get_result(self, index: int) -> Value:
        return self._results[index]

    @functools.cached_property
    def _results(self) -> list[Value]:
        shape = self.operands[0].shape
        shape = shape if self.reverse is not None else shape[: self.axis] + shape[self.axis + 1 :]
        name, operands = self.combined[0].made_by or ("", ())
        if name and set(operands) == set(self.arguments) and operands[0].kind != "int1":
            return [self._by_numpy(getattr(np, name), shape)]
        return self._by_steps(shape)

    def _by_numpy(self, ufunc: Any, shape: Shape) -> Value:
        """Reduce with a ufunc. A narrow float is accumulated in float32, and rounded once."""
        builder, axis, (x,) = self.builder, self.axis, self.operands
        wide = builder.widened(x)
        dtype = held_as(wide.kind)
        method = ufunc.reduce if self.reverse is None else ufunc.accumulate

        def apply(a: Array) -> Array:
            return np.flip(method(np.flip(a, axis), axis, dtype), axis) if self.reverse else method(a, axis, dtype)

        return builder.rounded(builder.on_whole(apply, [wide], wide.kind, shape), x.kind)

    def _by_steps(self, shape: Shape) -> list[Value]:
        """Reduce with the combining function's steps.

        They are elementwise, so take whole arrays, unless they branch.
        """
        builder, axis, reverse, steps = self.builder, self.axis, self.reverse, self.steps
        arguments, combined = ([each.register for each in values] for values in (self.arguments, self.combined))
        operands = [builder.keep(builder.whole(each)) for each in self.operands]
        results = [builder.variable(each.kind, shape) for each in self.operands]
        branches = builder.branches != self.branches_before

        def at_once(registers: Registers, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            for register, array in zip(arguments, [*left, *right], strict=True):
                registers[register] = array
            run(steps, registers)
            return [filled(registers[register], left[0].shape) for register in combined]

        def one_by_one(registers: Registers, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
            places = np.ndindex(left[0].shape)
            found = [at_once(registers, [x[place] for x in left], [x[place] for x in right]) for place in places]
            return [np.stack(column).reshape(left[0].shape) for column in zip(*found, strict=True)]

        def step(registers: Registers) -> None:
            combine = functools.partial(one_by_one if branches else at_once, registers)
            way = slice(None, None, -1 if reverse else 1)
            arrays = [np.moveaxis(registers[register], axis, 0)[way] for register in operands]
            if reverse is None:
                arrays = _fold(combine, arrays)
            else:
                arrays = [np.moveaxis(x[way], 0, axis) for x in _accumulate(combine, arrays)]
            for result, array in zip(results, arrays, strict=True):
                registers[result.register] = array

        builder.steps.append(step)
        return results


class Blocks(Arithmetic):
    def __init__(self) -> None:
        super().__init__()
        self.where = ""
        """The file and line that are being read."""
        self.branches = 0
        """How many branches and loops have been built."""
        self._combining: list[Combination] = []

    def create_make_range(self, type: Type, start: int, end: int) -> Value:
        return self.constant(np.arange(start, end, dtype=np.int32), "int32", (end - start,))

    def create_splat(self, type: tuple[str, Shape], x: Value) -> Value:
        return x.seen_as(shape=type[1])

    def create_broadcast(self, x: Value, shape: Any) -> Value:
        return x.seen_as(shape=integers(shape))

    def create_unsplat(self, x: Value) -> Value:
        return self.compute(lambda a: a.flat[0], [x], x.kind, ())

    def create_expand_dims(self, x: Value, axis: int) -> Value:
        shape, held = ((*sizes[:axis], 1, *sizes[axis:]) for sizes in (x.shape, x.held))
        return self.compute(lambda a: a.reshape(held), [x], x.kind, shape, held) if x.held else x.seen_as(shape=shape)

    def create_reshape(self, x: Value, shape: Any, can_reorder: bool = False) -> Value:
        sizes = integers(shape)
        return self.on_whole(lambda a: a.reshape(sizes), [x], x.kind, sizes)

    def create_trans(self, x: Value, dims: Any) -> Value:
        order = integers(dims)
        return self.on_whole(lambda a: a.transpose(order), [x], x.kind, tuple(x.shape[axis] for axis in order))

    def create_cat(self, a: Value, b: Value) -> Value:
        _check_alike("tl.cat's blocks", [a], [b])
        return self.on_whole(lambda *both: np.concatenate(both), [a, b], a.kind, (a.shape[0] + b.shape[0],))

    def create_join(self, a: Value, b: Value) -> Value:
        _check_alike("tl.join's blocks", [a], [b])
        return self.on_whole(lambda *both: np.stack(both, -1), [a, b], a.kind, (*a.shape, 2))

    def create_split(self, x: Value) -> tuple[Value, Value]:
        x, shape = self.whole(x), x.shape[:-1]
        return self.compute(lambda a: a[..., 0], [x], x.kind, shape), self.compute(
            lambda a: a[..., 1], [x], x.kind, shape
        )

    def create_gather(self, x: Value, index: Value, axis: int) -> Value:
        """Gather from a block.

        Kernels leave any number in the lanes that they mask later, so an index outside gives 0.
        """
        size, zero = x.shape[axis], held_as(x.kind).type(0)

        def gather(a: Array, indices: Array) -> Array:
            inside = (indices >= 0) & (indices < size)
            return np.where(inside, np.take_along_axis(a, indices * inside, axis), zero)

        return self.on_whole(gather, [x, index], x.kind, index.shape)

    def create_histogram(self, x: Value, bins: int, mask: Value | None = None) -> Value:
        def count(a: Array, counted: Array = True) -> Array:
            return np.bincount(a[counted & (a >= 0) & (a < bins)], minlength=bins).astype(np.int32)

        return self.on_whole(count, [x] if mask is None else [x, mask], "int32", (bins,))

    def create_dot(self, a: Value, b: Value, total: Value, *precision: Any) -> Value:
        """A matrix product.

        Narrow floats are multiplied and added in float32. Sums of int8 products are exact in float64.
        """
        if kinds.is_float(a.kind):
            product = self.on_whole(np.matmul, [a := self.widened(a), self.widened(b)], a.kind, total.shape)
            return self.rounded(self.elementwise(np.add, self.widened(total), product), total.kind)

        def exact(x: Array, y: Array) -> Array:
            return (x.astype(np.float64) @ y.astype(np.float64)).astype(np.int64).astype(np.int32)

        return self.create_add(self.on_whole(exact, [a, b], "int32", total.shape), total)

    def _scaled(self, x: Value, scale: Value | None, format: Any, packed_axis: int, axis: int) -> Value:
        """An MX operand in float32. `axis` is the one that the product sums over, and is the scale's last."""
        if format.name == "E2M1":
            shape = list(x.shape)
            shape[packed_axis] *= 2

            def unpack(codes: Array) -> Array:
                return _E2M1[np.stack([codes & 15, unsigned(codes) >> 4], packed_axis)].reshape(shape)

            x = self.on_whole(unpack, [x], "fp32", tuple(shape))
        x = self.widened(x)
        if scale is None:
            return x
        if not kinds.is_float(scale.kind):  # E8M0: 2^(code - 127), and 255 is NaN
            powers = np.append(np.exp2(np.arange(-127.0, 128)), np.nan).astype(np.float32)
            scale = self.elementwise(lambda codes: powers[codes], scale, kind="fp32")
        block = x.shape[axis] // scale.shape[-1]
        operands = [x, self.widened(scale)]
        return self.on_whole(lambda a, s: a * s.repeat(block, -1).swapaxes(-1, axis), operands, "fp32", x.shape)

    def create_dot_scaled(self, *arguments: Any) -> Value:
        a, a_scale, a_format, b, b_scale, b_format, _, a_packs_k, b_packs_k, total = arguments
        a = self._scaled(a, a_scale, a_format, -1 if a_packs_k else -2, -1)
        return self.create_dot(a, self._scaled(b, b_scale, b_format, -2 if b_packs_k else -1, -2), total)

    def create_reduce(self, operands: Sequence[Value], axis: int) -> Combination:
        return Combination(self, operands, axis, reverse=None)

    def create_scan(self, operands: Sequence[Value], axis: int, reverse: Any) -> Combination:
        return Combination(self, operands, axis, reverse=bool(reverse))

    def get_insertion_point(self) -> list[Step]:
        return self.steps

    def restore_insertion_point(self, steps: list[Step]) -> None:
        self.steps = steps

    def create_block_with_parent(self, combination: Combination, types: Any) -> Combination:
        self._combining.append(combination)
        self.steps = combination.steps
        return combination

    def create_reduce_ret(self, *combined: Value) -> None:
        self._combining.pop().combined = combined

    create_scan_ret = create_reduce_ret

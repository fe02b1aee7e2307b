"""A kernel as a list of NumPy calls on numbered registers, and the control flow between such lists."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from uncann.ascend.triton.kinds import Array, held_as

Shape = tuple[int, ...]
Registers = list[Any]
Step = Callable[[Registers], None]

LARGE = 1 << 14
"""An array of so many elements is dropped after its last use. `tl.sort` alone makes a thousand arrays and more."""


class Value:
    """What Triton's front end calls a handle.

    A broadcast costs nothing: the register keeps the smaller array, whose shape is `held`, and NumPy broadcasts it in
    the next operation. `held` has no dimensions, or as many as `shape`.
    """

    __slots__ = ("held", "is_constant", "kind", "made_by", "register", "shape")

    def __init__(self, register: int, kind: str, shape: Shape, held: Shape, is_constant: bool = False) -> None:
        self.register, self.kind, self.shape, self.held, self.is_constant = register, kind, shape, held, is_constant
        self.made_by: tuple[str, Sequence[Value]] | None = None
        """For an operation that a reduction may be made of, its name and operands."""

    def seen_as(self, kind: str | None = None, shape: Shape | None = None) -> "Value":
        return Value(self.register, kind or self.kind, shape or self.shape, self.held, self.is_constant)


class Returned(Exception):
    """A function has met a `return` under a condition."""


def run(steps: Sequence[Step], registers: Registers) -> None:
    for step in steps:
        step(registers)


def _step(function: Callable[..., Any], result: int, operands: Sequence[int]) -> Step:
    """One call as a step. A program's time goes mostly to these, so the common numbers of operands are written out."""
    if len(operands) == 1:
        (a,) = operands

        def step(registers: Registers) -> None:
            registers[result] = function(registers[a])
    elif len(operands) == 2:
        a, b = operands

        def step(registers: Registers) -> None:
            registers[result] = function(registers[a], registers[b])
    else:

        def step(registers: Registers) -> None:
            registers[result] = function(*[registers[each] for each in operands])

    return step


def _then_dropping(step: Step, dead: set[int]) -> Step:
    def longer(registers: Registers) -> None:
        step(registers)
        for register in dead:
            registers[register] = None

    return longer


def filled(x: Array, shape: Shape) -> Array:
    """`x`, broadcast to a shape, in a third of the time of `np.broadcast_to`."""
    whole = np.empty(shape, x.dtype)
    whole[...] = x
    return whole


class Program:
    """A kernel's steps. No step changes an array, so registers may share them, and constants serve every launch."""

    def __init__(self) -> None:
        self.registers: Registers = []
        """The registers that a launch starts with: the constants, and None for the rest."""
        self.steps: list[Step] = []
        """The steps of the block that is being built."""
        self.written: list[Value] = []
        """The pointers that are stored through, or that become integers, after which anything may be."""
        self._sources: dict[int, set[int]] = collections.defaultdict(set)
        self._scope = object()
        """Stands for the branch or the loop's body that is being built."""
        self._droppers: dict[int, tuple[object, set[int]]] = {}
        """For each large register that will be dropped, its scope, and all that the last step to use it drops."""

    def keep(self, value: Value) -> int:
        """A value's register, which is then never dropped. This is for a step that does not come from `compute`."""
        if found := self._droppers.pop(value.register, None):
            found[1].remove(value.register)
        return value.register

    def _dropped_after(self, result: Value, operands: Iterable[Value]) -> set[int]:
        """The large registers of which a new step is the last use so far. Later steps take theirs out of this set.

        One that another scope reads is kept, since a loop may read it again.
        """
        dead = {result.register} if math.prod(result.held) >= LARGE else set()
        for value in (each for each in operands if each.register in self._droppers):
            if self._droppers[value.register][0] is self._scope:
                dead.add(value.register)
            self.keep(value)
        self._droppers.update(dict.fromkeys(dead, (self._scope, dead)))
        return dead

    def _derive(self, result: Value, operands: Iterable[Value]) -> None:
        if result.kind[0] == "*":
            self._sources[result.register].update(each.register for each in operands if each.kind[0] == "*")

    def origins(self, pointers: Iterable[Value]) -> set[int]:
        """The registers of these pointers, and of all the pointers that they may have been made from."""
        found: set[int] = set()
        new = {each.register for each in pointers}
        while new:
            found |= new
            new = {source for register in new for source in self._sources.get(register, ())} - found
        return found

    def variable(self, kind: str, shape: Shape = (), held: Shape | None = None) -> Value:
        self.registers.append(None)
        return Value(len(self.registers) - 1, kind, shape, shape if held is None else held)

    def constant(self, array: Array, kind: str, shape: Shape = (), held: Shape | None = None) -> Value:
        value = self.variable(kind, shape, held)
        self.registers[value.register], value.is_constant = array, True
        return value

    def compute(
        self, function: Callable[..., Any], operands: Sequence[Value], kind: str, shape: Shape, held: Any = None
    ) -> Value:
        """Add a step that calls `function`.

        If all the operands are constants, `function` is called now. So one with an effect must take a variable.
        """
        if all(each.is_constant for each in operands):
            return self.constant(function(*(self.registers[each.register] for each in operands)), kind, shape, held)
        self._derive(result := self.variable(kind, shape, held), operands)
        step = _step(function, result.register, [each.register for each in operands])
        self.steps.append(_then_dropping(step, dead) if (dead := self._dropped_after(result, operands)) else step)
        return result

    def elementwise(self, function: Callable[..., Any], *operands: Value, kind: str | None = None) -> Value:
        shape = max((each.shape for each in operands), key=len)
        held = np.broadcast_shapes(*(each.held for each in operands))
        return self.compute(function, operands, kind or operands[-1].kind, shape, held)

    def whole(self, value: Value) -> Value:
        """A value with its broadcasts carried out."""
        shape = value.shape
        return value if value.held == shape else self.compute(lambda x: filled(x, shape), [value], value.kind, shape)

    def on_whole(self, function: Callable[..., Any], operands: Sequence[Value], kind: str, shape: Shape) -> Value:
        return self.compute(function, [self.whole(each) for each in operands], kind, shape)

    @contextlib.contextmanager
    def block(self, steps: list[Step] | None = None, *, inlined: bool = False) -> Iterator[list[Step]]:
        """A context whose steps go to a list of their own, for a branch, a loop or an `inlined` call to take."""
        outer = self.steps, self._scope
        self.steps, self._scope = [] if steps is None else steps, self._scope if inlined else object()
        try:
            yield self.steps
        finally:
            self.steps, self._scope = outer

    def variables_like(self, values: Sequence[Value]) -> list[Value]:
        return [self.variable(each.kind, each.shape) for each in values]

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        """Assign all the values at once, since a loop may swap its variables."""
        for target, value in zip(targets, values, strict=True):
            self._derive(target, [value])
        pairs = [(a.register, self.keep(self.whole(b))) for a, b in zip(targets, values, strict=True) if a is not b]

        def step(registers: Registers) -> None:
            for target, array in [(target, registers[source]) for target, source in pairs]:
                registers[target] = array

        if pairs:
            self.steps.append(step)

    def branch(self, condition: Value, then: list[Step], otherwise: list[Step]) -> None:
        test = condition.register
        self.steps.append(lambda registers: run(then if registers[test] else otherwise, registers))

    def count(self, counter: Value, bounds: Sequence[Value], body: list[Step], *, down: bool) -> None:
        """Add a counting loop. As in compiled Triton, it counts down only if its step is a negative constant."""
        number, target, places = held_as(counter.kind).type, counter.register, [each.register for each in bounds]

        def step(registers: Registers) -> None:
            start, stop, stride = (registers[place].item() for place in places)
            if stride <= 0 and not down:
                if start < stop:
                    raise ValueError(f"a loop from {start} to {stop} must have a step above 0, got {stride}")
                return
            for index in range(start, stop, stride):
                registers[target] = number(index)
                for each in body:
                    each(registers)

        self.steps.append(step)

    def repeat(self, test: list[Step], condition: Value, body: list[Step]) -> None:
        def step(registers: Registers) -> None:
            run(test, registers)
            while registers[condition.register]:
                run(body, registers)
                run(test, registers)

        self.steps.append(step)

    def leave(self) -> None:
        def step(registers: Registers) -> None:
            raise Returned

        self.steps.append(step)

    def call(self, body: list[Step]) -> None:
        """Add the call of a function that may `leave`."""

        def step(registers: Registers) -> None:
            with contextlib.suppress(Returned):
                run(body, registers)

        self.steps.append(step)

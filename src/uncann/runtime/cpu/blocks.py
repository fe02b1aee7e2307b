"""Rows as blocks of 32 lanes, with conversions and tails hidden.

`p[at]` reads the block `at` and `p[at] = v` writes it. Floats of any dtype arrive as float32 and are rounded to nearest
even on the way back; integers pass as they are. Lanes past the end of a row read as zero and are not written.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types
from numba.extending import overload

from uncann.runtime.cpu.floats import from_bfloat16, from_bfloat16_in_order, from_float16, to_bfloat16, to_float16
from uncann.runtime.cpu.inlining import INLINED, inline, keep_out_of_line
from uncann.runtime.cpu.pointer import PointerType, Ptr, load, retype, seek, store
from uncann.runtime.cpu.target import BYTE_LANES, REGISTER_LANES
from uncann.runtime.cpu.vector import Vec, ordered_like, splat

LANES = 32

# With AVX-512 a block is only two registers of floats, or half a register of bytes. Each instruction then waits for the
# one before it, and a loop's branches weigh twice as much.
SPAN = 2 * LANES if BYTE_LANES > LANES else LANES

WEIGHT_KINDS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}


class Block(NamedTuple):
    """Elements `start` to `start + size` of a row, with `0 < size <= LANES`."""

    start: int
    size: int


class Span(NamedTuple):
    """A `Block` of up to `SPAN` lanes, for steps that treat all lanes alike."""

    start: int
    size: int


_LANES_OF: dict[Any, int] = {Block: LANES, Span: SPAN}


class Weights(NamedTuple):
    """A row of floats whose dtype is looked at as the kernel runs, so that it adds no compiled variants."""

    data: Ptr
    kind: int


@inline
def block_at(start: int, end: int) -> Block:
    """The block from `start` of a row that ends at `end`."""
    return Block(start, min(end - start, LANES))


@inline
def span_at(start: int, end: int) -> Span:
    return Span(start, min(end - start, SPAN))


def fold(step: Callable[..., Any], unit: type = Block) -> Callable[..., Any]:
    """Turn `state = step(at, state, *args)` into `state = loop(length, state, *args)`, over each block of a row.

    The step is inlined twice. In the loop over whole blocks the size is a constant, so all tail handling folds away.
    """
    step, lanes = inline(step), _LANES_OF[unit]

    @inline
    def loop(length: int, state: Any, *args: Any) -> Any:
        keep_out_of_line()
        start, whole = 0, length & -lanes
        while start < whole:  # `range` would keep a second counter
            state = step(unit(start, lanes), state, *args)
            start += lanes
        if whole < length:
            state = step(unit(whole, length - whole), state, *args)
        return state

    return loop


def blockwise(step: Callable[..., None], unit: type = Block) -> Callable[..., None]:
    """`fold` without a state: turn `step(at, *args)` into `loop(length, *args)`."""
    step = inline(step)
    loop = fold(lambda at, state, *args: step(at, *args), unit)
    return inline(lambda length, *args: loop(length, None, *args))


def spanwise(step: Callable[..., None]) -> Callable[..., None]:
    """`blockwise`, a `Span` at a time."""
    return blockwise(step, Span)


def by_element(**cases: Callable[..., Any]) -> Callable[..., Any]:
    """A function `f(p, ...)` for kernels, which is the case named by the dtype that `p` points to."""

    def function(*args: Any) -> Any:
        raise NotImplementedError("only kernels can call this function")

    overload(function, jit_options=INLINED, strict=False)(lambda p, *args: cases[p.element])
    return function


widen = by_element(
    bfloat16=lambda p, raw: from_bfloat16_in_order(raw),
    float16=lambda p, raw: from_float16(raw),
    float32=lambda p, raw: raw,
)
"""`widen(p, load(p, ...))`: floats of any dtype and lane count, as float32 in natural order."""


def _lanes(p: types.Type, at: types.Type) -> int | None:
    return _LANES_OF.get(getattr(at, "instance_class", None)) if isinstance(p, PointerType) else None


@overload(operator.getitem, jit_options=INLINED, strict=False)
def _load_block(p: Any, at: Any) -> Any:
    if not (lanes := _lanes(p, at)):
        return None
    if convert := {"bfloat16": from_bfloat16, "float16": from_float16}.get(p.element):
        return lambda p, at: convert(load(p, at.start, at.size, lanes))
    return lambda p, at: load(p, at.start, at.size, lanes)


@overload(operator.setitem, jit_options=INLINED, strict=False)
def _store_block(p: Any, at: Any, v: Any) -> Any:
    if not _lanes(p, at):
        return None
    if narrow := {"bfloat16": to_bfloat16, "float16": to_float16}.get(p.element):
        return lambda p, at, v: store(p, at.start, at.size, narrow(v))
    return lambda p, at, v: store(p, at.start, at.size, v)


@inline
def zeros() -> Vec:
    return splat(0.0, np.float32, LANES)


@inline
def register() -> Vec:
    return splat(0.0, np.float32, REGISTER_LANES)


@inline
def load_weights(weights: Weights, start: int, at: Block, partner: Vec) -> Vec:
    """The block `at` of the weights from `start` on, laid out to be combined with `partner`."""
    if weights.kind == 0:
        return ordered_like(seek(retype(weights.data, "bfloat16"), 0, start)[at], partner)
    if weights.kind == 1:
        return ordered_like(seek(retype(weights.data, "float16"), 0, start)[at], partner)
    return ordered_like(seek(retype(weights.data, "float32"), 0, start)[at], partner)


@inline
def store_weights(weights: Weights, start: int, at: Block, v: Vec) -> None:
    """The inverse of `load_weights`."""
    at = Block(start + at.start, at.size)
    if weights.kind == 0:
        retype(weights.data, "bfloat16")[at] = v
    elif weights.kind == 1:
        retype(weights.data, "float16")[at] = v
    else:
        retype(weights.data, "float32")[at] = v

"""Where slices and joins of an MX tensor's values fall in its codes and its scales."""

import operator
from collections.abc import Sequence
from typing import Any

from uncann.mx.formats import BLOCK, FORMATS


def _for_each_dimension(index: Any, rank: int) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        if isinstance(entry, bool) or not (entry is ... or isinstance(entry, slice) or hasattr(entry, "__index__")):
            raise TypeError(f"index must be made of ints, slices and ..., got {type(entry).__name__}")
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    given = len(entries) - len(ellipses)
    if given > rank or len(ellipses) > 1:
        raise IndexError(f"index must have at most {rank} entries and one ..., got {index}")
    place = ellipses[0] if ellipses else given
    return [*entries[:place], *[slice(None)] * (rank - given), *entries[place + 1 :]]


def _in_units(entry: Any, length: int, unit: int, dim: int, units: str) -> slice:
    """A slice of values as one of the units that hold them. It may end anywhere in its last unit."""
    start, stop, step = entry.indices(length) if isinstance(entry, slice) else (0, 0, 0)
    if step != 1 or (start % unit and stop > start):
        expected = f"a slice with a step of 1 that starts at a multiple of {unit}, where {units} start"
        raise IndexError(f"index must be, in dimension {dim}, {expected}, got {entry}")
    return slice(start // unit, -(-stop // unit)) if stop > start else slice(0, 0)


def split_index(index: Any, shape: Sequence[int], fmt: str, axis: int) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
    """The index into the codes, the one into the scales, and the axis of the result."""
    entries = _for_each_dimension(index, len(shape))
    entries = [entry if isinstance(entry, slice) else operator.index(entry) for entry in entries]
    dim, last = axis % len(shape), len(shape) - 1
    codes, scales = list(entries), list(entries)
    scales[dim] = _in_units(entries[dim], shape[dim], BLOCK, dim, "blocks")
    if FORMATS[fmt].bits == 4:
        codes[last] = _in_units(entries[last], shape[last], 2, last, "FP4's bytes")
        if len(range(shape[last])[entries[last]]) % 2:
            raise IndexError(f"index must take an even number of FP4 values in dimension {last}, got {entries[last]}")
    dropped = [place for place, entry in enumerate(entries) if isinstance(entry, int)]
    axis += sum(place > dim for place in dropped) if axis < 0 else -sum(place < dim for place in dropped)
    return tuple(codes), tuple(scales), axis


def check_join(layouts: Sequence[tuple[Sequence[int], str, int]], dim: int) -> None:
    """Check that parts can be joined along `dim`.

    `layouts` has each part's shape, format and axis. `dim` and the axes count from the front.
    """
    first, fmt, axis = layouts[0]
    for place, (shape, own_fmt, own_axis) in enumerate(layouts):
        name = f"parts[{place}]"
        if (own_fmt, own_axis) != (fmt, axis):
            raise ValueError(
                f"{name} must be {fmt!r} along axis {axis}, like the first, got {own_fmt!r} along {own_axis}"
            )
        if len(shape) != len(first) or any(
            a != b for d, (a, b) in enumerate(zip(shape, first, strict=True)) if d != dim
        ):
            raise ValueError(f"{name} must have shape {tuple(first)} but for dimension {dim}, got {tuple(shape)}")
        if dim == axis and shape[dim] % BLOCK and place < len(layouts) - 1:
            raise ValueError(
                f"{name} must end with a whole block of {BLOCK}, as another follows, got {shape[dim]} values"
            )

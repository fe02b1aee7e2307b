"""Coefficients, with one token to a lane.

A token has a few dozen of them, in steps that depend on each other. So the kernels take a *group* of tokens at once,
and keep each coefficient as a *plane*: a vector of its value for every token. No lane ever meets another.
"""

import numpy as np

from uncann.runtime.cpu.arrays import Vecs
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.pointer import Ptr, present
from uncann.runtime.cpu.vector import Vec, splat

GROUP = 16


@inline
def plane(value: float) -> Vec:
    return splat(value, np.float32, GROUP)


@inline
def gather(planes: Vecs, count: int, source: Ptr, first: int, tokens: int) -> None:
    """Fill planes from a dense `[T, count]`, from row `first` on. Spare lanes are zero, as all are without `source`."""
    keep_out_of_line()
    for index in range(count):
        planes[index] = plane(0.0)
    if present(source):
        for token in range(tokens):
            for index in range(count):
                planes[index, token] = source[(first + token) * count + index]


@inline
def scatter(planes: Vecs, count: int, target: Ptr, first: int, tokens: int) -> None:
    """The inverse of `gather`. An absent `target` gets nothing."""
    keep_out_of_line()
    if present(target):
        for token in range(tokens):
            for index in range(count):
                target[(first + token) * count + index] = planes[index, token]

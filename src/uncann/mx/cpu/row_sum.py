"""Sums over a row in the Ascend 950's order, which makes `rstd` the vendor's to the bit on every CPU.

The row is padded with zeros to a power of two, at least 128, and its second half is added to its first. Neighbours are
then added level by level, except that a row padded to 16384 folds its 128 partial sums in half once more. On vectors
this costs about as much as a running sum, and it has the accuracy of pairwise summation.
"""

from collections.abc import Callable
from typing import Any

from uncann.runtime.cpu.blocks import LANES, Block, block_at, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import evens_odds, reduce_sum
from uncann.runtime.cpu.pointer import Ptr, stack, store
from uncann.runtime.cpu.vector import Vec

_SPAN = 8192  # of a half row, reduced in one buffer
_BUFFER = _SPAN // 2
_LEVELS = 64


@inline
def _store_neighbour_sums(sums: Ptr, start: int, v: Vec) -> None:
    evens, odds = evens_odds(v)
    store(sums, start >> 1, LANES, evens + odds)


@inline
def _reduce(sums: Ptr, count: int, fold: bool) -> float:
    while count > LANES:
        for start in range(0, count, LANES):
            _store_neighbour_sums(sums, start, sums[Block(start, LANES)])
        count >>= 1
        if fold and count == 128:
            count = 64
            for start in range(0, count, LANES):
                sums[Block(start, LANES)] += sums[Block(start + count, LANES)]
    return reduce_sum(sums[Block(0, LANES)])


def row_sum(term: Callable[..., Vec]) -> Callable[..., float]:
    """Turn `term(at, *args)`, which must be zero past the row's end, into `total(length, *args)`."""
    term = inline(term)

    @inline
    def total(length: int, *args: Any) -> float:
        keep_out_of_line()
        sums, pending = stack("float32", _BUFFER), stack("float32", _LEVELS)
        half = 64
        while 2 * half < length:
            half *= 2
        span, level = min(half, _SPAN), 0
        for piece in range(half // span):
            first = piece * span
            both = max(0, min(span, (length - half - first) & -LANES))  # up to here, both halves have whole blocks
            for start in range(0, both, LANES):
                low, high = Block(first + start, LANES), Block(half + first + start, LANES)
                _store_neighbour_sums(sums, start, term(low, *args) + term(high, *args))
            for start in range(both, span, LANES):
                near, far = first + start, half + first + start
                if near + LANES <= length <= far:
                    v = term(Block(near, LANES), *args)
                else:
                    v = zeros()
                    for position in (near, far):
                        if position < length:
                            v += term(block_at(position, length), *args)
                _store_neighbour_sums(sums, start, v)
            # Pieces continue the tree like a binary counter: each carry adds two neighbours of one level.
            partial, level = _reduce(sums, span >> 1, half == _SPAN), 0
            while (piece >> level) & 1:
                partial += pending[level]
                level += 1
            pending[level] = partial
        return pending[level]

    return total

"""m = phi @ v and the sum of v's squares, for a group of tokens: nearly all of pre's arithmetic.

phi is read as it is stored, so nothing is repacked, and the dot products run along the vector lanes. A *chunk* of four
tokens is widened to float32 in the first cache level, and phi's rows pass over it three at a time: twelve accumulators,
three registers of phi and one of v are AVX2's sixteen, with seven loads for twelve multiply-adds. With 32 registers it
is eight tokens, which halves the reads of phi.

Every dot product is summed in one order, whatever the tile or the batch: each lane along its chunk, then the chunks in
turn, then the lanes.
"""

from collections.abc import Callable

from uncann.mhc.cpu.operands import MAX_LOGITS, Streams, at_token, stream
from uncann.mhc.cpu.planes import GROUP, plane
from uncann.runtime.cpu.arrays import Vecs, vectors
from uncann.runtime.cpu.blocks import LANES, Block, fold, register, widen, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, load, prefetch, seek, stack
from uncann.runtime.cpu.products import dot_step
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.cpu.vector import Vec, muladd

TILE_TOKENS = 4
_MOST_TOKENS = REGISTERS // 4
_TILE_ROWS = 3
_LONE_ROWS = 8  # for one token: two multiply-add units, each four deep
_VALUES = 4096  # half of a 32 KiB cache, and the rows of phi that pass take up to 12 KiB
_CHUNK = _VALUES // _MOST_TOKENS
_PASSES = 8 // _MOST_TOKENS  # that prefetch one token's chunk, so that the eight of four streams cover the next tile
_TOTALS = (MAX_LOGITS + _LONE_ROWS) * GROUP


@fold
def _widen_chunk(at: Block, squares: Vec, x: Ptr, values: Ptr) -> Vec:
    v = widen(x, load(x, at.start, at.size, LANES))
    values[Block(at.start, LANES)] = v  # with the zeros past the end
    return muladd(v, v, squares)


def _tile(tokens: int, rows: int) -> Callable[..., None]:
    """A function that adds the products of so many tokens and rows of phi, over one chunk, to their totals."""
    products, step = tokens * rows, dot_step(tokens, rows, _CHUNK)

    @inline
    def multiply(totals: Vecs, values: Ptr, phi: Ptr, last: int, size: int, upcoming: Ptr) -> None:
        keep_out_of_line()
        sums = vectors(register(), products)
        for index in range(products):
            sums[index] = register()
        start = 0
        while start < size & -LANES:
            prefetch(upcoming, start >> (_PASSES - 1), 1)
            for offset in range(0, LANES, REGISTER_LANES):
                step(sums, values, phi, last, start + offset, REGISTER_LANES)
            start += LANES
        while start < size:
            step(sums, values, phi, last, start, min(size - start, REGISTER_LANES))
            start += REGISTER_LANES
        for row in range(rows):
            for token in range(tokens):
                totals[row * GROUP + token] += sums[row * tokens + token]

    return multiply


_multiply_tile, _multiply_lone = _tile(TILE_TOKENS, _TILE_ROWS), _tile(1, _LONE_ROWS)
_multiply_most = _tile(_MOST_TOKENS, _TILE_ROWS) if _MOST_TOKENS > TILE_TOKENS else _multiply_tile


@inline
def project(m: Vecs, x: Streams, tokens: int, n: int, width: int, phi: Ptr, rows: int) -> Vec:
    """Fill the `rows` planes of `m` from the first `tokens` tokens of `x`. Returns their sums of squares."""
    keep_out_of_line()
    values, totals, squares = stack("float32", _VALUES), vectors(register(), _TOTALS), vectors(zeros(), GROUP)
    for index in range((rows + _LONE_ROWS) * GROUP):
        totals[index] = register()
    for token in range(tokens):
        squares[token] = zeros()

    for i in range(n):
        for column in range(0, width, _CHUNK):
            size, chunk = min(_CHUNK, width - column), seek(stream(x, i), 0, column)
            weights = seek(phi, 0, i * width + column)
            following = seek(chunk, 0, _CHUNK) if column + _CHUNK < width else stream(x, i + 1)
            if column + _CHUNK >= width and i == n - 1:
                following = at_token(x, tokens, 0).first
            for first in range(0, tokens, _MOST_TOKENS):
                count = min(_MOST_TOKENS, tokens - first)
                for token in range(count):
                    widened = seek(values, 0, token * _CHUNK)
                    squares[first + token] += _widen_chunk(size, zeros(), seek(chunk, first + token, 0), widened)
                upcoming = seek(chunk, first + _MOST_TOKENS, 0) if first + _MOST_TOKENS < tokens else following
                if count == 1:
                    for row in range(0, rows, _LONE_ROWS):
                        sums = totals + (row * GROUP + first)
                        _multiply_lone(sums, values, seek(weights, row, 0), rows - 1 - row, size, upcoming)
                    continue
                for index in range(count * _CHUNK, (count + -count % TILE_TOKENS) * _CHUNK, LANES):
                    values[Block(index, LANES)] = zeros()
                for row in range(0, rows, _TILE_ROWS):
                    passed, sums = row // _TILE_ROWS, totals + (row * GROUP + first)
                    ahead = seek(upcoming, passed // _PASSES % _MOST_TOKENS, passed % _PASSES * (size // _PASSES))
                    if count > TILE_TOKENS:
                        _multiply_most(sums, values, seek(weights, row, 0), rows - 1 - row, size, ahead)
                    else:
                        _multiply_tile(sums, values, seek(weights, row, 0), rows - 1 - row, size, ahead)

    result = vectors(plane(0.0), 1)
    result[0] = plane(0.0)
    for row in range(rows):
        m[row] = plane(0.0)
    for token in range(tokens):
        result[0, token] = reduce_sum(squares[token])
        for row in range(rows):
            m[row, token] = reduce_sum(totals[row * GROUP + token])
    return result[0]

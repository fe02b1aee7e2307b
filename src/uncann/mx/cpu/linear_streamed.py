"""`mx_linear` for a few tokens: the weights stream from memory, and are decoded and used in registers.

The dot products run along the vector lanes. x is widened once, into the order in which weights come out of `decode`.
"""

from collections.abc import Callable

from torch import Tensor

from uncann.mx.cpu.linear_operands import Decoding, Packed, Shape, code_bytes, decode, from_row, store_sums
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, load_weights, register, zeros
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line, unrolled
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import accumulate_products, reduce_sum
from uncann.runtime.cpu.pointer import Ptr, prefetch
from uncann.runtime.cpu.target import REGISTERS
from uncann.runtime.definition import Run

_GROUP = 4  # tokens that share a decoded block
_GROUP_ROWS = REGISTERS // 8  # their sums take half the registers
_LONE_ROWS = 4  # enough chains to hide a multiply-add's latency behind the decoding
_AHEAD = 2  # tiles of rows that are on their way from memory


def _tile(tokens: int, rows: int) -> Callable[..., None]:
    """A function that fills `totals[token, row]` for up to 32 rows, so many at a time."""
    products, span = tokens * rows, rows * LANES

    @unrolled(rows)
    def step(row: int, at: Block, sums: Vecs, values: Vecs, weight: Packed, last: int) -> None:
        w = decode(weight, min(row, last), at)  # rows past the last repeat it
        for token in range(tokens):
            v = values[(at.start >> 5) * _GROUP + token]
            sums[row * tokens + token] = accumulate_products(sums[row * tokens + token], w, v)
        if tokens > 1:
            keep_order()

    @inline
    def multiply(totals: Vecs, values: Vecs, weight: Packed, count: int, width: int) -> None:
        keep_out_of_line()
        sums, found = vectors(register(), products), vectors(register(), products)
        for first in range(0, count, rows):
            tile, last, start = from_row(weight, first), count - 1 - first, 0
            # Rows are too short for the hardware to learn of them in time. Those of a tile are adjacent, as a rule.
            upcoming = from_row(tile, _AHEAD * rows)
            for index in range(products):
                sums[index] = register()
            while start < width & -LANES:
                prefetch(upcoming.codes, code_bytes(weight.tables, start * rows), span)
                prefetch(upcoming.scales, (start >> 5) * rows, 1)
                step(Block(start, LANES), sums, values, tile, last)
                start += LANES
            for index in range(products):
                found[index] = sums[index]
            for row in range(min(rows, last + 1)):
                w = decode(tile, row, Block(start, width - start)) if start < width else zeros()
                for token in range(tokens):
                    total = found[row * tokens + token]
                    if start < width:
                        total = accumulate_products(total, w, values[(start >> 5) * _GROUP + token])
                    totals[token, first + row] = reduce_sum(total)

    return multiply


_multiply_group, _multiply_lone = _tile(_GROUP, _GROUP_ROWS), _tile(1, _LONE_ROWS)


@Kernel
def _streamed(
    start: int,
    stop: int,
    tables: Ptr,
    x: Weights,
    codes: Ptr,
    scales: Ptr,
    bias: Weights,
    y: Weights,
    scratch: Ptr,
    shape: Shape,
    decoding: Decoding,
) -> None:
    """An item is 32 rows of the weight."""
    weight, totals = Packed(codes, scales, tables, decoding), vectors(zeros(), _GROUP)
    model = decode(weight, 0, Block(0, 0))
    values, first = as_vectors(scratch, model), 0
    while first < shape.tokens:
        # Two tokens alone take no longer than a group does. A group of three repeats its last.
        tokens = min(shape.tokens - first, _GROUP) if shape.tokens - first > 2 else 1
        for token in range(_GROUP if tokens > 1 else 1):
            totals[token], source = zeros(), (first + min(token, tokens - 1)) * shape.x_stride
            for column in range(0, shape.width, LANES):
                values[(column >> 5) * _GROUP + token] = load_weights(x, source, block_at(column, shape.width), model)
        for item in range(start, stop):
            at = block_at(item * LANES, shape.rows)
            if tokens > 1:
                _multiply_group(totals, values, from_row(weight, at.start), at.size, shape.width)
            else:
                _multiply_lone(totals, values, from_row(weight, at.start), at.size, shape.width)
            for token in range(tokens):
                store_sums(y, (first + token) * shape.y_stride, at, totals[token], bias, decoding.gain)
        first += tokens


def prepare(shape: Shape, decoding: Decoding, tables: Tensor, *operands: Tensor | Absent) -> Run:
    """The operands are x, codes, scales, bias and y."""
    scratch, flops = Scratch(_GROUP * (shape.width + LANES)), 2 * (shape.tokens + 2) * shape.rows * shape.width
    run = _streamed.prepare(-(-shape.rows // LANES), tables, *operands, scratch, shape, decoding, flops=flops)
    return lambda *tensors: run(tables, *tensors)

"""`mx_linear` for a few tokens: the weights stream from memory, and are decoded and used in registers.

The dot products run along the vector lanes. x is copied once, into the type and the order of decoded weights, and
is rotated on the way if the weight was.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from uncann.mx.cpu import linear_wide
from uncann.mx.cpu.linear_operands import (
    Decoder,
    Fp4,
    Fp4Pairs,
    Fp8,
    Fp8Pairs,
    PackedWeight,
    Plain,
    PlainPairs,
    Shape,
    by_decoder,
    count_codes,
    decode,
    from_row,
    load_factor,
    store_sums,
)
from uncann.mx.cpu.rotate import rotate_block
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, register, zeros
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line, unrolled
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, itemsize, prefetch, prefetch_once, retype, stack
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.definition import Run

_GROUP = linear_wide.GROUP  # tokens that share a decoded block
_GROUP_ROWS = REGISTERS // 8  # their sums take half the registers
_MOST_ALONE = 1 if REGISTER_LANES == 16 else 2
_LEAST_PART = 4 << 20  # weights
_AHEAD = 16 << 10  # bytes on their way from memory. With 4 KiB, Zen 5 reads a fifth less


def _tile(tokens: int, rows: int) -> Callable[..., None]:
    """A function that fills `totals[token, row]` for up to 32 rows, so many at a time."""
    products, span, half = tokens * rows, rows * LANES, rows * LANES // 2
    fetch = prefetch_once if tokens == 1 else prefetch  # a group may be followed by another
    fetch_codes = by_decoder(
        dict.fromkeys((Fp8, Fp8Pairs, Plain, PlainPairs), lambda decoder, codes, start: fetch(codes, start, span))
        | dict.fromkeys((Fp4, Fp4Pairs), lambda decoder, codes, start: fetch(codes, start >> 1, half))
    )
    first_steps = linear_wide.multiply if tokens == 1 else inline(lambda *args: 0)

    @unrolled(rows)
    def step(row: int, at: Block, sums: Vecs, values: Vecs, weight: PackedWeight, last: int) -> None:
        w = decode(weight, min(row, last), at)  # rows past the last repeat it
        for token in range(tokens):
            sums[row * tokens + token] = accumulate_products(sums[row * tokens + token], w, values[token])
        if tokens > 1:
            keep_order()

    @inline
    def multiply(totals: Vecs, scratch: Ptr, weight: PackedWeight, count: int, width: int) -> None:
        keep_out_of_line()
        values = as_vectors(scratch, decode(weight, 0, Block(0, 0)))
        sums, found, held = vectors(register(), products), vectors(register(), products), vectors(values[0], tokens)
        ahead = rows * (1 + (_AHEAD - 1) // (rows * count_codes(weight.decoder, width) * itemsize(weight.codes)))
        for first in range(0, count, rows):
            tile, last = from_row(weight, first), count - 1 - first
            # Rows are too short for the hardware to learn of them in time. Those of a tile are adjacent, as a rule.
            upcoming = from_row(tile, ahead)
            for index in range(products):
                sums[index] = register()
            start = first_steps(weight.decoder, sums, scratch, tile, upcoming, last, width)
            while start < width & -LANES:
                fetch_codes(weight.decoder, upcoming.codes, start * rows)
                prefetch(upcoming.scales, (start >> 5) * rows, 1)
                block = values + (start >> 5) * _GROUP
                if REGISTER_LANES == 16:  # there are registers enough to hold x for all the rows
                    for token in range(tokens):
                        held[token] = block[token]
                step(Block(start, LANES), sums, held if REGISTER_LANES == 16 else block, tile, last)
                start += LANES
            for index in range(products):
                found[index] = sums[index]
            for row in range(min(rows, last + 1)):
                for token in range(tokens):
                    total = found[row * tokens + token]
                    if start < width:
                        w = decode(tile, row, Block(start, width - start))
                        total = accumulate_products(total, w, values[(start >> 5) * _GROUP + token])
                    totals[token, first + row] = reduce_sum(total)

    return multiply


_multiply_group, _multiply_lone = _tile(_GROUP, _GROUP_ROWS), _tile(1, linear_wide.ROWS)


@Kernel
def _streamed(
    start: int,
    stop: int,
    decoder: Decoder,
    x: Weights,
    codes: Ptr,
    scales: Ptr,
    bias: Weights,
    y: Weights,
    scratch: Ptr,
    shape: Shape,
    rotate: int,
) -> None:
    """Multiply a few tokens by the weight. An item is 32 of its rows."""
    weight, totals = PackedWeight(codes, scales, decoder), vectors(zeros(), _GROUP)
    template = decode(weight, 0, Block(0, 0))
    values, first = as_vectors(scratch, template), 0
    rotated = Weights(retype(stack("float32", LANES), x.data), x.kind)  # one block, rounded to the dtype of x
    while first < shape.tokens:
        # With AVX2, two tokens alone take no longer than a group does. A smaller group repeats its last.
        tokens = min(shape.tokens - first, _GROUP) if shape.tokens - first > _MOST_ALONE else 1
        for token in range(_GROUP if tokens > 1 else 1):
            totals[token], source = zeros(), (first + min(token, tokens - 1)) * shape.x_stride
            for column in range(0, shape.width, LANES):
                place = (column >> 5) * _GROUP + token
                if rotate:
                    rotate_block(x, source + column, rotated)
                    values[place] = load_factor(rotated, 0, Block(0, LANES), template)
                else:
                    values[place] = load_factor(x, source, block_at(column, shape.width), template)
        if tokens == 1:
            linear_wide.arrange(decoder, scratch, shape.width)
        for item in range(start, stop):
            at = block_at(item * LANES, shape.rows)
            if tokens > 1:
                _multiply_group(totals, scratch, from_row(weight, at.start), at.size, shape.width)
            else:
                _multiply_lone(totals, scratch, from_row(weight, at.start), at.size, shape.width)
            for token in range(tokens):
                store_sums(y, (first + token) * shape.y_stride, at, totals[token], bias, decoder.gain)
        first += tokens


def prepare(shape: Shape, decoder: Decoder, *operands: Tensor | Absent, rotate: bool = False) -> Run:
    """Prepare the product.

    The operands are x, codes, scales, bias and y. To `rotate` x, its width must be whole blocks.
    """
    scratch, flops = Scratch(_GROUP * (shape.width + LANES)), 2 * (shape.tokens + 2) * shape.rows * shape.width
    # Each part starts with nothing fetched, and ends fetching another thread's rows.
    parts = min(max(shape.rows * shape.width // (_LEAST_PART * torch.get_num_threads()), 2), 8)
    items = -(-shape.rows // LANES)
    run = _streamed.prepare(items, decoder, *operands, scratch, shape, int(rotate), flops=flops, parts=parts)
    return partial(run, decoder.tables)

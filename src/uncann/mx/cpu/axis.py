"""Launching a kernel between values and their codes, with blocks along any axis."""

import math
from collections.abc import Callable

from torch import Tensor

from uncann.mx.cpu.codec import Codec, mx_operands
from uncann.mx.formats import BLOCK
from uncann.runtime.cpu.blocks import LANES
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.tiles import count_tiles
from uncann.runtime.definition import Run


def along_axis(
    rows: Callable[..., Run],
    columns: Callable[..., Run],
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    axis: int,
    codec: Codec,
    *,
    encode: bool,
) -> Run:
    """Call the `prepare` of whichever kernel suits `axis`. Both take what they read, then what they write.

    `rows(..., width, codec)` has blocks along the last dimension, and an item is a tile. `columns(..., length, width,
    codec)` sees contiguous `[any, length, width]` values with blocks along `length`. Its item is up to 32 of those rows
    by a tile's width.
    """
    axis %= values.ndim
    operands = mx_operands(codes, scales, codec, axis, written=encode)
    operands = [Operand(values), *operands] if encode else [*operands, Operand(values, written=True)]

    def by_rows(_: int, *tensors: Tensor) -> Run:
        part = tensors[0 if encode else -1]
        # Whole blocks that follow one another make one long row, so that narrow rows still fill their tiles.
        joined = part.shape[-1] % BLOCK == 0 and all(tensor.is_contiguous() for tensor in tensors)
        width = part.numel() if joined else part.shape[-1]
        return rows(count_tiles(part.numel() // width, width), *tensors, width, codec)

    def by_columns(_: int, *tensors: Tensor) -> Run:
        shape = tensors[0 if encode else -1].shape
        length, width = shape[axis], math.prod(shape[axis + 1 :])
        items = count_tiles(math.prod(shape[:axis]) * -(-length // BLOCK), width)
        matrices = [tensor.view(-1, math.prod(tensor.shape[axis + 1 :])) for tensor in tensors]
        return columns(items, *matrices, length, width, codec)

    if axis == values.ndim - 1:
        return in_slabs(by_rows, values.shape, operands)
    return in_slabs(by_columns, values.shape, operands, Tensor.is_contiguous)


@inline
def locate_rows(scale_row: int, length: int) -> tuple[int, int]:
    """The first row that a row of scales covers, and how many it covers."""
    outer, block = divmod(scale_row, (length + LANES - 1) // LANES)
    return outer * length + block * LANES, min(LANES, length - block * LANES)

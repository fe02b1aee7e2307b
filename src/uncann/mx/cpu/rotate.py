"""The rotation of a block on the CPU, which the quantiser inlines, and `mx_rotate`."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from uncann.mx.formats import BLOCK, ROTATION_GAIN
from uncann.runtime.cpu import target
from uncann.runtime.cpu.blocks import LANES, Block
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, seek
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.tiles import count_tiles, locate_tile
from uncann.runtime.cpu.vector import VectorType, shuffle
from uncann.runtime.definition import Run

_HALF = LANES // 2


def _pairs(order: list[int], bit: int) -> tuple[list[int], list[int]]:
    """The places of the lanes whose index lacks this bit, and of their partners, so that each list is one shuffle.

    Partners in two registers need none. Otherwise a register from each half gives its share, as `shufps` does within
    128 bits, and `vperm2f128` and `vshuff32x4` do with whole 128 bits.
    """
    distance = order.index(bit)
    group = LANES if distance >= target.REGISTER_LANES else 4 if distance < 4 else target.REGISTER_LANES
    places = sorted(range(LANES), key=lambda place: (place % _HALF // group, place))
    lower = [place for place in places if not place & distance]
    return lower, [place + distance for place in lower]


@intrinsic
def _butterflies(typing: Any, v: Any) -> Any:
    """A block times Sylvester's matrix. Each stage adds whole registers, and leaves its lanes where they then are."""
    order, stages = list(v.order), []
    for bit in (1, 2, 4, 8, 16):
        stages.append(pairs := _pairs(order, bit))
        order = [order[place] for places in pairs for place in places]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        value = args[0]
        for pairs in stages:
            a, b = (shuffle(builder, places, value) for places in pairs)
            value = shuffle(builder, range(LANES), builder.fadd(a, b), builder.fsub(a, b))
        return value

    return VectorType(v.lane, LANES, order)(v), emit


@inline
def rotate_blocks(size: int, x: Ptr, y: Ptr) -> None:
    """`size` is a whole number of blocks."""
    keep_out_of_line()
    start = 0
    while start < size:
        at = Block(start, LANES)
        y[at] = _butterflies(x[at]) * ROTATION_GAIN
        start += LANES


@Kernel
def _rotate(start: int, stop: int, x: Ptr, y: Ptr, width: int) -> None:
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        rotate_blocks(size, seek(x, row, column), seek(y, row, column))


def mx_rotate(x: Tensor, y: Tensor) -> Run:
    def prepare(_: int, x: Tensor, y: Tensor, blocks: None) -> Run:
        width = x.shape[-1]
        return _rotate.prepare(count_tiles(x.numel() // width, width), x, y, width)

    blocks = Operand(None, steps={x.ndim - 1: BLOCK})  # no slab may end inside one
    return in_slabs(prepare, x.shape, [Operand(x), Operand(y, written=True), blocks])

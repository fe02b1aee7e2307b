"""The rotation of a block on the CPU, which the quantiser inlines, and `mx_rotate`."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from uncann.mx.formats import BLOCK, ROTATION_GAIN
from uncann.runtime.cpu import target
from uncann.runtime.cpu.blocks import LANES, Block, Weights, by_element, load_weights, store_weights, zeros
from uncann.runtime.cpu.floats import from_bfloat16, from_float16, to_bfloat16, to_float16
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, load, prefetch, seek, store
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.tiles import count_tiles, locate_tile
from uncann.runtime.cpu.vector import call_llvm, coerce, shuffle, suffix
from uncann.runtime.definition import Run

# A block's steps each wait for the one before, so several blocks go side by side: as many as fill half the registers.
_WIDE = max(target.REGISTERS // 2 * target.REGISTER_LANES, LANES)
_HALF_WIDE = _WIDE // 2


def _pairs(order: list[int], bit: int) -> tuple[list[int], list[int]]:
    """The places of the lanes whose index lacks this bit, and of their partners, so that a register is one shuffle.

    Partners in two registers need none. Otherwise a register from each half of the vector gives its share, as `shufps`
    does within 128 bits, and `vperm2f128` and `vshuff32x4` do with whole 128 bits.
    """
    distance, half = order.index(bit), len(order) // 2
    group = half if distance >= target.REGISTER_LANES else 4 if distance < 4 else target.REGISTER_LANES
    places = sorted(range(len(order)), key=lambda place: (place % half // group, place))
    lower = [place for place in places if not place & distance]
    return lower, [place + distance for place in lower]


def _shuffled(builder: ir.IRBuilder, places: list[int], value: ir.Value) -> ir.Value:
    """A shuffle behind a fence.

    Without one, LLVM would make `haddps` and `hsubps` of a stage, which each do both its shuffles.
    """
    part = shuffle(builder, places, value)
    return call_llvm(builder, f"arithmetic.fence.{suffix(part.type)}", part.type, part)


@intrinsic
def _butterflies(typing: Any, v: Any) -> Any:
    """Each block of `v` times Sylvester's matrix, in five stages that add and subtract whole registers.

    No stage puts its lanes back. From paired order, which bfloat16 has anyway, the last leaves them in natural order.
    """

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        value, order = coerce(context, builder, v, v.paired, args[0]), list(v.paired.order)
        for bit in (1, 2, 4, 8, 16):
            lower, upper = _pairs(order, bit)
            a, b = _shuffled(builder, lower, value), _shuffled(builder, upper, value)
            value = shuffle(builder, range(v.lanes), builder.fadd(a, b), builder.fsub(a, b))
            order = [order[place] for place in lower + upper]
        return shuffle(builder, map(order.index, range(v.lanes)), value)

    return v.natural(v), emit


_widen = by_element(
    bfloat16=lambda p, raw: from_bfloat16(raw), float16=lambda p, raw: from_float16(raw), float32=lambda p, raw: raw
)
_narrow = by_element(bfloat16=lambda p, v: to_bfloat16(v), float16=lambda p, v: to_float16(v), float32=lambda p, v: v)


@inline
def rotate_blocks(size: int, x: Ptr, y: Ptr, upcoming: Ptr | None) -> None:
    """Rotate `size` values, which are whole blocks, and prefetch half as many `upcoming`."""
    keep_out_of_line()
    start = 0
    while start + _WIDE <= size:
        prefetch(upcoming, start >> 1, _HALF_WIDE)
        store(y, start, _WIDE, _narrow(y, _butterflies(_widen(x, load(x, start, _WIDE, _WIDE))) * ROTATION_GAIN))
        start += _WIDE
    while start < size:
        y[Block(start, LANES)] = _butterflies(x[Block(start, LANES)]) * ROTATION_GAIN
        start += LANES


@inline
def rotate_block(x: Weights, start: int, y: Weights) -> None:
    """Rotate the block at `start` of x into the first of y, for a kernel that learns their dtype as it runs."""
    whole = Block(0, LANES)
    store_weights(y, 0, whole, _butterflies(load_weights(x, start, whole, zeros())) * ROTATION_GAIN)


@Kernel
def _rotate(start: int, stop: int, x: Ptr, y: Ptr, width: int) -> None:
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        rotate_blocks(size, seek(x, row, column), seek(y, row, column), None)


def mx_rotate(x: Tensor, y: Tensor) -> Run:
    def prepare(_: int, x: Tensor, y: Tensor, blocks: None) -> Run:
        width = x.shape[-1]
        return _rotate.prepare(count_tiles(x.numel() // width, width), x, y, width)

    blocks = Operand(None, steps={x.ndim - 1: BLOCK})  # no slab may end inside one
    return in_slabs(prepare, x.shape, [Operand(x), Operand(y, written=True), blocks])

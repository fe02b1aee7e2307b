"""`swiglu_mx_quant` on the CPU."""

from typing import Any

from torch import Tensor

from uncann.mx.cpu.codec import Codec, make_codec, mx_operands
from uncann.mx.cpu.tile import quantize_tile
from uncann.runtime.cpu.blocks import SPAN, Span, spanwise
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, prefetch, seek, stack
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.tiles import TILE, count_tiles, locate_tile
from uncann.runtime.definition import Run


@spanwise
def _activate(at: Span, gate: Ptr, up: Ptr, y: Ptr, upcoming: Ptr) -> None:
    prefetch(upcoming, at.start, SPAN)
    a = gate[at]
    y[at] = a / (1.0 + exp(0.0 - a)) * up[at]


@Kernel
def _swiglu(start: int, stop: int, gate: Ptr, up: Ptr, codes: Ptr, scales: Ptr, width: int, codec: Codec) -> None:
    y = stack(gate, TILE)
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        next_row, next_column, _ = locate_tile(item + 2, width)
        _activate(size, seek(gate, row, column), seek(up, row, column), y, seek(gate, next_row, next_column))
        quantize_tile(y, size, codes, scales, row, column, codec, seek(up, next_row, next_column))


def swiglu_mx_quant(gate: Tensor, up: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Run:
    codec = make_codec(*options)

    def prepare(_: int, gate: Tensor, *others: Tensor) -> Run:
        width = gate.shape[-1]
        return _swiglu.prepare(count_tiles(gate.numel() // width, width), gate, *others, width, codec)

    operands = [Operand(gate), Operand(up), *mx_operands(codes, scales, codec, -1, written=True)]
    return in_slabs(prepare, gate.shape, operands)

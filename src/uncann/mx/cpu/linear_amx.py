"""`mx_linear` for many tokens where the CPU has matrix units: slabs of the weight are decoded to bfloat16, which holds
every MX value, and go through PyTorch's own product. That sums in float32 and rounds once.
"""

import torch
from torch import Tensor

from uncann.mx.cpu.linear_operands import Decoder, PackedWeight, Shape, decode, from_row
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.blocks import Block, blockwise
from uncann.runtime.cpu.floats import split_words
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, seek, store
from uncann.runtime.definition import Run

_SLAB_ELEMENTS = 3584 * 4096  # 28 MiB: PyTorch repacks x for every call, so a slab must be large

LEAST_TOKENS = 17
"""Up to half a panel, decoding in the first cache level costs less than a slab's trip through memory."""


@blockwise
def _decode_row(at: Block, row: Ptr, weight: PackedWeight) -> None:
    store(row, at.start, at.size, split_words(decode(weight, 0, at) * weight.decoder.gain)[0])


@Kernel
def _decode(start: int, stop: int, decoder: Decoder, codes: Ptr, scales: Ptr, slab: Ptr, width: int) -> None:
    for row in range(start, stop):
        _decode_row(width, cached(seek(slab, row, 0)), from_row(PackedWeight(codes, scales, decoder), row))


def prepare(shape: Shape, decoder: Decoder, codes: Tensor, scales: Tensor, has_bias: bool) -> Run:
    """Prepare the product. Its `Run` takes x, codes, scales, the bias if there is one, and y.

    The floats but x must be bfloat16.
    """
    rows = min(max(_SLAB_ELEMENTS // shape.width & -64, 64), shape.rows)
    allocate = pages.allocator((rows, shape.width), torch.bfloat16)
    like = torch.empty(rows, shape.width, dtype=torch.bfloat16, device="meta")
    decoders = {
        count: _decode.prepare(count, decoder, codes[:count], scales[:count], like[:count], shape.width)
        for count in (rows, shape.rows % rows or rows)
    }

    @torch.no_grad()
    def run(x: Tensor, codes: Tensor, scales: Tensor, *others: Tensor) -> None:
        x, y, slab = x.view(-1, shape.width).bfloat16(), others[-1].view(-1, shape.rows), allocate()
        for first in range(0, shape.rows, rows):
            part, weight = slice(first, first + rows), slab[: shape.rows - first]
            decoders[len(weight)](decoder.tables, codes[part], scales[part], weight)
            if has_bias:
                torch.addmm(others[0][part], x, weight.T, out=y[:, part])
            else:
                torch.mm(x, weight.T, out=y[:, part])

    return run

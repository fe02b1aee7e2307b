"""`mx_linear` of FP4 by FP4 for many tokens, in integer dot products.

An FP4 value is a small integer times its format's least step: up to 12 halves in E2M1, and 7 quarters in E1M2. So a
block's 32 products are summed exactly as bytes, and only that sum is scaled, in float32. One factor must be unsigned:

    sum(w * x) = sum((w + 12) * x) - 12 * sum(x)

The last term is worked out once, as x is packed, and each block's sum starts from it. A scale byte of 0, which stands
for 2^-127, counts as zero: blocks of zeros have it, and multiplying by a subnormal is very slow on Intel's CPUs.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from uncann.mx.cpu.codec import load_nibbles
from uncann.mx.cpu.linear_bands import TOTALS, begin_band, count_bands, totals_at, write_band
from uncann.mx.cpu.linear_operands import Shape
from uncann.mx.formats import FORMATS, NAN_SCALE
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, blockwise
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import cast, reduce_sum, view
from uncann.runtime.cpu.pointer import Ptr, load, prefetch, retype, seek, stack, store
from uncann.runtime.cpu.products import CHUNK, PANEL, QUAD_BLOCK, QUAD_TILE, QUADS, START_MASK, multiply_quads
from uncann.runtime.cpu.shuffles import index_bytes, transpose
from uncann.runtime.cpu.target import REGISTER_LANES
from uncann.runtime.cpu.vector import Vec, where
from uncann.runtime.definition import Run

_OFFSET = 12  # so a block's sum, with its start, stays within 32 * (24 + 12) * 12 = 13824
_BLOCKS = CHUNK // QUADS
_STEP, _LINE = _BLOCKS * LANES, 16  # values in a chunk, and words that are transposed for a block
_STEP_BYTES = _STEP // 2
_DECODED, _SCALES, _SQUARES = QUAD_TILE * _STEP, QUAD_TILE * _BLOCKS, REGISTER_LANES * _LINE


@functools.cache
def _integers(fmt: str, offset: int) -> Tensor:
    """Each code's value in steps, plus the offset, as bytes."""
    sizes = [round(FORMATS[fmt].magnitude(code) / FORMATS[fmt].magnitude(1)) for code in range(8)]
    values = [offset + sign * size for sign in (1, -1) for size in sizes]
    return torch.tensor(values, dtype=torch.int8, device="cpu").view(torch.uint8)


@inline
def _as_floats(scales: Vec) -> Vec:
    bits = cast(scales, np.uint32)
    return view(where(bits == NAN_SCALE, 0x7FC00000, bits << 23), np.float32)


@Kernel
def _pack(start: int, stop: int, table: Ptr, codes: Ptr, scales: Ptr, panels: Ptr, shape: Shape) -> None:
    """Pack the codes of x into panels of integers.

    An item is half a panel. The words that a block leaves over are overwritten by the next.
    """
    squares, integers = stack("int32", _SQUARES), load(table, 0, 16, 16)
    for item in range(start, stop):
        first, half = item * REGISTER_LANES, seek(panels, item >> 1, (item & 1) * REGISTER_LANES)
        for column in range(0, shape.width, LANES):
            for token in range(REGISTER_LANES):
                line, row = seek(squares, 0, token * _LINE), min(first + token, shape.tokens - 1)
                v = index_bytes(integers, load_nibbles(seek(codes, row, 0), block_at(column, shape.width)))
                store(retype(line, "uint8"), 0, LANES, v)
                line[QUADS] = -_OFFSET * reduce_sum(cast(view(v, np.int8), np.int16)) & START_MASK
                scale = np.int32(seek(scales, row, 0)[column >> 5])
                line[QUADS + 1] = 0x7FC00000 if scale == NAN_SCALE else scale << 23
            for k in range(0, QUAD_BLOCK, REGISTER_LANES):
                transpose(seek(half, 0, ((column >> 5) * QUAD_BLOCK + k) * PANEL), PANEL, seek(squares, 0, k), _LINE)


@blockwise
def _decode_row(at: Block, decoded: Ptr, codes: Ptr, integers: Vec) -> None:
    store(decoded, at.start, LANES, index_bytes(integers, load_nibbles(codes, at)))


@Kernel
def _multiply(
    start: int,
    stop: int,
    table: Ptr,
    panels: Ptr,
    codes: Ptr,
    scales: Ptr,
    bias: Weights,
    y: Weights,
    totals: Ptr,
    shape: Shape,
    gain: float,
) -> None:
    """Multiply the panels by the weight. An item is a band."""
    decoded, factors, integers = stack("uint8", _DECODED), stack("float32", _SCALES), load(table, 0, 16, 16)
    for item in range(start, stop):
        band = begin_band(item, shape, totals)
        for column in range(0, shape.width, _STEP):
            size = min(shape.width - column, _STEP)
            blocks, chunk = (size + LANES - 1) >> 5, seek(panels, 0, (column >> 5) * QUAD_BLOCK * PANEL)
            for tile in range(0, band.rows, QUAD_TILE):
                for row in range(QUAD_TILE):  # rows past the last repeat it
                    index = band.first_row + min(tile + row, band.rows - 1)
                    nibbles, powers = seek(codes, index, column >> 1), seek(scales, index, column >> 5)
                    _decode_row(size, seek(decoded, 0, row * _STEP), nibbles, integers)
                    store(factors, row * _BLOCKS, _BLOCKS, _as_floats(load(powers, 0, blocks, _BLOCKS)))
                    prefetch(seek(nibbles, QUAD_TILE, 0), 0, _STEP_BYTES)
                    prefetch(seek(powers, QUAD_TILE, 0), 0, 1)
                for token in range(0, band.tokens, PANEL):
                    panel = seek(chunk, (band.first_token + token) // PANEL, 0)
                    multiply_quads(totals_at(totals, token, tile), panel, decoded, factors, blocks)
        write_band(band, shape, totals, y, bias, gain)


def prepare(shape: Shape, x_fmt: str, fmt: str, x: Tensor, x_scales: Tensor, *operands: Tensor | Absent) -> Run:
    """Prepare the packing and the product. The operands are codes, scales, bias and y."""
    signed, unsigned = _integers(x_fmt, 0), _integers(fmt, _OFFSET)
    size = (-(-shape.tokens // PANEL), (-(-shape.width // LANES) * QUAD_BLOCK + _LINE) * PANEL)
    allocate, like = pages.allocator(size, torch.int32), torch.empty(size, dtype=torch.int32, device="meta")
    pack = _pack.prepare(2 * size[0], signed, x, x_scales, like, shape)
    gain, flops = FORMATS[x_fmt].magnitude(1) * FORMATS[fmt].magnitude(1), 2 * like.numel() * shape.rows
    arguments = (unsigned, like, *operands, Scratch(TOTALS), shape, gain)
    multiply = _multiply.prepare(count_bands(shape), *arguments, traffic=0, flops=flops)

    def run(x: Tensor, x_scales: Tensor, *tensors: Tensor) -> None:
        pack(signed, x, x_scales, panels := allocate())
        multiply(unsigned, panels, *tensors)

    return run

"""How a format and the quantiser's options reach a kernel, and how codes lie in memory."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncann.mx import reference
from uncann.mx.formats import BLOCK, FORMATS
from uncann.runtime.cpu.blocks import LANES, Block
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.lanes import cast, view
from uncann.runtime.cpu.pointer import Ptr, load, seek, store
from uncann.runtime.cpu.slabs import Operand
from uncann.runtime.cpu.vector import Vec

assert BLOCK == LANES, "the kernels hold one MX block in one vector"

PACKED_BYTES = LANES // 2

FLOOR, RCEIL, EVEN = range(3)
TIES_EVEN, TIES_AWAY, DOWN = range(3)


class Codec(NamedTuple):
    """A format and the quantiser's options. They are read at run time, so that one compiled kernel serves all."""

    bits: int
    mantissa_bits: int
    bias: int
    emax: int
    largest_code: int
    inverse_largest: float
    scale_rule: int
    rounding: int
    rotation: bool | None
    """True or None, and so a variant of its own: a kernel that does not rotate has none of that code."""


def make_codec(fmt: str, scale_rule: str = "floor", rounding: str = "rint", rotate: bool = False) -> Codec:
    form = FORMATS[fmt]
    rule = {"floor": FLOOR, "rceil": RCEIL, "even": EVEN}[scale_rule]
    mode = {"rint": TIES_EVEN, "round": TIES_AWAY, "floor": DOWN}[rounding]
    parts = (form.bits, form.mantissa_bits, form.bias, form.emax, form.largest_code, 1 / form.largest)
    return Codec(*parts, rule, mode, rotate or None)


def every_fp4_value(fmt: str, dtype: torch.dtype) -> Tensor:
    """`[256, 16]`: each code under each scale byte."""
    codes = (0x10 + 0x22 * torch.arange(8, device="cpu")).to(torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8, device="cpu")[:, None]
    return reference.mx_dequantize(codes, scales, fmt, -1, dtype)[0]


def mx_operands(codes: Tensor, scales: Tensor, codec: Codec, axis: int, *, written: bool) -> list[Operand]:
    last = codes.ndim - 1
    return [Operand(codes, written, {last: 8 // codec.bits}), Operand(scales, written, {axis % codes.ndim: BLOCK})]


@inline
def seek_codes(codes: Ptr, row: int, column: int, codec: Codec) -> Ptr:
    return seek(codes, row, (column * codec.bits) >> 3)


@inline
def store_nibbles(codes: Ptr, at: Block, v: Vec) -> None:
    pairs = view(v, np.uint16)
    store(codes, at.start >> 1, at.size >> 1, cast(pairs | (pairs >> 4), np.uint8))


@inline
def store_codes(codes: Ptr, at: Block, v: Vec, codec: Codec) -> None:
    """Write a block of codes, given one to a byte."""
    if codec.bits == 8:
        codes[at] = v
    else:
        store_nibbles(codes, at, v)


@inline
def load_nibbles(codes: Ptr, at: Block) -> Vec:
    packed = cast(load(codes, at.start >> 1, at.size >> 1, PACKED_BYTES), np.uint16)
    return view((packed | (packed << 4)) & 0x0F0F, np.uint8)


@inline
def load_codes(codes: Ptr, at: Block, codec: Codec) -> Vec:
    """A block of codes, one to a byte."""
    if codec.bits == 8:
        return codes[at]
    return load_nibbles(codes, at)

"""What both kernels of `mx_linear` share: decoding a block of weights in registers, and writing results.

A scale byte selects a row of a small table. For FP4 that holds the 16 values under this scale, so one look-up decodes
and scales. FP8 goes through float16, whose conversion the hardware has, and the table holds the scale itself.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncann.mx.cpu.codec import PACKED_BYTES, every_fp4_value
from uncann.mx.formats import FORMATS
from uncann.runtime.cpu.blocks import Block, Weights, by_element, load_weights, store_weights
from uncann.runtime.cpu.floats import from_float16
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.lanes import cast, view
from uncann.runtime.cpu.pointer import Ptr, load, present, seek
from uncann.runtime.cpu.shuffles import TABLE_BYTES, as_tables, look_up
from uncann.runtime.cpu.vector import Vec


class Shape(NamedTuple):
    """`[tokens, width]` times `[rows, width]` transposed."""

    tokens: int
    rows: int
    width: int
    x_stride: int
    y_stride: int


class Decoding(NamedTuple):
    """How FP8 codes become float16. Its other exponent bias leaves them too small by `gain`, which the sums make up."""

    shift: int
    spare_bit: int
    gain: float


class Packed(NamedTuple):
    """A weight, from some row on."""

    codes: Ptr
    scales: Ptr
    tables: Ptr
    decoding: Decoding


def decoding_of(fmt: str) -> Decoding:
    return Decoding(7, 0x4000, 2.0 ** (15 - FORMATS[fmt].bias)) if fmt == "e4m3" else Decoding(8, 0, 1.0)


@functools.cache
def scale_tables(fmt: str) -> Tensor:
    if FORMATS[fmt].bits == 4:
        return as_tables(every_fp4_value(fmt, torch.float32))
    return every_fp4_value("e2m1", torch.float32)[:, 2].contiguous()  # where code 2 is 1


def _decode_fp4(tables: Ptr, codes: Ptr, at: Block, scale: int, decoding: Decoding) -> Vec:
    return look_up(seek(tables, 0, scale * TABLE_BYTES), load(codes, at.start >> 1, at.size >> 1, PACKED_BYTES))


def _decode_fp8(tables: Ptr, codes: Ptr, at: Block, scale: int, decoding: Decoding) -> Vec:
    half = view(cast(view(codes[at], np.int8), np.int16), np.uint16) << decoding.shift
    # E4M3 leaves a copy of the sign in the top bit of the exponent. Adding one to the code flips that only for NaN, all
    # ones. So this clears the bit, and sets it for NaN.
    half ^= (half + 0x80) & decoding.spare_bit
    return from_float16(half) * tables[scale]


_decode = by_element(uint8=_decode_fp4, float32=_decode_fp8)

code_bytes = by_element(uint8=lambda tables, count: count >> 1, float32=lambda tables, count: count)
"""`code_bytes(tables, count)`: the size of so many codes."""


@inline
def decode(weight: Packed, row: int, at: Block) -> Vec:
    """The values of a block, over the gain, in whatever order costs least. Past the row's end they are 0."""
    scale = np.int64(seek(weight.scales, row, 0)[at.start >> 5])
    return _decode(weight.tables, seek(weight.codes, row, 0), at, scale, weight.decoding)


@inline
def from_row(weight: Packed, row: int) -> Packed:
    return Packed(seek(weight.codes, row, 0), seek(weight.scales, row, 0), weight.tables, weight.decoding)


@inline
def store_sums(y: Weights, start: int, at: Block, sums: Vec, bias: Weights, gain: float) -> None:
    """Write the block `at` of the token whose results begin at `start`."""
    total = sums * gain
    if present(bias.data):
        total += load_weights(bias, 0, at, total)
    store_weights(y, start, at, total)

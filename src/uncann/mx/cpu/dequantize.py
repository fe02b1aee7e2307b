"""`MXTensor.dequantize` on the CPU."""

import numpy as np
import torch
from torch import Tensor

from uncann.mx.cpu.axis import along_axis, locate_rows, locate_tile
from uncann.mx.cpu.codec import Codec, load_codes, make_codec, seek_codes
from uncann.runtime.cpu.blocks import LANES, Block, blockwise, by_element
from uncann.runtime.cpu.floats import from_float16
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, seek, stack
from uncann.runtime.cpu.vector import Vec, cast, maximum, minimum, splat, view, where
from uncann.runtime.definition import Run

_BFLOAT16_MAX, _FLOAT16_MAX = torch.finfo(torch.bfloat16).max, torch.finfo(torch.float16).max


@inline
def decode(codes: Vec, codec: Codec) -> Vec:
    """The float32 values of codes, given one to a byte."""
    # Align the fields with float16's, whose subnormals are then the format's. Only the bias differs, by 15 - bias.
    wide = cast(codes, np.uint16) << (16 - codec.bits)
    half = (wide & 0x7FFF) >> (6 - codec.bits + codec.mantissa_bits)
    # E5M2 is float16 cut short, Inf and NaN included. E4M3's NaN would be finite, so fill its exponent.
    half = where(half > codec.largest_code << (10 - codec.mantissa_bits), half | 0x7C00, half)
    return from_float16(half | (wide & 0x8000)) * (1 << (15 - codec.bias))


@inline
def scale_values(scales: Vec) -> Vec:
    """2^(scale - 127) as float32: the subnormal 0x400000 for 0, and NaN for 255."""
    wide = cast(scales, np.int32)
    return view(where(wide == 255, 0x7FC00000, maximum(wide << 23, 0x400000)), np.float32)


@inline
def _saturate(v: Vec, largest: float, least: float, codec: Codec) -> Vec:
    """The vendor's cast: NaN is 0, Inf is `largest`, and from FP8 nothing becomes -0, as what is at most `least` would."""
    size = view(view(v, np.int32) & 0x7FFFFFFF, np.float32)
    return where(size > (least if codec.bits == 8 else -1.0), maximum(minimum(v, largest), -largest), 0.0)


_narrowable = by_element(
    float32=lambda y, v, codec: v,
    float16=lambda y, v, codec: _saturate(v, _FLOAT16_MAX, 2.0**-25, codec),
    bfloat16=lambda y, v, codec: _saturate(v, _BFLOAT16_MAX, 2.0**-134, codec) if codec.bits == 8 else v,
)


@blockwise
def _decode_row(at: Block, codes: Ptr, scales: Ptr, y: Ptr, codec: Codec) -> None:
    y[at] = _narrowable(y, decode(load_codes(codes, at, codec), codec) * scales[at.start >> 5], codec)


@Kernel
def _rows(start: int, stop: int, codes: Ptr, scales: Ptr, y: Ptr, width: int, codec: Codec) -> None:
    factors = stack("float32", LANES)
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        factors[Block(0, LANES)] = scale_values(seek(scales, row, column >> 5)[Block(0, (size + LANES - 1) >> 5)])
        _decode_row(size, seek_codes(codes, row, column, codec), factors, seek(y, row, column), codec)


@blockwise
def _decode_across(at: Block, codes: Ptr, scales: Ptr, y: Ptr, codec: Codec) -> None:
    y[at] = _narrowable(y, decode(load_codes(codes, at, codec), codec) * scale_values(scales[at]), codec)


@Kernel
def _columns(start: int, stop: int, codes: Ptr, scales: Ptr, y: Ptr, length: int, width: int, codec: Codec) -> None:
    for item in range(start, stop):
        scale_row, column, size = locate_tile(item, width)
        first, count = locate_rows(scale_row, length)
        for row in range(first, first + count):
            source = seek_codes(codes, row, column, codec)
            _decode_across(size, source, seek(scales, scale_row, column), seek(y, row, column), codec)


def mx_dequantize(codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    return along_axis(_rows, _columns, y, codes, scales, axis, make_codec(fmt), encode=False)

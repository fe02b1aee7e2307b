"""Whether a GPU's own conversions, and its arithmetic on pairs, may be used: they are checked on first use.

No interpreter can vouch for them. The integer arithmetic that stands in for them is tested without a GPU.
"""

import os
import warnings
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.runtime.gpu.floats import Tile, build_options, fp8_bytes
from uncann.runtime.gpu.launch import INTERPRETED
from uncann.runtime.gpu.pairs import larger, multiply, multiply_add, pair, rounded, smaller

_SWITCH = "UNCANN_NATIVE_CONVERSIONS"
_TILE = tl.constexpr(1 << 16 if INTERPRETED else 256)
_verdicts: dict[torch.device, bool] = {}


def is_trusted(device: torch.device, architecture: int) -> bool:
    """Whether to build kernels with the native instructions. The first call for a device waits for the check."""
    if switch := os.environ.get(_SWITCH):
        return switch == "1" and not INTERPRETED
    if INTERPRETED or device.type != "cuda":  # with no GPU, kernels are compiled as one that passes would get them
        return not INTERPRETED
    if device not in _verdicts:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False  # nothing runs during a capture, and both ways give the same bytes
            watch = torch.cuda.get_sync_debug_mode()
            if watch:
                torch.cuda.set_sync_debug_mode(0)
            try:
                _verdicts[device] = check(device, architecture)
            finally:
                if watch:
                    torch.cuda.set_sync_debug_mode(watch)
    return _verdicts[device]


def check(device: torch.device, architecture: int) -> bool:
    """Whether every native instruction gives PyTorch's bits. If one does not, warn."""
    if wrong := next(mismatches(device, architecture), None):
        warnings.warn(
            f"Triton's {wrong} gives wrong bits on {device}, so uncann rounds in integer arithmetic there, which is "
            f"slower. {_SWITCH}=0 skips this check",
            RuntimeWarning,
            stacklevel=2,
        )
    return not wrong


@triton.jit
def _cast(values: Tile, halves: Tile, e4m3: Tile, e5m2: Tile, FP8: tl.constexpr) -> None:
    at = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    v = tl.load(values + at)
    tl.store(halves + at, v.to(tl.bfloat16))
    if FP8:
        tl.store(e4m3 + at, fp8_bytes(v, 3))
        tl.store(e5m2 + at, fp8_bytes(v, 2))


@triton.jit
def _work_on_pairs(values: Tile, operands: tl.tuple, results: tl.tuple) -> None:
    at = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    low, high = tl.load(values + 2 * at), tl.load(values + 2 * at + 1)
    a, b, c = tl.load(operands[0] + at), tl.load(operands[1] + at), tl.load(operands[2] + at)
    tl.store(results[0] + at, pair(low, high))
    tl.store(results[1] + at, rounded(low, tl.bfloat16).to(tl.int32, bitcast=True))
    tl.store(results[2] + at, multiply(a, b))
    tl.store(results[3] + at, multiply_add(a, b, c))
    tl.store(results[4] + at, smaller(a & 0x7FFF7FFF, c))
    tl.store(results[5] + at, larger(a & 0x7FFF7FFF, c))


def _differ(found: Tensor, expected: Tensor) -> bool:
    """In any bit, except that one NaN is as good as another."""
    found, expected = found.view(expected.dtype).float(), expected.float()
    return bool(((found.view(torch.int32) != expected.view(torch.int32)) & ~(found.isnan() & expected.isnan())).any())


def mismatches(device: torch.device, architecture: int) -> Iterator[str]:
    """The operations that differ from PyTorch's, on every bfloat16 pattern and on both sides of every tie."""
    index = torch.arange(6 << 16, dtype=torch.int32, device=device)
    low_bits = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32, device=device)
    values = (index << 16 | low_bits[index >> 16]).view(torch.float32)

    halves = torch.empty_like(values, dtype=torch.bfloat16)
    fp8 = {dtype: torch.empty_like(values, dtype=torch.uint8) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)}
    options = build_options(native=True)
    _cast[(len(values) // _TILE.value,)](values, halves, *fp8.values(), architecture >= 90, **options)
    if _differ(halves, values.bfloat16()):
        yield "cast to bfloat16"
    for dtype, codes in fp8.items() if architecture >= 90 else ():
        largest, numbers = torch.finfo(dtype).max, ~values.isnan()  # a NaN's code is never kept
        if _differ(codes[numbers], values[numbers].clamp(-largest, largest).to(dtype)):
            yield f"cast to {str(dtype).removeprefix('torch.')}"

    # The factors are 0, NaN and every power of two that a scale can be. The terms are those that round to an integer.
    a = (values.view(torch.int32) >> 16).short().view(torch.bfloat16)
    scale = index % 257
    b = torch.where(scale == 255, 0x7FC0, (scale << 7).clamp(min=0x40)).masked_fill(scale == 256, 0)
    b, c = b.short().view(torch.bfloat16), (128 + index % 5).bfloat16()
    product, size = a.float() * b.float(), a.float().abs()
    expected = {
        "cast to pairs of bfloat16": values.bfloat16(),
        "rounding to bfloat16": values[::2].bfloat16().float(),
        "product of pairs": product.bfloat16(),
        "multiply-add of pairs": (product + c.float()).bfloat16(),
        "minimum of pairs": torch.where(size < c.float(), size, c.float()).bfloat16(),
        "maximum of pairs": size.maximum(c.float()).bfloat16(),
    }
    operands = tuple(operand.view(torch.int32) for operand in (a, b, c))
    results = tuple(torch.empty_like(operands[0]) for _ in expected)
    _work_on_pairs[(len(values) // 2 // _TILE.value,)](values, operands, results, **options)
    yield from (name for name, found in zip(expected, results, strict=True) if _differ(found, expected[name]))

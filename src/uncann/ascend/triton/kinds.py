"""The types of a block's elements, and how NumPy holds and converts them.

As in Triton's IR, an integer has no sign: it is held as a signed one, and the operation says how to read it. A bfloat16
or FP8 number is held as its bits. A pointer's kind is its element's after a star.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Array = Any
"""A NumPy array, or a NumPy scalar."""

_HELD_AS = {
    "int1": "?",
    "int8": "i1",
    "int16": "i2",
    "int32": "i4",
    "int64": "i8",
    "fp8e4nv": "i1",
    "fp8e5": "i1",
    "bf16": "i2",
    "fp16": "f2",
    "fp32": "f4",
    "fp64": "f8",
}
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

NARROW = ("fp16", "bf16", *_FP8)
"""The narrow floats, on which arithmetic is done in float32 and rounded once."""


def held_as(kind: str) -> np.dtype:
    return np.dtype("i8" if kind[0] == "*" else _HELD_AS[kind])


def is_float(kind: str) -> bool:
    return kind[0] in "fb"


_UNSIGNED = {np.dtype(f"i{size}"): np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {np.dtype("?"): np.dtype("?")}


def unsigned(x: Array) -> Array:
    return x.view(_UNSIGNED[x.dtype])


@functools.cache
def _fp8_values(kind: str) -> Array:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(_FP8[kind]).float().numpy()


def widening(kind: str) -> Callable[[Array], Array]:
    """The conversion from a narrow float to float32, which is exact."""
    if kind == "bf16":
        return lambda bits: (bits.astype(np.int32) << _SIXTEEN).view(np.float32)
    if kind == "fp16":
        return lambda x: x.astype(np.float32)
    values = _fp8_values(kind)
    return lambda codes: values[codes]  # a negative code counts from the end, as the unsigned code does from the start


_ONE, _SIXTEEN, _BELOW_HALF = np.int32(1), np.int32(16), np.int32(0x7FFF)


def _toward_zero(x: Array, dtype: Any) -> Array:
    nearest = x.astype(dtype)
    return np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, dtype(0)), nearest)


def _to_bfloat16(toward_zero: bool, x: Array) -> Array:
    if x.dtype == np.float64:  # to odd, after which a second rounding gives what one would have
        chopped = _toward_zero(x, np.float32)
        x = (chopped.view(np.int32) | (chopped != x)).view(np.float32)
    bits = x.view(np.int32)
    if not toward_zero:  # bits + 0x7FFF + the last bit that stays: a tie goes up only from an odd number
        bits = bits + (((bits >> _SIXTEEN) & _ONE) + _BELOW_HALF)
    codes = (bits >> _SIXTEEN).astype(np.int16)
    is_nan = x != x
    return np.where(is_nan, np.int16(0x7FC0), codes) if is_nan.any() else codes


def _to_fp8(kind: str, toward_zero: bool) -> Callable[[Array], Array]:
    """The conversion to FP8. It saturates, as Triton's does, infinities included."""
    magnitudes = _fp8_values(kind)[:128].astype(np.float64)
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    # A code is the number of thresholds below the magnitude. A tie stays with an even code, and leaves an odd one.
    middles = (magnitudes[:-1] + magnitudes[1:]) / 2
    middles[1::2] = np.nextafter(middles[1::2], 0)
    thresholds = np.nextafter(magnitudes[1:], 0) if toward_zero else middles

    def convert(x: Array) -> Array:
        codes = np.where(x != x, 0x7F, np.searchsorted(thresholds, np.abs(x)))
        return (codes | np.signbit(x) * 0x80).astype(np.int8)

    return convert


@functools.cache
def rounding(kind: str, toward_zero: bool = False) -> Callable[[Array], Array]:
    """The conversion from float32 or float64 to any float. By default it rounds to nearest, and a tie to even."""
    if kind == "bf16":
        return functools.partial(_to_bfloat16, toward_zero)
    if kind in _FP8:
        return _to_fp8(kind, toward_zero)
    dtype = held_as(kind).type
    return (lambda x: _toward_zero(x, dtype)) if toward_zero else (lambda x: x.astype(dtype))


def saturated(x: Array, dtype: np.dtype) -> Array:
    """The integer of this dtype that is nearest to `trunc(x)`. NaN gives 0."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if x.dtype.kind != "f":
        own = np.iinfo(x.dtype)
        return np.clip(x, x.dtype.type(max(low, own.min)), x.dtype.type(min(high, own.max))).astype(dtype)
    # high + 1 is a power of two, and so is exact where `high` is not.
    inside = np.where(x > float(low), x, np.where(x != x, x.dtype.type(0), x.dtype.type(low)))
    return np.where(x >= float(high + 1), dtype.type(high), inside.astype(dtype))


def scalar(number: float, kind: str) -> Array:
    """A Python number as this kind holds it. An integer wraps around."""
    if is_float(kind):
        return np.asarray(rounding(kind)(np.float64(number)))[()]
    return np.bool_(number) if kind == "int1" else np.uint64(int(number) % 2**64).astype(held_as(kind))

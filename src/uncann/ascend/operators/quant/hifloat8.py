"""HiFloat8, the 950's tapered 8-bit float, held as uint8 codes.

A code is a sign, a prefix that gives the exponent's width, the exponent `E` as sign and magnitude, and a mantissa:

| Prefix | `abs(E)` | Mantissa bits |
|---|---|---|
| `0001`, `001`, `01` | 0, 1, 2 to 3 | 3 |
| `10` | 4 to 7 | 2 |
| `11` | 8 to 15 | 1 |
| `0000` | The 3 bits `M` give `2 ** (M - 23)` | 0 |

There is one zero, 0x00, and one NaN, 0x80. The code of `1.5 * 2 ** 15` is infinity.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

MAX = 32768.0
ROUND_MODES = ("round", "hybrid")

_NAN, _INFINITY, _SIGN = 0x80, 0x6F, 0x80
_LEAST_EXPONENT = -22
_OVERFLOW = 1.25 * MAX
_IGNORED_BITS = 19  # of a float32: rounding half away reads only the first four bits of its mantissa
_PREFIXES = {4: 0b1100000, 3: 0b1000000, 2: 0b0100000, 1: 0b0010000, 0: 0b0001000}  # by the exponent's width


def _magnitude(code: int) -> float:
    if code == _INFINITY:
        return math.inf
    for width, prefix in _PREFIXES.items():
        if code >= prefix:
            kept = min(3, 5 - width)
            field, mantissa = divmod(code - prefix, 1 << kept)
            lead = (1 << width) >> 1  # the magnitude's leading 1 is implied, and the sign takes its place
            exponent = -field if field >= lead else field + lead
            return math.ldexp(1 + mantissa / (1 << kept), exponent)
    return math.ldexp(1, code + _LEAST_EXPONENT - 1) if code else 0.0


@functools.cache
def _values() -> np.ndarray:
    """The value of each code."""
    magnitudes = np.array([_magnitude(code) for code in range(_SIGN)], np.float32)
    values = np.concatenate([magnitudes, -magnitudes])
    values[_NAN] = np.nan
    return values


@functools.cache
def _codes(saturate: bool) -> np.ndarray:
    """The code for each value of a float32's leading bits."""
    order = np.argsort(_values()[:_SIGN])
    steps = np.minimum(_values()[order], 1.5 * MAX)
    leading = np.arange(1 << (31 - _IGNORED_BITS), dtype=np.int32) << _IGNORED_BITS
    rank = np.searchsorted(((steps[:-1] + steps[1:]) / 2).view(np.int32), leading, side="right")
    positive = order[np.minimum(rank, _SIGN - 2) if saturate else rank]
    positive[leading > np.float32(np.inf).view(np.int32)] = 0 if saturate else _NAN
    return np.concatenate([positive, np.where(positive, positive | _SIGN, 0)]).astype(np.uint8)


def _look_up(table: np.ndarray, index: Tensor) -> Tensor:
    return torch.from_numpy(table).to(index.device).index_select(0, index.reshape(-1)).view(index.shape)


def _decided(x: Tensor) -> Tensor:
    """`x` with the stochastic part of hybrid rounding done, so that rounding half away does the rest.

    Where `abs(E) >= 4`, a value goes up if the first 14 bits that it loses are at least its last 14 bits.
    """
    bits = x.view(torch.int32)
    exponent = ((bits >> 23) & 0xFF) - 127
    size = exponent.abs()
    lost = 21 + (size >= 8).int() + (size >= 16).int() + (exponent < _LEAST_EXPONENT).int()
    significand = (bits & 0x7FFFFF) | 0x800000
    up = ((significand >> (lost - 14)) & 0x3FFF) >= (bits & 0x3FFF)
    rounded = ((bits >> lost) + up) << lost
    rounded = torch.where(exponent < _LEAST_EXPONENT, bits * up, rounded)
    return torch.where((size >= 4) & (x.abs() < _OVERFLOW), rounded.view(torch.float32), x)


def encode(x: Tensor, round_mode: str = "round", *, saturate: bool = False) -> Tensor:
    """The uint8 codes of `x`, which is read as float32.

    "round" rounds half away from zero. "hybrid" does so between 2 ** -3 and 2 ** 4, and elsewhere rounds
    stochastically, with the value's own last bits as the threshold. From 40960 on, a value becomes infinite. With
    `saturate` it becomes 32768, as infinity does, and NaN becomes 0.
    """
    if round_mode not in ROUND_MODES:
        raise ValueError(f"round_mode must be 'round' or 'hybrid', but got {round_mode!r}")
    values = x.detach().float() * 1  # a copy, in which every NaN has its leading bit
    if round_mode == "hybrid":
        values = _decided(values)
    index = values.view(torch.int32).bitwise_right_shift_(_IGNORED_BITS).bitwise_and_((1 << (32 - _IGNORED_BITS)) - 1)
    return _look_up(_codes(saturate), index)


def decode(codes: Tensor) -> Tensor:
    """The float32 values of `codes`, which may have any dtype of one byte."""
    return _look_up(_values(), codes.view(torch.uint8).int())

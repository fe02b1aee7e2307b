"""HiFloat8 against its published definition, spelled with strings of bits and exact fractions."""

import math
import struct
from fractions import Fraction

import pytest
import torch

from uncann.ascend.operators.quant import hifloat8

WIDTHS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}


def value_of(code):
    special = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
    if code in special:
        return special[code]
    sign, bits = (-1) ** (code >> 7), f"{code:08b}"[1:]
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits[4:], 2) - 23)
    (prefix,) = (prefix for prefix in WIDTHS if bits.startswith(prefix))
    field, mantissa = bits[len(prefix) :][: WIDTHS[prefix]], bits[len(prefix) + WIDTHS[prefix] :]
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return sign * 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))


STEPS = sorted(value_of(code) for code in range(128))[:-1]


def rounded(value, mode):
    if abs(value) >= 40960:
        return math.copysign(math.inf, value)
    low = max(step for step in STEPS if step <= abs(value))
    high = min((step for step in STEPS if step > low), default=49152)
    part = (Fraction(abs(value)) - Fraction(low)) / Fraction(high - low)
    up = part >= Fraction(1, 2)
    if mode == "hybrid" and not 2**-3 <= abs(value) < 16 and abs(value) >= 2**-23:
        up = int(part * 2**14) >= struct.unpack("I", struct.pack("f", value))[0] % 2**14
    return math.copysign(low if not up else high if high <= 32768 else math.inf, value)


def test_every_code_has_its_value():
    expected = torch.tensor([value_of(code) for code in range(256)])
    codes = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(hifloat8.decode(codes), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(hifloat8.encode(expected), codes)


@pytest.mark.parametrize("mode", ["round", "hybrid"])
def test_rounding(mode):
    steps = torch.tensor([*STEPS, 49152])
    ties = (steps[1:] + steps[:-1]) / 2
    anywhere = torch.exp2(torch.rand(600, generator=torch.Generator().manual_seed(0)) * 44 - 26)
    x = torch.cat([steps, ties, ties.nextafter(torch.zeros(())), anywhere])
    x[::2] *= -1
    assert hifloat8.decode(hifloat8.encode(x, mode)).tolist() == [rounded(value, mode) for value in x.tolist()]


@pytest.mark.parametrize("mode", ["round", "hybrid"])
def test_values_beyond_the_range(mode):
    x = torch.tensor([[math.inf, -1e9], [math.nan, -1e-30]]).t()
    assert hifloat8.encode(x, mode).t().tolist() == [[0x6F, 0xEF], [0x80, 0]]
    assert hifloat8.encode(x, mode, saturate=True).t().tolist() == [[0x6E, 0xEE], [0, 0]]
    signalling = torch.tensor(0x7F800001, dtype=torch.int32).view(torch.float32)
    assert hifloat8.encode(signalling, mode).item() == 0x80


def test_an_unknown_rounding_is_refused():
    with pytest.raises(ValueError, match="round_mode must be"):
        hifloat8.encode(torch.ones(1), "rint")

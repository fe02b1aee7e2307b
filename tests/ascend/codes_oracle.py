"""The codes of the quantisers with float scales: from gfloat, or from the format's published definition."""

import math
import struct
from fractions import Fraction

import gfloat
import torch
from gfloat import formats

_HIFLOAT8_WIDTHS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_IN_GFLOAT = {
    "float8_e4m3fn": formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float4_e2m1fn_x2": formats.format_info_ocp_e2m1,
}
_MODES = ("TiesToEven", "TiesToAway", "TowardNegative", "TowardPositive", "TowardZero")
LARGEST = {"int8": 127, "int4": 7, "hifloat8": 32768, "float4_e1m2fn_x2": 1.75}
LARGEST |= {name: info.max for name, info in _IN_GFLOAT.items()}


def hifloat8_value(code):
    special = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
    if code in special:
        return special[code]
    sign, bits = (-1) ** (code >> 7), f"{code:08b}"[1:]
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits[4:], 2) - 23)
    ((prefix, width),) = (item for item in _HIFLOAT8_WIDTHS.items() if bits.startswith(item[0]))
    field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return sign * 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))


HIFLOAT8_CODES = {hifloat8_value(code): code for code in range(256)}
HIFLOAT8_STEPS = sorted(hifloat8_value(code) for code in range(128))[:-1]


def hifloat8_rounded(value, mode="round"):
    if abs(value) >= 40960:
        return math.copysign(math.inf, value)
    low = max(step for step in HIFLOAT8_STEPS if step <= abs(value))
    high = min((step for step in HIFLOAT8_STEPS if step > low), default=49152)
    part = (Fraction(abs(value)) - Fraction(low)) / Fraction(high - low)
    up = part >= Fraction(1, 2)
    if mode == "hybrid" and not 2**-3 <= abs(value) < 16 and abs(value) >= 2**-23:
        up = int(part * 2**14) >= struct.unpack("I", struct.pack("f", value))[0] % 2**14
    return math.copysign(low if not up else high if high <= 32768 else math.inf, value)


def _code(value, kind, mode, saturate):
    value = 0.0 if math.isnan(value) else value
    if kind == "hifloat8":
        return HIFLOAT8_CODES[hifloat8_rounded(max(-32768, min(value, 32768)) if saturate else value)]
    if kind in _IN_GFLOAT:
        info = _IN_GFLOAT[kind]
        return gfloat.encode_float(info, gfloat.round_float(info, value, gfloat.RoundMode[_MODES[mode]], saturate))
    if kind == "float4_e1m2fn_x2":  # quarters, with a sign
        return min(round(abs(value) * 4), 7) + 8 * (math.copysign(1, value) < 0)
    return round(max(-LARGEST[kind] - 1, min(value, LARGEST[kind]))) % (2 * LARGEST[kind] + 2)


def codes_of(values, kind, mode=0, *, saturate=True):
    """As bytes, with the first of two 4-bit codes in the low nibble. NaN gives 0. `mode` indexes gfloat's roundings."""
    codes = [_code(value, kind, mode, saturate) for value in values.flatten().tolist()]
    codes = torch.tensor(codes, dtype=torch.uint8).view(values.shape)
    return codes[..., 0::2] + 16 * codes[..., 1::2] if kind.startswith(("int4", "float4")) else codes


def assert_codes(y, values, kind, mode=0):
    """For float64 `values` that the operator computes in float32: each code is right for a value within 2^-18 of it.

    That is 32 roundings of float32, and no operator makes as many. Offsets may cancel, so it is of the largest value.
    """
    slack = 2**-18 * (values.abs().nan_to_num().amax() if kind.startswith("int") else values.abs())
    low, high, found = codes_of(values - slack, kind, mode), codes_of(values + slack, kind, mode), y.view(torch.uint8)
    assert found.shape == low.shape
    for mask in (0x0F, 0xF0) if kind.startswith(("int4", "float4")) else (0xFF,):
        assert ((found & mask == low & mask) | (found & mask == high & mask)).all()

"""HiFloat8 against its published definition."""

import math

import pytest
import torch

from tests.ascend.codes_oracle import HIFLOAT8_STEPS, hifloat8_rounded, hifloat8_value
from uncann.ascend.operators.quant import hifloat8


def test_every_code_has_its_value():
    expected = torch.tensor([hifloat8_value(code) for code in range(256)])
    codes = torch.arange(256, dtype=torch.uint8)
    torch.testing.assert_close(hifloat8.decode(codes), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(hifloat8.encode(expected), codes)


@pytest.mark.parametrize("mode", ["round", "hybrid"])
def test_rounding(mode):
    steps = torch.tensor([*HIFLOAT8_STEPS, 49152])
    ties = (steps[1:] + steps[:-1]) / 2
    anywhere = torch.exp2(torch.rand(600, generator=torch.Generator().manual_seed(0)) * 44 - 26)
    x = torch.cat([steps, ties, ties.nextafter(torch.zeros(())), anywhere])
    x[::2] *= -1
    assert hifloat8.decode(hifloat8.encode(x, mode)).tolist() == [hifloat8_rounded(value, mode) for value in x.tolist()]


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

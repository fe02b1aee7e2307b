import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import assert_codes
from tests.ascend.mx_oracle import (
    dirty_950,  # noqa: F401
    randn,
)
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.norm.add_rms_norm_quant import AddRmsNormQuant

fused = torch.ops.npu.npu_add_rms_norm_quant


def unit(total, dims=-1):
    return total / (total.square().mean(dims, keepdim=True) + 0.25).sqrt()


@pytest.mark.parametrize(("kind", "div_mode"), [("int8", True), ("float8_e5m2", False), ("hifloat8", True)])
def test_two_results(kind, div_mode):
    x1, x2, gamma, beta = randn(3, 2, 8), randn(3, 2, 8), randn(2, 8), randn(2, 8)
    scales, zero_points = torch.rand(2, 2, 8) / 10 + 0.01, torch.randint(-9, 9, (2, 8)).int()
    options = {"epsilon": 0.25, "div_mode": div_mode, "dst_type": CONSTANTS[kind]}
    y1, y2, total = fused(x1, x2, gamma, scales[0], zero_points, beta, scales[1], **options)
    y, factors = unit(x1.double() + x2, (1, 2)) * gamma + beta, scales.double() ** (-1 if div_mode else 1)
    assert torch.equal(total, x1 + x2)
    assert_codes(y1, y * factors[0] + zero_points, kind)
    assert_codes(y2, y * factors[1], kind)
    unscaled = fused(x1, x2, gamma, scales[0], None, beta, None, zero_points, **options)[1]
    assert_codes(unscaled, y + zero_points, kind)


def test_the_910b_normalises_the_rounded_sum(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x1, x2, gamma, scale = randn(4, 64), randn(4, 64), randn(64), torch.tensor([2**-5]).bfloat16()
    y1, y2, _ = fused(x1, x2, gamma, scale, None, epsilon=0.25)
    assert_codes(y1, unit((x1 + x2).double()) * gamma * 32, "int8")
    assert y2.shape == y1.shape and not y2.any()


def test_the_norm_itself_in_c(c_memory, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x1, x2, gamma = (randn(*shape, dtype=torch.float16) for shape in ((2, 16), (2, 16), (1, 16)))
    form, y = AddRmsNormQuant.forms[-1], torch.zeros(2, 16, dtype=torch.int8)
    arguments = dict.fromkeys(form.names) | {"x1": x1, "x2": x2, "gamma": gamma, "scales1": torch.full((16,), 2**-5)}
    arguments |= {"axis": -1, "epsilon": 0.25, "div_mode": True, "y1": y, "y2": y, "rms_norm": torch.zeros_like(x1)}
    status, message, buffers = forms.in_c(form, arguments)
    assert status == 0, message
    norm = buffers["rms_norm"].read().double()
    # Two roundings to float16, whose least step is 2^-24.
    torch.testing.assert_close(norm, unit((x1 + x2).double()) * gamma, rtol=2**-10 + 2**-18, atol=2**-23)
    assert_codes(buffers["y1"].read(), norm * 32, "int8")

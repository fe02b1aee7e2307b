"""The reference against outside oracles."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from tests.support import DTYPES, unpacked
from uncann import MXTensor
from uncann.bench import inputs
from uncann.mx import reference
from uncann.mx.formats import FORMATS
from uncann.mx.tensor import wrap

GFLOAT = {
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
    "e1m2": gfloat.FormatInfo(
        "e1m2",
        k=4,
        precision=3,
        bias=1,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    ),
}
ROUNDINGS = {
    "rint": gfloat.RoundMode.TiesToEven,
    "round": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
}
MODES = [(fmt, mode) for fmt in GFLOAT for mode in ROUNDINGS if mode == "rint" or GFLOAT[fmt].k == 4]
TORCHAO = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}


def gfloat_codes(values, fmt, rounding):
    return gfloat.encode_ndarray(GFLOAT[fmt], gfloat.round_ndarray(GFLOAT[fmt], values, ROUNDINGS[rounding], sat=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("fmt", "rounding"), MODES)
def test_every_pattern_under_a_scale_of_one_rounds_as_in_gfloat(fmt, rounding, dtype):
    values = inputs.every_pattern(dtype)
    values = values[values.abs() < 2.0 ** (GFLOAT[fmt].emax + 1)]
    x = torch.stack([values, torch.full_like(values, 2.0 ** GFLOAT[fmt].emax)], -1)
    q = wrap(*reference.mx_quantize(x, fmt, "floor", rounding, -1), fmt)
    assert (q.scales == 127).all()
    np.testing.assert_array_equal(unpacked(q).numpy(), gfloat_codes(x.double().numpy(), fmt, rounding))


@pytest.mark.parametrize("dtype", [*DTYPES[:2], pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("fmt", "rounding"), MODES)
def test_every_pattern_in_mixed_blocks_agrees_with_gfloat(fmt, rounding, dtype):
    x = inputs.hard_blocks(dtype)
    q = wrap(*reference.mx_quantize(x, fmt, "floor", rounding, -1), fmt)
    finite = x.isfinite().all(-1)
    assert (q.scales[~finite] == 255).all() and (unpacked(q)[~finite] == 0).all()

    values = x[finite].double().numpy()
    scales = np.array([[gfloat.compute_scale_amax(GFLOAT[fmt].emax, block)] for block in values])
    np.testing.assert_array_equal(q.scales[finite].numpy(), np.log2(scales) + 127)
    # Two rules are the vendor's own: the least scale gives zeros, and so does a product that underflows.
    p = values / scales
    lost = (scales == 2.0**-127) | (abs(p) <= (2.0**-134 if dtype == torch.bfloat16 else 2.0**-150))
    np.testing.assert_array_equal(unpacked(q)[finite].numpy(), gfloat_codes(np.where(lost, p * 0, p), fmt, rounding))


@pytest.mark.parametrize("fmt", GFLOAT)
def test_every_code_has_gfloats_value(fmt):
    every = torch.arange(256, dtype=torch.uint8).view(FORMATS[fmt].dtype)
    q = MXTensor(every, torch.full((8 * 8 // GFLOAT[fmt].k,), 127, dtype=torch.uint8), fmt)
    (values,) = reference.mx_dequantize(q.codes, q.scales, fmt, -1, torch.float32)
    np.testing.assert_array_equal(values.numpy(), gfloat.decode_ndarray(GFLOAT[fmt], unpacked(q).long().numpy()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rule", ["floor", "rceil", "even"])
@pytest.mark.parametrize("fmt", TORCHAO)
def test_agrees_with_torchao_between_the_extreme_scales(fmt, rule, dtype):
    # torchao finds rceil's exponent with a float32 logarithm, which cannot tell a boundary from its neighbours.
    x = inputs.hard_blocks(torch.bfloat16 if rule == "rceil" else dtype).to(dtype)
    x = torch.cat([x, inputs.hard_rows(64, 1024, dtype).view(-1, 32)])
    x = x[x.float().abs().amax(-1) < 2.0**127]  # "even" rounds the last binade up to Inf there
    codes, scales = reference.mx_quantize(x, fmt, rule, "rint", -1)
    their_scales, their_codes = to_mx(x, TORCHAO[fmt], 32, ScaleCalculationMode(rule))
    usual = scales[:, 0] > 0
    assert usual.float().mean() > 0.8
    assert torch.equal(scales[usual], their_scales.view(torch.uint8)[usual])
    assert torch.equal(codes.view(torch.uint8)[usual], their_codes.view(torch.uint8)[usual])


def test_torchao_decodes_our_mxfp4():
    codes, scales = reference.mx_quantize(torch.full((1, 32), 6.0), "e2m1", "floor", "rint", -1)
    assert scales.tolist() == [[127]] and codes.tolist() == [[0x77] * 16]
    decoded = to_dtype(codes, scales.view(torch.float8_e8m0fnu), TORCHAO["e2m1"], 32, torch.float32)
    assert decoded.tolist() == [[6.0] * 32]


@pytest.mark.parametrize("width", [1, 100, 4096, 9000, 70000])
def test_norm_agrees_with_pytorch_in_float64(width):
    x, residual, gamma = torch.randn(5, width), torch.randn(5, width), torch.randn(width)
    y, total, rstd = reference.add_rms_norm(x, residual, gamma, 1e-5)
    s = (x + residual).double()
    assert torch.equal(total, x + residual)
    # Four roundings lead to rstd, halved by the root, and y has two more: 2^-22 and 2^-21 cover them.
    torch.testing.assert_close(rstd.double(), (s.square().mean(-1, True) + 1e-5).rsqrt(), rtol=2**-22, atol=0)
    torch.testing.assert_close(y.double(), torch.rms_norm(s, [width], gamma.double(), 1e-5), rtol=2**-21, atol=0)


def test_swiglu_agrees_with_pytorch():
    gate, up = 3 * torch.randn(2, 64, 512).bfloat16()
    y = (torch.nn.functional.silu(gate.double()) * up.double()).bfloat16()
    codes, scales = reference.swiglu_mx_quant(gate, up, "e4m3", "floor", "rint")
    their_scales, their_codes = to_mx(y, torch.float8_e4m3fn, 32)
    assert torch.equal(scales, their_scales.view(torch.uint8))
    assert (codes.view(torch.uint8) != their_codes.view(torch.uint8)).sum() <= 2  # float32 against float64, near a tie

"""Worked examples and edge cases with known answers, on every backend."""

import math

import pytest
import torch

import uncann
from tests.support import DTYPES, OPS, unpacked
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits, leaves
from uncann.mx.formats import FORMATS

pytestmark = pytest.mark.usefixtures("backend")

A = [7, 5, 2.5, 0.25, -0.25, -0.75, -2.5, -0.0]
C = [1.875, 0.625, -0.125, -1.375]


def bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("values", "fmt", "rule", "rounding", "scale", "codes"),
    [
        ([1, -0.5, 0.3125, 0], "e4m3", "floor", "rint", 119, "78 F0 6A 00"),
        ([1, -0.5, 0.3125, 0], "e5m2", "floor", "rint", 112, "78 F4 71 00"),
        ([500, 448, -1, 17], "e4m3", "floor", "rint", 127, "7E 7E B8 58"),
        ([500, 448, -1, 17], "e4m3", "rceil", "rint", 128, "78 76 B0 50"),
        ([448, 19, 2**-9, -(2**-10)], "e4m3", "rceil", "rint", 127, "7E 5A 01 80"),
        ([65280, -1], "e5m2", "floor", "rint", 127, "7B BC"),
        (A, "e2m1", "floor", "rint", 127, "7 6 4 0 8 A C 8"),
        (A, "e2m1", "floor", "round", 127, "7 7 5 1 9 A D 8"),
        (A, "e2m1", "floor", "floor", 127, "7 6 4 0 9 A D 8"),
        (C, "e1m2", "floor", "rint", 127, "7 2 8 E"),
        (C, "e1m2", "floor", "round", 127, "7 3 9 E"),
        (C, "e1m2", "floor", "floor", 127, "7 2 9 E"),
        ([0, -0.0], "e4m3", "floor", "rint", 0, "00 80"),
        ([math.inf, -1], "e5m2", "floor", "rint", 255, "00 00"),
        ([2**-119, -(2**-120)], "e4m3", "floor", "rint", 0, "00 80"),
        ([2**-119, -(2**-120)], "e4m3", "rceil", "rint", 0, "78 F0"),
        ([2.0**100, -(2**-100)], "e2m1", "floor", "floor", 225, "6 8"),
        ([6.5, 1], "e2m1", "rceil", "rint", 128, "5 1"),  # the vendor's rule 2, with a largest value of 6
        ([6.5, 1], "e2m1", "even", "rint", 127, "7 2"),  # and of 7
        ([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], "e2m1", "floor", "rint", 127, "0 2 2 4 4 6 6 7"),
    ],
)
def test_worked_examples(values, fmt, rule, rounding, scale, codes):
    q = uncann.mx_quantize(bf16(values), fmt, scale_rule=rule, rounding=rounding)
    assert q.scales.tolist() == [scale]
    assert unpacked(q).tolist() == [int(code, 16) for code in codes.split()]


def test_the_even_element_is_the_low_nibble():
    assert uncann.mx_quantize(bf16(A), "e2m1").codes.tolist() == [0x67, 0x04, 0xA8, 0x8C]


def test_fused_example_normalises_the_unrounded_sum():
    y, residual, rstd = uncann.add_rms_norm_mx_quant(bf16([1, 2, 3, 256]), bf16([0, -4, 0.5, 1]), bf16([1] * 4))
    assert residual.tolist() == [1, -2, 3.5, 256]
    assert rstd.view(torch.int32).tolist() == [0x3BFEF879]
    assert (y.scales.tolist(), unpacked(y).tolist()) == ([120], [0x38, 0xC0, 0x46, 0x78])


def test_rceil_multiplies_by_the_rounded_reciprocal():
    """At the foot of the range, the product of the value just past 1.75 * 2^e rounds back onto 2^-127."""
    bits = torch.tensor([[8 << 23 | 0x600001], [8 << 23 | 0x600002], [127 << 23 | 0x600001]], dtype=torch.int32)
    assert uncann.mx_quantize(bits.view(torch.float32), scale_rule="rceil").scales.flatten().tolist() == [0, 1, 120]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_one_non_finite_value_spoils_its_own_block_only(poison, fmt, dtype):
    x = torch.ones(32, 96, dtype=dtype)
    x[:, 32:64].fill_diagonal_(poison)
    q = uncann.mx_quantize(x, fmt)
    assert (q.scales[:, 1] == 255).all() and (unpacked(q)[:, 32:64] == 0).all()
    values = q.dequantize()
    assert values[:, 32:64].isnan().all() and (values[:, :32] == 1).all() and (values[:, 64:] == 1).all()


@pytest.mark.parametrize("fmt", FORMATS)
def test_zeros_and_tiny_values_give_no_nan(fmt):
    q = uncann.mx_quantize(bf16([[0.0] * 32, [1e-36] * 32]), fmt)
    assert q.scales.flatten().tolist() == [0, max(7 - FORMATS[fmt].emax, 0)]  # 1e-36 is 1.33 * 2^(7 - 127)
    assert q.dequantize().isfinite().all()


@pytest.mark.parametrize(("width", "blocks"), [(4304, 135), (352, 11), (2, 1)])
def test_scales_are_unpadded(width, blocks):
    assert uncann.mx_quantize(torch.randn(3, width), "e2m1").scales.shape == (3, blocks)


def test_special_rows_of_the_fused_norm():
    x = torch.ones(4, 64, dtype=torch.bfloat16)
    x[0, 0], x[1, 0], x[1, 33], x[2], x[3] = math.nan, math.inf, -1, 0, 1e30
    y, _, rstd = uncann.add_rms_norm_mx_quant(x, torch.zeros_like(x), torch.ones(64))
    assert rstd[0].isnan() and rstd[1:].flatten().tolist() == [0, 1000, 0]
    assert y.scales.tolist() == [[255, 255], [255, 0], [0, 0], [0, 0]]
    assert unpacked(y).nonzero().tolist() == [[1, 33]] and unpacked(y)[1, 33] == 0x80

    y, rstd = uncann.rms_norm_mx_quant(x[2], torch.ones(64), eps=0.0)
    assert rstd.item() == math.inf and y.scales.tolist() == [255, 255]


def test_negative_zero_survives_only_without_beta():
    x, gamma = bf16([-0.0, 1]), bf16([1, 1])
    assert unpacked(uncann.rms_norm_mx_quant(x, gamma).y)[0] == 0x80
    assert unpacked(uncann.rms_norm_mx_quant(x, gamma, bf16([])).y)[0] == 0x80
    assert unpacked(uncann.rms_norm_mx_quant(x, gamma, bf16([0, 0])).y)[0] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_residual_overflows_to_inf_but_the_norm_sees_float32(dtype):
    x = torch.full((32,), 60000.0, dtype=dtype)
    y, residual, _ = uncann.add_rms_norm(x, x, torch.ones(32))
    assert (y == 1).all() and residual.isinf().all() == (dtype == torch.float16)


@pytest.mark.parametrize("payload", [0x7FFFFFFF, -1, 0x7F800001])
def test_any_nan_in_a_float32_gamma_stays_nan_in_bfloat16(payload):
    gamma = torch.tensor([payload, 0x3F800000], dtype=torch.int32).view(torch.float32)
    assert uncann.rms_norm(bf16([1, 1]), gamma).y.isnan().tolist() == [True, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", DTYPES)
def test_fusing_changes_no_byte(dtype, weights):
    x, residual = (inputs.hard_rows(9, 1100, dtype, seed) for seed in (0, 5))
    gamma = inputs.norm_weight(1100, weights)
    y, total, rstd = uncann.add_rms_norm(x, residual, gamma)
    assert_same_bits(uncann.add_rms_norm_mx_quant(x, residual, gamma), (uncann.mx_quantize(y), total, rstd))
    y, rstd = uncann.rms_norm(x, gamma)
    assert_same_bits(uncann.rms_norm_mx_quant(x, gamma, fmt="e2m1"), (uncann.mx_quantize(y, "e2m1"), rstd))


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (3, 0), (0,)])
def test_empty_inputs(op, shape):
    result = op(*op.arguments(shape), fmt="e2m1")
    y = result.y if op.normalises else result
    assert y.shape == shape
    if op.quantises:
        assert y.scales.shape == (*shape[:-1], shape[-1] // 32) and y.dequantize().shape == shape
    if op.normalises:
        assert result.rstd.shape == (*shape[:-1], 1) and result.rstd.isnan().all()
    assert [t.dtype for t in leaves(result)] == [t.dtype for t in leaves(op(*op.arguments((2, 64)), fmt="e2m1"))]


@pytest.mark.parametrize(
    ("fmt", "dtype", "overflow", "nan", "negative_zero"),
    [
        ("e4m3", torch.float32, math.inf, math.nan, -0.0),
        ("e4m3", torch.bfloat16, torch.finfo(torch.bfloat16).max, 0.0, 0.0),
        ("e5m2", torch.float16, 65504, 0.0, 0.0),
        ("e2m1", torch.float32, math.inf, math.nan, -0.0),
        ("e2m1", torch.bfloat16, math.inf, math.nan, -0.0),
        ("e2m1", torch.float16, 65504, 0.0, -0.0),
    ],
)
def test_dequantize_follows_the_vendors_casts(fmt, dtype, overflow, nan, negative_zero):
    form = FORMATS[fmt]
    codes = torch.tensor([[form.largest_code], [1], [2 ** (form.bits - 1)]], dtype=torch.uint8).view(form.dtype)
    q = uncann.MXTensor(codes, torch.tensor([[254], [255], [127]], dtype=torch.uint8), fmt)
    assert_same_bits(q.dequantize(dtype)[:, 0], torch.tensor([overflow, nan, negative_zero], dtype=dtype))

import pytest
import torch

from tests.ascend.mx_oracle import assert_refused, dirty_950, randn  # noqa: F401
from tests.ascend.operators.matmul.operands import (
    assert_sums,
    e2m1_values,
    in_words,
    int4,
    int8,
    small_floats,
    spread,
    ten_bits,
)
from uncann.ascend.status import INVALID

matmul, pack = torch.ops.npu.npu_weight_quant_batchmatmul, torch.ops.npu.npu_trans_quant_param


@pytest.mark.parametrize(("shape", "group"), [((1,), 0), ((8,), 0), ((1, 8), 0), ((3, 8), 32)])
def test_integers(shape, group):
    x, scale, offset, bias, codes = randn(3, 72), randn(*shape), randn(*shape), torch.randn(8), int4(72, 8)
    scales, offsets = (spread(t, (72, 8), (32, 1)) if group else t.double() for t in (scale, offset))
    values = ((codes + offsets).bfloat16().double() * scales).bfloat16()
    for weight in (codes.to(torch.int8), in_words(codes), in_words(codes.T).contiguous().T):
        y = matmul(x, weight, scale, offset, bias=bias, antiquant_group_size=group)
        assert y.dtype == x.dtype
        assert_sums(y, x, values, bias)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, "hifloat8"], ids=str)
def test_small_floats(kind):
    x, (weight, values), scale = torch.randn(3, 9).half(), small_floats(kind, 9, 4), torch.rand(4).half()
    assert_sums(matmul(x, weight, scale, weight_dtype=290 if kind == "hifloat8" else None), x, (values * scale).half())


def test_e2m1():
    x, codes, powers = randn(3, 64), torch.arange(512).view(64, 8) * 7 % 16, torch.randint(-3, 3, (2, 8))
    weight = in_words(codes).view(torch.float32)
    for scale in ((2.0**powers).to(torch.float8_e8m0fnu), randn(2, 8)):
        values = (e2m1_values(codes) * spread(scale.float(), (64, 8), (32, 1))).bfloat16()
        assert_sums(matmul(x, weight, scale, antiquant_group_size=32), x, values)


def test_the_packed_scales_of_the_910b(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, weight, scale, offset = int4(3, 16).half(), int8(16, 4), torch.rand(4) / 9 + 0.01, int4(4).int()
    assert_sums(matmul(x, weight, pack(scale), offset), x, (weight + offset) * ten_bits(scale).double())
    rounded = ((x.long() @ weight.long()) * ten_bits(scale)).round().clamp(-256, 255)
    for given in ((scale, offset.float()), (pack(scale, offset.float()),)):
        y = matmul(x, weight, torch.ones(1).half(), None, *given)
        assert torch.equal(y, (rounded + offset).clamp(-128, 127).to(torch.int8))


REFUSALS = {
    "x dim must be 2": {"x": randn(1, 3, 64)},
    "antiquant_scale dtype must be BFLOAT16": {"antiquant_scale": torch.ones(8)},
    "antiquant_scale shape must be [2, 8]": {"antiquant_group_size": 32},
    "antiquant_offset shape must be [8]": {"antiquant_offset": randn(1)},
    "same K, got 64 and 32": {"weight": int8(32, 8)},
    "quant_scale must be None on the Ascend950": {"quant_scale": torch.ones(8)},
    "quant_offset must be None without": {"quant_offset": torch.ones(8)},
    "must be above 0 for an E2M1": {"weight": torch.ones(64, 1)},
    "antiquant_offset must be None": {"weight": int8(64, 8), "weight_dtype": 290, "antiquant_offset": randn(8)},
    "got FLOAT8_E5M2": {"weight": torch.ones(64, 8).to(torch.float8_e5m2)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    given = {"x": randn(3, 64), "weight": int8(64, 8), "antiquant_scale": randn(8)}
    assert_refused(matmul, given | REFUSALS[message], INVALID, message)

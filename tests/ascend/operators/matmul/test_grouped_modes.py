"""The quantised modes of `npu_grouped_matmul`, against float64. Unless a test says so, one rounding separates them."""

import math

import pytest
import torch

from tests.ascend.mx_oracle import E2M1, E4M3, VALUES, dirty_950, randn  # noqa: F401
from tests.ascend.operators.matmul import groups
from tests.ascend.operators.matmul.groups import COUNTS, EXPERT_OF_ROW, by_row, fp8, int4, packed
from tests.ascend.operators.matmul.operands import E8M0, int8, mx_backend, operand, ten_bits  # noqa: F401
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close

HIFLOAT8, E1M2 = 290, 297
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MX = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0}


def grouped(x, weight, counts=COUNTS, *, stacked=True, group_type=0, **options):
    """Puts the tensors in lists: of one, or of the experts."""
    lists = {
        name: [value] if stacked or name == "per_token_scale" else list(value)
        for name, value in (options | {"weight": weight}).items()
        if torch.is_tensor(value)
    }
    cut = {"group_list": torch.tensor(counts), "group_list_type": 1, "group_type": group_type, "split_item": 2}
    return torch.ops.npu.npu_grouped_matmul([x], **options | lists, **cut)[0]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [("int8", F16), ("int4", BF16), ("runs", BF16), ("transposed", F16)])
def test_antiquantised_integers(kind, dtype, stacked):
    """Whole offsets and scales that are powers of two leave the weight exact."""
    codes, values = (int8(4, 16, 16) // 4,) * 2 if kind == "int8" else int4(4, 16, 16)
    codes, values = (codes.mT, values.mT) if kind == "transposed" else (codes, values)
    shape = (4, 2, 16) if kind in ("runs", "transposed") else (4, 16)
    x, bias = randn(6, 16, dtype=dtype), randn(4, 16, dtype=F32)
    scale, offset = (2.0 ** torch.randint(-3, 3, shape)).to(dtype), torch.randint(-3, 4, shape).to(dtype)
    wide_scale, wide_offset = (t.view(4, -1, 1, 16).double() for t in (scale, offset))
    weight = ((values.unflatten(1, (wide_scale.shape[1], -1)) + wide_offset) * wide_scale).flatten(1, 2)
    y = grouped(x, codes, antiquant_scale=scale, antiquant_offset=offset, bias=bias, stacked=stacked)
    assert y.dtype == dtype
    assert_close([y], [by_row(x, weight) + bias[EXPERT_OF_ROW]])


@pytest.mark.parametrize(("chip", "expected"), [("Ascend910B", 193), ("Ascend950", 192)])
def test_only_the_950_rounds_a_weight_before_its_scale(chip, expected, monkeypatch):
    """128.5 is 128 in bfloat16, and 128.5 * 1.5 is 193."""
    monkeypatch.setenv("UNCANN_CHIP", chip)
    one, weight = torch.ones(1, 1, dtype=BF16), torch.full((1, 1, 1), 127, dtype=torch.int8)
    assert grouped(one, weight, [1], antiquant_scale=1.5 * one, antiquant_offset=1.5 * one) == expected


def test_antiquantised_floats():
    x, scale, weight = randn(6, 64), (2.0 ** torch.randint(-3, 3, (4, 16))).bfloat16(), fp8(4, 16, 64).mT
    assert_close([grouped(x, weight, antiquant_scale=scale)], [by_row(x, weight.double() * scale[:, None])])
    nibbles, powers = torch.randint(16, (4, 64, 16)), torch.randint(124, 130, (4, 2, 16))
    values = torch.tensor(VALUES[E2M1] + [-value for value in VALUES[E2M1]])[nibbles]
    y = grouped(x, groups.words(nibbles).view(F32), antiquant_scale=powers.byte())
    assert_close([y], [by_row(x, values * 2.0 ** (powers.repeat_interleave(32, 1) - 127))])


@pytest.mark.parametrize("layout", ["stacked", "listed", "flat"])
@pytest.mark.usefixtures("mx_backend")
def test_mxfp8_by_mxfp4_with_antiquant_scale(layout):
    x, weight = operand((6, 128), E4M3, -1), operand((4, 128, 6), E2M1, -2, True)
    scale, tokens = (weight.scale.mT.flatten(1, 2), x.scale.flatten(1)) if layout == "flat" else (weight.scale, x.scale)
    scale = scale.mT.contiguous().mT if layout == "flat" else scale
    options = {
        "x_dtype": torch.float8_e4m3fn,
        "weight_dtype": E2M1,
        "per_token_scale_dtype": E8M0,
        "output_dtype": BF16,
    }
    y = grouped(
        x.codes, weight.codes, antiquant_scale=scale, per_token_scale=tokens, stacked=layout != "listed", **options
    )
    assert_close([y], [by_row(x.values, weight.values)])


@pytest.mark.parametrize("x_dtype", [E1M2, E2M1, E4M3])
@pytest.mark.usefixtures("mx_backend")
def test_e1m2(x_dtype):
    """Its codes are a sign and a count of quarters."""

    def quarters(*shape):
        nibbles = torch.randint(16, shape)
        return groups.words(nibbles).view(torch.uint8), (nibbles & 7) / 4 * (1 - 2 * (nibbles >> 3))

    (weight, values), scale = quarters(4, 6, 64), torch.full((4, 6, 1, 2), 128, dtype=torch.uint8).transpose(1, 2)
    x, tokens, x_values = operand((6, 64), E2M1 if x_dtype == E1M2 else x_dtype, -1)
    if x_dtype == E1M2:
        (x, x_values), tokens = quarters(6, 64), torch.full_like(tokens, 127)
    dtypes = {"x_dtype": x_dtype, "weight_dtype": E1M2, "output_dtype": BF16, **MX}
    y = grouped(x, weight.mT, scale=scale, per_token_scale=tokens, **dtypes)
    assert_close([y], [by_row(x_values, 2 * values.mT)])


@pytest.mark.parametrize("token_shape", [None, (6,), (4,), (4, 1)])
@pytest.mark.parametrize("shape", [(4, 5), (4, 1), (4,)])
def test_fp8_with_float_scales(shape, token_shape):
    x, weight, scale = fp8(6, 16), fp8(4, 16, 5, dtype=torch.float8_e5m2), torch.rand(shape)
    tokens, factor = token_shape and torch.rand(token_shape), scale.view(4, -1)[EXPERT_OF_ROW]
    if tokens is not None:
        factor = factor * (tokens if len(tokens) == 6 else tokens[EXPERT_OF_ROW]).view(6, 1)
    if shape != (4, 5) and token_shape != (6,):
        factor = ten_bits(factor)
    y = grouped(x, weight, scale=scale, per_token_scale=tokens, output_dtype=F32)
    assert_close([y], [by_row(x, weight) * factor])


def test_hifloat8_with_packed_scales():
    (x, x_values), (weight, values), (words, scale) = groups.hifloat8(6, 16), groups.hifloat8(4, 16, 5), packed(4, 5)
    y = grouped(x, weight, scale=words, x_dtype=HIFLOAT8, weight_dtype=HIFLOAT8, output_dtype=F16)
    assert_close([y], [by_row(x_values, values) * scale[EXPERT_OF_ROW]])


def test_fp8_in_blocks():
    x, weight, scale, tokens = fp8(6, 130), fp8(4, 130, 131), torch.rand(4, 2, 2), torch.rand(6, 2)
    k, n = torch.arange(130) // 128, torch.arange(131) // 128
    expected = by_row(x.double() * tokens[:, k], weight.double() * scale[:, k][:, :, n])
    assert_close([grouped(x, weight, scale=scale, per_token_scale=tokens, output_dtype=F32)], [expected])


ACTIVATIONS = {
    1: lambda y: y * (y > 0),
    2: lambda y: y / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    4: lambda y: y / (1 + torch.exp(-1.702 * y)),
    5: lambda y: y / (1 + torch.exp(-y)),
}


@pytest.mark.parametrize("act_type", ACTIVATIONS)
def test_activations(act_type):
    x, weight, scale, tokens = int8(6, 16), int8(4, 16, 5), torch.rand(4, 5) / 99, torch.rand(6) / 30
    y = grouped(x, weight, scale=scale, per_token_scale=tokens, output_dtype=F16, act_type=act_type)
    assert_close([y], [ACTIVATIONS[act_type](by_row(x, weight) * scale[EXPERT_OF_ROW] * tokens[:, None])])


def in_float16(x, weight, scale):
    """The sums of each run of K, scaled and added in float16."""
    total, length = torch.zeros(6, weight.shape[-1], dtype=F16), x.shape[1] // scale.shape[1]
    for run in range(scale.shape[1]):
        k = slice(run * length, (run + 1) * length)
        total += (by_row(x[:, k], weight[:, k]).float() * scale[EXPERT_OF_ROW, run]).half()
    return total.float()


@pytest.mark.parametrize("shape", [(4, 16), (4, 2, 16)])
def test_int4(shape):
    (x, x_values), (weight, values), (words, scale), tokens = (
        int4(6, 16),
        int4(4, 16, 16),
        packed(*shape),
        torch.rand(6),
    )
    y = grouped(x, weight, scale=words, per_token_scale=tokens, output_dtype=BF16)
    assert_same_bits(y, (in_float16(x_values, values, scale.view(4, -1, 16)) * tokens[:, None]).bfloat16())


@pytest.mark.parametrize(("runs", "has_offset", "stacked"), [(1, True, True), (2, False, True), (1, False, False)])
def test_int8_by_int4(runs, has_offset, stacked):
    x, (weight, values), (words, scale), tokens = int8(6, 16), int4(4, 16, 16), packed(4, runs, 16), torch.rand(6)
    scaled = values * scale.repeat_interleave(16 // runs, 1)
    offset = torch.randn(4, 1, 16) / 99 if has_offset else None
    options = {"scale": words, "bias": 8 * scaled.sum(1), "offset": offset, "per_token_scale": tokens}
    y = grouped(x, weight, output_dtype=F16, stacked=stacked, **options)
    # Up to three roundings to float16 come before the last, each of 2^-11 of a sum that may exceed the result.
    assert_close([y], [by_row(x, scaled + offset if has_offset else scaled) * tokens[:, None]], 2**-9)


def test_int4_that_becomes_int8():
    x, (weight, values), runs = int8(6, 16), int4(4, 16, 16), torch.randint(1, 60, (4, 2, 16)).half() / 4
    scale, tokens, bias = torch.rand(4, 16) / 99, torch.rand(6), torch.randn(4, 16)
    y = grouped(x, weight, antiquant_scale=runs, scale=scale, per_token_scale=tokens, bias=bias, output_dtype=BF16)
    sums = by_row(x, (values * runs.double().repeat_interleave(8, 1)).round())
    assert_close([y], [sums * scale[EXPERT_OF_ROW] * tokens[:, None] + bias[EXPERT_OF_ROW]])


DEPTHS = [70, 0, 1, 130, 33]


@pytest.mark.parametrize(
    ("dst_type", "rows", "is_view"), [(E4M3, 6, True), (E4M3, 8, True), (E4M3, 8, False), (E2M1, 6, True)]
)
@pytest.mark.usefixtures("mx_backend")
def test_mx_weight_gradient(dst_type, rows, is_view):
    """With 8 rows, the scales of x have the same shape in both orders."""
    x, dy = (groups.quantised_in_groups(DEPTHS, width, dst_type) for width in (rows, 4))
    options = {"scale": dy.scale, "per_token_scale": x.mT.scale if is_view else x.scale, "output_dtype": F32, **MX}
    y = grouped(x.codes.T, dy.codes, DEPTHS, group_type=2, x_dtype=dst_type, weight_dtype=dst_type, **options)
    for ours, left, right in zip(y, x.values.split(DEPTHS), dy.values.split(DEPTHS), strict=True):
        assert_sums_close(ours, left.T, right.T)
    with pytest.raises(Refusal, match=r"scale\[0\] must have K // 64 \+ groups = 7 pairs"):
        grouped(x.codes.T, dy.codes, DEPTHS[:4], group_type=2, **options | {"per_token_scale": x.mT.scale[:, :7]})


@pytest.mark.parametrize("mode", ["blocks", "rows", "single"])
def test_fp8_weight_gradient(mode):
    x, dy = fp8(234, 3), fp8(234, 130)
    shapes = {"blocks": ((6, 3), (6, 2)), "rows": ((5, 3), (5, 130)), "single": ((5,), (5, 130))}[mode]
    tokens, scale = map(torch.rand, shapes)
    expected, start = torch.zeros(5, 3, 130, dtype=torch.float64), 0
    for group, depth in enumerate(DEPTHS):
        for k in range(depth):
            row = start // 128 + group + k // 128 if mode == "blocks" else group
            factor = scale[row, torch.arange(130) // 128] if mode == "blocks" else scale[row]
            expected[group] += torch.outer(x[start + k].double() * tokens[row], dy[start + k].double() * factor)
        start += depth
    tokens = tokens.T if mode == "blocks" else tokens
    y = grouped(x.T, dy, DEPTHS, group_type=2, scale=scale, per_token_scale=tokens, output_dtype=F32)
    assert_close([y], [expected])

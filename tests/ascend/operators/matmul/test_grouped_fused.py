"""The operators that fuse a grouped product with a further step, against float64."""

import pytest
import torch

from tests.ascend.mx_oracle import E2M1, E4M3, dirty_950, randn  # noqa: F401
from tests.ascend.operators.matmul import groups
from tests.ascend.operators.matmul.groups import COUNTS, EXPERT_OF_ROW, by_row, fp8, int4
from tests.ascend.operators.matmul.operands import E8M0, int8, mx_backend, operand  # noqa: F401
from uncann.ascend.operators.quant import hifloat8
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

npu = torch.ops.npu
TOTALS, HIFLOAT8 = torch.tensor(COUNTS).cumsum(0), 290


def swiglu(sums):
    a, b = sums.chunk(2, 1)
    return a / (1 + torch.exp(-a)) * b


def assert_quantises(codes, scale, exact, largest, step, noise=1e-5):
    """`step` is the codes' spacing at each value. `noise` is the activation's error, as a share of a row's largest."""
    amax = exact.abs().amax(1)
    torch.testing.assert_close(scale.double(), amax / largest, rtol=noise, atol=0)
    wanted = exact / (amax / largest)[:, None]
    assert ((codes.double() - wanted).abs() <= step(wanted) / 2 + 2 * noise * largest).all()


def whole(_):
    return 1


@pytest.mark.parametrize("layout", ["plain", "listed", "tiles", "labelled"])
def test_swiglu_of_int8(layout, monkeypatch):
    """The last row is in no group."""
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, weight, scale, tokens = int8(7, 32), int8(4, 32, 64), (torch.rand(4, 64) / 99).half(), torch.rand(7) / 99
    given = weight.view(4, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous() if layout == "tiles" else weight
    given = npu._npu_format_cast(weight, 29).view(4, 2, 2, 16, 32) if layout == "labelled" else given
    lists = (list(given), list(scale)) if layout == "listed" else ([given], [scale])
    codes, found = npu.npu_grouped_matmul_swiglu_quant_v2(x, *lists, tokens, torch.tensor(COUNTS), group_list_type=1)
    exact = swiglu(by_row(x[:6], weight) * scale[EXPERT_OF_ROW] * tokens[:6, None])
    assert_quantises(codes[:6], found[:6], exact, 127, whole)
    assert not codes[6].any() and found[6] == 0
    assert_same_bits(npu.npu_grouped_matmul_swiglu_quant(x, given, TOTALS, scale, tokens), [codes, found, found[6]])


@pytest.mark.parametrize("smooth_shape", [None, (4,), (4, 8)])
def test_swiglu_of_int4_weights(smooth_shape, monkeypatch):
    """Small codes and scales that are powers of two keep the float16 sums exact."""
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    (weight, values), scale, tokens = int4(4, 8, 16), 2.0 ** torch.randint(-5, -3, (4, 2, 16)), torch.rand(6) / 9
    scaled, words = values * scale.repeat_interleave(4, 1), scale.view(torch.int32).long()
    if smooth_shape is None:
        x = x_values = int8(6, 8)
        options, factor = {"weight_assist_matrix": [8 * scaled.sum(1)]}, 1
    else:
        (x, x_values), smooth = int4(6, 8), torch.randn(smooth_shape)
        options, factor = {"smooth_scale": smooth}, smooth.view(4, -1)[EXPERT_OF_ROW]
    results = npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [words], tokens, TOTALS, dequant_mode=1, **options)
    assert_quantises(*results, swiglu(by_row(x_values, scaled) * tokens[:, None]) * factor, 127, whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_of_fp8(dtype):
    x, weight, scale, tokens = fp8(6, 16), fp8(4, 16, 8), torch.rand(4, 8).bfloat16(), torch.rand(6)
    options = {"dequant_dtype": dtype, "quant_dtype": torch.float8_e4m3fn}
    codes, found = npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [scale], tokens, TOTALS, **options)
    exact = swiglu(by_row(x, weight) * scale[EXPERT_OF_ROW] * tokens[:, None]).to(dtype).double()
    assert codes.dtype == torch.float8_e4m3fn
    assert_quantises(codes, found, exact, 448, lambda value: value.abs() / 8)


def test_swiglu_of_hifloat8():
    (x, x_values), (weight, values), scale = groups.hifloat8(6, 16), groups.hifloat8(4, 16, 8), torch.rand(4, 8)
    dtypes = dict.fromkeys(("x_dtype", "weight_dtype", "quant_dtype"), HIFLOAT8)
    codes, found = npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [scale], torch.ones(6), TOTALS, **dtypes)
    exact = swiglu(by_row(x_values, values) * scale[EXPERT_OF_ROW])
    assert_quantises(hifloat8.decode(codes), found, exact, 2**15, lambda value: value.abs() / 2)  # one bit of mantissa


@pytest.mark.parametrize(
    "types", [(E4M3, E4M3, E4M3, False), (E4M3, E2M1, E4M3, True), (E2M1, E2M1, E2M1, True), (E2M1, E2M1, E4M3, False)]
)
@pytest.mark.usefixtures("mx_backend")
def test_swiglu_of_mx(types):
    """The bytes are the plain quantiser's, as no float32 sum here is so near a tie that it changes one."""
    x, weight = operand((7, 72), types[0], -1), operand((4, 72, 160), types[1], -2, types[3])
    options = {"dequant_mode": 2, "quant_mode": 2, "dequant_dtype": torch.float32, "quant_dtype": types[2]}
    options |= {"x_dtype": types[0], "weight_dtype": types[1], "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}
    results = npu.npu_grouped_matmul_swiglu_quant_v2(
        x.codes, [weight.codes], [weight.scale], x.scale, TOTALS, **options
    )
    activation = torch.cat([swiglu(by_row(x.values[:6], weight.values)), torch.zeros(1, 80)]).bfloat16()
    assert [t.dtype for t in results] == [
        torch.float8_e4m3fn if types[2] == E4M3 else torch.float4_e2m1fn_x2,
        torch.float8_e8m0fnu,
    ]
    for ours, theirs in zip(results, npu.npu_dynamic_mx_quant(activation, dst_type=types[2]), strict=True):
        assert_same_bits(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize("shape", [(4, 3, 5), (12, 5)])
def test_add(shape):
    x, dy, total = randn(7, 3), randn(7, 5), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    parts = zip(x[:6].double().split(COUNTS), dy[:6].double().split(COUNTS), strict=True)
    expected = total + torch.stack([left.T @ right for left, right in parts]).view(shape)
    assert_close([npu.npu_grouped_matmul_add(total, x, dy, torch.tensor(COUNTS), group_list_type=1)], [expected])
    assert npu.npu_grouped_matmul_add_(total, x, dy, TOTALS) is total
    assert_close([total], [expected])
    with pytest.raises(Refusal, match="group_list must"):
        npu.npu_grouped_matmul_add_(total, x, dy, torch.tensor([2, 2, 5, 8]))
    assert_close([total], [expected])


@pytest.mark.usefixtures("mx_backend")
def test_add_mx():
    counts, total = [70, 0, 33], torch.randn(3, 6, 4)
    x, dy = (groups.quantised_in_groups(counts, width) for width in (6, 4))
    parts = zip(x.values.double().split(counts), dy.values.double().split(counts), strict=True)
    expected = total + torch.stack([left.T @ right for left, right in parts])
    options = {"x1_scale": x.mT.scale, "group_list_type": 1, "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    added = npu.npu_add_quant_gmm(total, x.codes.T, dy.codes, dy.scale, torch.tensor(counts), **options)
    npu.npu_add_quant_gmm_(total, x.codes.T, dy.codes, dy.scale, torch.tensor(counts), **options)
    assert_close([added, total], [expected, expected])


def test_add_hifloat8():
    (x, x_values), (dy, values), total = groups.hifloat8(6, 3), groups.hifloat8(6, 5), torch.randn(4, 3, 5)
    first, second = torch.rand(4, 1), torch.rand(4, 5)
    parts = zip(x_values.double().split(COUNTS), values.double().split(COUNTS), first * second, strict=True)
    expected = total + torch.stack([left.T @ right * factor for left, right, factor in parts])
    found = npu.npu_add_quant_gmm(total, x.T, dy, second, TOTALS, x1_scale=first, x1_dtype=HIFLOAT8, x2_dtype=HIFLOAT8)
    assert_close([found], [expected])


@pytest.mark.parametrize("mode", ["dynamic", "pertoken", "pertensor", "folded"])
def test_dequant(mode):
    x, smooth, weight, scale = randn(6, 16).half(), torch.rand(16).half(), int8(4, 32, 16), torch.rand(4, 32) / 99
    smoothed = x.float() * smooth.float()
    x_scale = {"dynamic": smoothed.abs().amax(1) / 127, "pertoken": torch.rand(6) / 99}.get(mode, torch.tensor([2**-6]))
    codes = (smoothed * x_scale.reciprocal()[:, None]).round().clamp(-128, 127)
    expected = by_row(codes, weight.mT) * scale[EXPERT_OF_ROW] * x_scale[:, None]
    if mode == "folded":
        scale, x_scale = (scale * x_scale).view(torch.int32).long(), x_scale.half()
    options = {"quant_mode": "pertoken" if len(x_scale) == 6 else "pertensor", "smooth_scale": smooth}
    x_scale = None if mode == "dynamic" else x_scale
    assert_close(
        [npu.npu_quant_grouped_matmul_dequant(x, weight, scale, TOTALS, x_scale=x_scale, **options)], [expected]
    )


@pytest.mark.parametrize("kind", ["int8", "mx"])
@pytest.mark.usefixtures("mx_backend")
def test_finalize_routing(kind):
    """The last row is in no group, and its index is not read."""
    if kind == "int8":
        x, weight, scale, tokens = int8(7, 40), int8(4, 40, 6), torch.rand(4, 6) / 99, torch.rand(7) / 99
        sums, options = by_row(x[:6], weight) * scale[EXPERT_OF_ROW] * tokens[:6, None], {}
    else:
        (x, tokens, x_values), (weight, scale, values) = operand((7, 40), E4M3, -1), operand((4, 40, 6), E4M3, -2)
        sums, options = by_row(x_values[:6], values), {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
    bias, logit, indices, shared = randn(4, 6), torch.rand(7), [2, 0, 2, 3, 0, 2, -1], randn(2, 6)
    expected = torch.zeros(5, 6, dtype=torch.float64)
    expected[1:3] = 0.3 * shared.double()
    for row, expert in enumerate(EXPERT_OF_ROW):
        expected[indices[row]] += logit[row] * (sums[row] + bias[expert])
    options |= {
        "scale": scale,
        "pertoken_scale": tokens,
        "bias": bias,
        "logit": logit,
        "row_index": torch.tensor(indices),
    }
    options |= {"shared_input": shared, "shared_input_weight": 0.3, "shared_input_offset": 1, "output_bs": 5}
    assert_close([npu.npu_grouped_matmul_finalize_routing(x, weight, torch.tensor(COUNTS), **options)], [expected])
    for role, change in (("row_index", {"output_bs": 3}), ("shared_input_offset", {"shared_input_offset": 4})):
        with pytest.raises(Refusal, match=f"{role} must"):
            npu.npu_grouped_matmul_finalize_routing(x, weight, torch.tensor(COUNTS), **options | change)

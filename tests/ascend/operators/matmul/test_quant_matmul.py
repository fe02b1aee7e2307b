import itertools

import pytest
import torch
import torch.nn.functional as F

import uncann
from tests.ascend.mx_oracle import E1M2, E2M1, E4M3, E5M2, assert_refused, dirty_950, randn  # noqa: F401
from tests.ascend.operators.matmul.operands import E8M0, int8, mx_backend, operand, scaled, ten_bits  # noqa: F401
from uncann.ascend.operators.matmul import products
from uncann.ascend.status import INVALID, NO_KERNEL, NULL
from uncann.bench.compare import assert_same_bits, assert_sums_close

matmul, quant = torch.ops.npu.npu_quant_matmul, torch.ops.npu.npu_dynamic_mx_quant
MX = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}


def arguments(x, weight, **changes):
    fp4 = {f"{name}_dtype": E2M1 for name, t in (("x1", x), ("x2", weight)) if t.codes.dtype == torch.uint8}
    tensors = {"x1": x.codes, "x2": weight.codes, "scale": weight.scale, "pertoken_scale": x.scale}
    return tensors | MX | fp4 | {"output_dtype": torch.bfloat16} | changes


def call(given):
    """The fake kernel must describe the same result."""
    result = matmul(**given)

    def meta(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") if torch.is_tensor(t) else t

    fake = matmul(**{name: meta(value) for name, value in given.items()})
    assert (fake.shape, fake.dtype, fake.stride()) == (result.shape, result.dtype, result.stride())
    return result


def assert_product(y, x, weight, bias=None):
    batches = y.shape[:-2]
    left, right = (t.values.expand(*batches, -1, -1) for t in (x, weight))
    for at in itertools.product(*map(range, batches)):
        assert_sums_close(y[at], left[at], right[at].T, bias[at] if bias is not None and bias.ndim == 3 else bias)


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.usefixtures("mx_backend")
def test_the_calls_of_vllm_ascend(fmt):
    width = 96
    x, bias, weight = randn(5, width), torch.randn(6), uncann.mx_quantize(randn(6, width), fmt)
    codes, scale = weight.codes.T, F.pad(weight.scales, (0, width // 32 % 2)).reshape(6, -1, 2).transpose(0, 1)
    if fmt == "e4m3":
        codes, scale, rounding, fp4 = codes.contiguous(), scale.contiguous(), "rint", {}
    else:
        rounding, fp4 = "round", {"x1_dtype": E2M1, "x2_dtype": E2M1}
    x1, pertoken = quant(x, dst_type=E2M1 if fp4 else torch.float8_e4m3fn, round_mode=rounding)
    y = matmul(x1, codes, scale, pertoken_scale=pertoken, bias=bias, output_dtype=x.dtype, **MX, **fp4)
    assert y.dtype == x.dtype
    assert_sums_close(y, uncann.mx_quantize(x, fmt, rounding=rounding).dequantize(), weight.dequantize(), bias)


@pytest.mark.parametrize("types", [(E4M3, E5M2), (E5M2, E4M3), (E2M1, E2M1)], ids=str)
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.usefixtures("mx_backend")
def test_every_mx_layout(types, transposed):
    """An FP4 operand with one row or column of bytes has strides that fit both layouts."""
    for m, k, n in [(4, 166, 6), (2, 4, 2), (2, 130, 2), *[(1, 70, 1)] * (transposed == (False, True))]:
        x, weight = operand((m, k), types[0], -1, transposed[0]), operand((k, n), types[1], -2, transposed[1])
        for bias, dtype in ((None, torch.float32), (torch.randn(n), torch.bfloat16)):
            assert_product(call(arguments(x, weight, bias=bias, output_dtype=dtype)), x, weight, bias)


@pytest.mark.parametrize("batches", [((3,), ()), ((), (3,)), ((3,), (1,)), ((2, 1, 1, 3), (2, 1)), ((2,), (2,))])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("mx_backend")
def test_batches_broadcast(batches, transposed):
    x, weight = operand((*batches[0], 2, 70), E2M1, -1), operand((*batches[1], 70, 4), E2M1, -2, transposed)
    shape = torch.broadcast_shapes(*batches)
    for bias in (torch.randn(4), torch.randn(*shape, 1, 4) if len(shape) == 1 else None):
        y = call(arguments(x, weight, bias=bias))
        assert y.shape == (*shape, 2, 4)
        assert_product(y, x, weight, bias)
        x1, x2, scale, pertoken = int8(*batches[0], 2, 9), int8(*batches[1], 9, 4), torch.rand(4) / 99, torch.rand(2)
        y = call({"x1": x1, "x2": x2, "scale": scale, "pertoken_scale": pertoken, "bias": bias})
        assert_same_bits(y, scaled(x1, x2, scale, pertoken, bias))


@pytest.mark.usefixtures("mx_backend")
def test_e4m3_with_e2m1():
    x, weight, bias = operand((3, 72), E4M3, -1), operand((72, 5), E2M1, -2, True), randn(1, 5)
    assert_product(call(arguments(x, weight, bias=bias)), x, weight, bias)


@pytest.mark.usefixtures("mx_backend")
def test_other_spellings_of_the_same_call():
    given = arguments(operand((2, 64), E2M1, -1), operand((64, 4), E2M1, -2, True))
    native = {name: given[name].view(torch.float8_e8m0fnu) for name in ("scale", "pertoken_scale")}
    native |= {name: given[name].view(torch.float4_e2m1fn_x2) for name in ("x1", "x2")}
    native |= {f"{name}_dtype": None for name in native}
    inferred = [{"group_sizes": sizes} for sizes in (None, [0, 0, 32], [0, 0, 0], [1, 0, 32])]
    given["bias"] = torch.randn(4)
    for changes in (native, *inferred, {"output_dtype": 283}, {"bias": given["bias"][None]}):
        with torch.autocast("cpu", torch.float16):
            assert_same_bits(call(given | changes), matmul(**given))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("mx_backend")
def test_a_nan_scale_reaches_its_row_or_column_and_a_spare_one_nothing(transposed):
    x, weight = operand((3, 96), E4M3, -1), operand((96, 4), E4M3, -2, transposed)
    x.scale[1, 0, 1] = weight.scale[1, 2, 0] = x.scale[:, 1, 1] = weight.scale[1, :, 1] = 255
    expected = (torch.arange(3) == 1)[:, None] | (torch.arange(4) == 2)
    assert torch.equal(matmul(**arguments(x, weight)).isnan(), expected)


@pytest.mark.parametrize("sizes", [(0, 64, 4), (2, 0, 4), (2, 64, 0)])
@pytest.mark.usefixtures("mx_backend")
def test_empty_operands(sizes):
    (m, k, n), bias = sizes, torch.randn(sizes[2])
    for transposed in (False, True):
        given = arguments(operand((m, k), E4M3, -1), operand((k, n), E4M3, -2, transposed), bias=bias)
        assert torch.equal(call(given), bias.bfloat16().expand(m, n))
    given = {"x1": int8(m, k), "x2": int8(k, n), "scale": bias, "bias": bias, "output_dtype": torch.float16}
    assert torch.equal(call(given), bias.half().expand(m, n))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_int8(native, dtype, monkeypatch):
    monkeypatch.setattr(products, "_has_int8_product", lambda: native)
    x1, scale, pertoken = int8(2, 3, 1100), torch.rand(5) / 512, torch.rand(3)
    packed = scale.view(torch.int32).long() | 1 << 46
    scales = [(scale, scale), (scale.bfloat16(),) * 2, (packed, ten_bits(scale)), (scale[:1],) * 2]
    biases = [None, torch.randint(-(10**5), 10**5, (5,), dtype=torch.int32), 9 * torch.randn(5), randn(5)]
    for x2, (given, meant), bias in itertools.product([int8(1100, 5), int8(5, 1100).T], scales, biases):
        y = call({"x1": x1, "x2": x2, "scale": given, "pertoken_scale": pertoken, "bias": bias, "output_dtype": dtype})
        assert_same_bits(y, scaled(x1, x2, meant, pertoken, bias, dtype or torch.int8))


def scaled_1024(scale, dtype, **options):
    x1, x2 = torch.full((1, 1), 32, dtype=torch.int8), torch.full((1, len(scale)), 32, dtype=torch.int8)
    return matmul(x1, x2, torch.tensor(scale), output_dtype=dtype, **options)[0, 0].item()


def test_a_float32_scale_is_packed_where_the_vendor_packs_it(monkeypatch):
    assert scaled_1024([1.0009], torch.float16) == 1024
    assert scaled_1024([1.0009], torch.float16, pertoken_scale=torch.ones(1)) == 1025
    tie = 1 + 2**-8 + 2**-12  # whose first 10 bits are halfway between two bfloat16 numbers
    assert scaled_1024([tie, 1], torch.bfloat16) == 1032
    assert scaled_1024([tie, 1], torch.bfloat16, x1_dtype=torch.int8) == 1024
    assert scaled_1024([tie], torch.bfloat16) == 1024
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert scaled_1024([tie], torch.bfloat16) == 1032


def test_an_offset_is_added_to_nine_bits():
    x1, x2 = torch.tensor([[100]], dtype=torch.int8), torch.tensor([[1, 2, 4, -1]], dtype=torch.int8)
    scale, offset = torch.ones(4), torch.tensor([2.5, -100, -200, -999])
    words = torch.ops.npu.npu_trans_quant_param(scale, offset)
    for y in (matmul(x1, x2, scale, offset=offset), matmul(x1, x2, words), matmul(x1, x2, words, offset=scale)):
        assert y.tolist() == [[102, 100, 55, -128]]


def test_an_int32_result_is_not_scaled():
    x1, x2, bias = int8(2, 1100), int8(1100, 3), torch.tensor([1, -2, 2**30], dtype=torch.int32)
    y = call({"x1": x1, "x2": x2, "scale": torch.rand(3), "bias": bias, "output_dtype": torch.int32})
    assert_same_bits(y, x1.int() @ x2.int() + bias)


def test_int8_sums_are_exact_beyond_float32():
    x1, x2 = torch.full((1, 5001), 127, dtype=torch.int8), torch.full((5001, 1), 127, dtype=torch.int8)
    assert matmul(x1, x2, torch.ones(1), bias=torch.tensor([3 - 5001 * 127**2], dtype=torch.int32)).item() == 3


def mx_case(left=E4M3, right=E4M3, k=128, transposed=False, batches=((), ()), **changes):
    x, weight = operand((*batches[0], 2, k), left, -1), operand((*batches[1], k, 4), right, -2, transposed)
    return arguments(x, weight, **changes)


def int8_case(**changes):
    return {"x1": int8(2, 8), "x2": int8(8, 4), "scale": torch.ones(4)} | changes


REFUSALS = {
    "x1 dim must be from 2 to 6": lambda: int8_case(x1=int8(8)),
    "x2 dim must be from 2 to 6": lambda: int8_case(x2=int8(1, 1, 1, 1, 1, 8, 4)),
    "x1 dtype must be INT8": lambda: int8_case(x1=randn(2, 8)),
    "must have the same K, got 8 and 7": lambda: int8_case(x2=int8(7, 4)),
    "batches that broadcast": lambda: int8_case(x1=int8(2, 2, 8), x2=int8(3, 8, 4)),
    "scale shape must be [4] or [1]": lambda: int8_case(scale=torch.ones(3)),
    "scale dtype must be": lambda: int8_case(scale=torch.ones(4).half()),
    "pertoken_scale shape must be [2]": lambda: int8_case(pertoken_scale=torch.ones(2, 1)),
    "bias shape must be [4] or [1, 4]": lambda: int8_case(bias=torch.ones(2, 4)),
    "got None, which means int8": lambda: mx_case(output_dtype=None),
    "got float64": lambda: mx_case(output_dtype=torch.float64),
    "scale_dtype must be float8_e8m0fnu (293)": lambda: mx_case(scale_dtype=None),
    "pertoken_scale_dtype must be": lambda: mx_case(pertoken_scale_dtype=37),
    "scale shape must be [2, 4, 2]": lambda: mx_case(scale=torch.ones(4, 2, 2, dtype=torch.uint8)),
    "group_sizes must give [1, 1, 32]": lambda: mx_case(group_sizes=[1, 1, 64]),
    "bias dtype must be FLOAT32": lambda: mx_case(bias=randn(4)),
    "both transposed views": lambda: mx_case(transposed=True, scale=torch.ones(2, 4, 2, dtype=torch.uint8)),
    "x1 must be FP8, or uint8 with x1_dtype=296": lambda: mx_case(E2M1, E2M1, x1_dtype=None),
    "x2_dtype must be": lambda: mx_case(E2M1, E2M1, x2_dtype=E1M2),
    "x1 dtype must be FLOAT8_E5M2 or": lambda: mx_case(x1_dtype=E5M2),
    "K above 2": lambda: mx_case(E2M1, E2M1, k=2),
    "got E2M1 and E4M3": lambda: mx_case(E2M1, E4M3),
    "got E5M2 and E2M1": lambda: mx_case(E5M2, E2M1, transposed=True),
    "x2 must be a transposed view": lambda: mx_case(E4M3, E2M1),
    "multiple of 8": lambda: mx_case(E4M3, E2M1, 36, True),
    "x1 dim must be 2,": lambda: mx_case(E4M3, E2M1, 64, True, ((2,), ())),
    "bias shape must be [1, 4]": lambda: mx_case(E4M3, E2M1, 64, True, bias=randn(4)),
    "must be float16 or bfloat16 for E4M3 with E2M1": lambda: mx_case(E4M3, E2M1, 64, True, output_dtype=torch.float32),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    assert_refused(matmul, REFUSALS[message](), INVALID, message)


def test_mx_needs_both_scales_and_the_950(monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    given = mx_case()
    assert_refused(matmul, given | {"pertoken_scale": None}, NULL, "pertoken_scale must be a tensor")
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(matmul, given, NO_KERNEL, "the chip is Ascend910B")
    assert matmul(**int8_case()).shape == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_compiled_with_dynamic_shapes(transposed):
    weight = operand((96, 6), E2M1, -2, transposed)

    def layer(x):
        x1, pertoken = quant(x)
        options = {"output_dtype": x.dtype, "x1_dtype": E2M1, "x2_dtype": E2M1}
        return matmul(x1, weight.codes, weight.scale, pertoken_scale=pertoken, **options, **MX)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in (randn(5, 96), randn(9, 96)):
        assert_same_bits(compiled(x), layer(x))

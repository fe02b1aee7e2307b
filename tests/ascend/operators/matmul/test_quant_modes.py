"""The modes of `npu_quant_matmul` beyond int8 and MX."""

import itertools

import pytest
import torch

from tests.ascend.mx_oracle import E2M1, assert_refused, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import (
    assert_sums,
    e2m1_values,
    in_words,
    int4,
    int8,
    scaled,
    small_floats,
    spread,
    ten_bits,
)
from uncann.ascend import aclnn
from uncann.ascend.status import INVALID, NULL
from uncann.bench.compare import assert_same_bits

matmul, pack = torch.ops.npu.npu_quant_matmul, torch.ops.npu.npu_trans_quant_param
E4M3, E5M2, HIFLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2, "hifloat8"


def declared(kind):
    return {"x1_dtype": 290, "x2_dtype": 290} if kind == HIFLOAT8 else {}


@pytest.mark.parametrize("sizes", [(3, 24, 16), (1, 8, 8)])
def test_int4(sizes):
    m, k, n = sizes
    x, weight, scale, tokens = int4(2, m, k), int4(k, n), torch.rand(n), torch.rand(m)
    whole, real = torch.randint(-99, 99, (n,), dtype=torch.int32), torch.randn(n)
    for x2 in (in_words(weight), in_words(weight.T).contiguous().T):
        y = matmul(in_words(x), x2, scale, bias=whole, output_dtype=torch.float16)
        assert_same_bits(y, scaled(x, weight, ten_bits(scale), None, whole, torch.float16))
        y = matmul(in_words(x), x2, scale, pertoken_scale=tokens, bias=real, output_dtype=torch.bfloat16)
        assert_same_bits(y, scaled(x, weight, scale, tokens, real, torch.bfloat16))


@pytest.mark.parametrize("kinds", [(E4M3, E5M2), (E5M2, E4M3), (HIFLOAT8, HIFLOAT8)], ids=str)
def test_small_floats_by_tensor_token_and_channel(kinds):
    (x1, x), (x2, weight), bias = small_floats(kinds[0], 2, 3, 20), small_floats(kinds[1], 5, 20), torch.randn(5)
    options = {"output_dtype": torch.float32, **declared(kinds[0])}
    for scale, tokens in itertools.product([torch.rand(5), torch.rand(1)], [torch.rand(3), torch.rand(1)]):
        y = matmul(x1, x2.T, scale, pertoken_scale=tokens, bias=bias, **options)
        assert_sums(y, x * tokens[:, None], weight.T * scale, bias)
        y = matmul(x1, x2.T, scale, bias=bias, **options)
        assert_sums(y, x, weight.T * ten_bits(scale), bias * ten_bits(scale))
    assert_sums(matmul(x1, x2.T, scale, pertoken_scale=tokens, **options), x, weight.T * ten_bits(scale * tokens))


@pytest.mark.parametrize(("kind", "rows"), [(E4M3, 1), (HIFLOAT8, 128), (torch.int8, 1)], ids=str)
def test_scales_in_blocks(kind, rows):
    m, k, n, is_int8 = 3 if rows == 1 else 130, 140, 131, kind == torch.int8
    (x1, x), (x2, weight) = ((int8(*s),) * 2 if is_int8 else small_floats(kind, *s) for s in ((2, m, k), (2, n, k)))
    tokens, scale, bias = torch.rand(2, -(-m // rows), 2), torch.rand(2, 2, 2), torch.randn(n) if is_int8 else None
    left, right = x * spread(tokens, (m, k), (rows, 128)), (weight * spread(scale, (n, k), (128, 128))).mT
    options = {"pertoken_scale": tokens, "bias": bias, "output_dtype": torch.bfloat16, **declared(kind)}
    for sizes in ([rows, 128, 128], None):
        assert_sums(matmul(x1, x2.mT, scale.mT, group_sizes=sizes, **options), left, right, bias if is_int8 else 0)


def test_c_gives_blocks_in_the_order_of_memory():
    (x1, x), (x2, weight), y = small_floats(E4M3, 2, 300), small_floats(E4M3, 129, 300), torch.empty(2, 129)
    tokens, scale, groups = torch.rand(2, 3), torch.rand(2, 3), 1 << 32 | 128 << 16 | 128
    size, executor, _ = aclnn.aclnnQuantMatmulV5GetWorkspaceSize(
        x1, x2, tokens, scale, None, None, None, None, None, False, True, groups, y
    )
    assert aclnn.aclnnQuantMatmulV5(None, size, executor, None) == 0
    assert_sums(y, x * spread(tokens, x.shape, (1, 128)), (weight * spread(scale, weight.shape, (128, 128))).T)


def test_int4_in_groups():
    x, weight, tokens = int4(2, 1024), int4(256, 1024), torch.rand(2, 1)
    scale, offset = torch.rand(4, 256), torch.randn(4, 256).half()
    options = {"offset": offset, "pertoken_scale": tokens, "group_sizes": [0, 0, 256], "output_dtype": torch.bfloat16}
    y = matmul(in_words(x), in_words(weight).T, scale, **options)
    offsets, scales = (spread(t, (1024, 256), (256, 1)) for t in (offset, scale))
    assert_sums(y, x * tokens.double(), (weight.T - offsets) * scales)


@pytest.mark.parametrize("groups", [(), (2,)])
def test_int8_with_int4(groups, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, weight, tokens, scale = int8(3, 512), int4(512, 8), torch.rand(3, 1), torch.rand(*groups, 8) / 9
    values, offset = weight * spread(ten_bits(scale).view(-1, 8), (512, 8), (256 if groups else 512, 1)), torch.randn(8)
    words = pack(scale.flatten()).view_as(scale)
    y = matmul(x, in_words(weight), words, offset=offset, pertoken_scale=tokens, output_dtype=torch.float16)
    assert_sums(y, (x.double() - 8) * tokens, values, offset * tokens)


def test_e4m3_with_e2m1_and_half_scales():
    (x1, x), codes, scale = small_floats(E4M3, 3, 64), torch.randint(16, (64, 8)), torch.rand(2, 8).bfloat16()
    values = (e2m1_values(codes) * spread(scale, (64, 8), (32, 1))).bfloat16().to(E4M3).double()
    outer = torch.rand(1, 8)
    options = {"y_scale": pack(outer), "output_dtype": torch.bfloat16, "group_sizes": [0, 0, 32]}
    in_bytes = in_words(codes.T).contiguous().view(torch.uint8).T
    for x2, dtype in ((in_words(codes).view(torch.float32), None), (in_bytes, E2M1)):
        assert_sums(matmul(x1, x2, scale, x2_dtype=dtype, **options), x, values * ten_bits(outer))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_operands(sizes):
    (m, k, n), bias = sizes, torch.randn(sizes[2])
    options = {"pertoken_scale": torch.ones(m), "bias": bias, "output_dtype": torch.bfloat16}
    for x1, x2, kind in (
        (in_words(int4(m, k)), in_words(int4(k, n)), "int4"),
        (small_floats(HIFLOAT8, m, k)[0], small_floats(HIFLOAT8, k, n)[0], HIFLOAT8),
    ):
        assert torch.equal(matmul(x1, x2, torch.ones(n), **options, **declared(kind)), bias.bfloat16().expand(m, n))


def fp8_case(**changes):
    operands = {"x1": small_floats(E4M3, 2, 256)[0], "x2": small_floats(E4M3, 256, 256)[0], "scale": torch.ones(256)}
    return operands | {"output_dtype": torch.bfloat16} | changes


def block_case(**changes):
    return fp8_case(scale=torch.ones(2, 2), pertoken_scale=torch.ones(2, 2)) | changes


def int4_case(**changes):
    return fp8_case(x1=in_words(int4(2, 256)), x2=in_words(int4(256, 256))) | changes


REFUSALS = {
    "x2 dtype must be HIFLOAT8 beside": lambda: fp8_case(x1=int8(2, 256), x1_dtype=290),
    "x1_dtype must be None, or name the codes": lambda: int4_case(x1_dtype=290),
    "pertoken_scale shape must be [2] or [1]": lambda: fp8_case(pertoken_scale=torch.ones(3)),
    "group_sizes must give only zeros": lambda: fp8_case(group_sizes=[1, 128, 128]),
    "group_sizes must give [1, 128, 128]": lambda: block_case(group_sizes=[1, 64, 128]),
    "scale shape must be [2, 2]": lambda: block_case(scale=torch.ones(2, 3)),
    "both transposed views": lambda: block_case(scale=torch.ones(2, 2).T),
    "bias must be None": lambda: block_case(bias=torch.ones(256)),
    "must be float16 for int4 without pertoken_scale": int4_case,
    "x2 must be transposed": lambda: int4_case(scale=torch.ones(1, 256)),
    "beside x1 of int8 on the Ascend950": lambda: int4_case(x1=int8(2, 256)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    assert_refused(matmul, REFUSALS[message](), INVALID, message)


def test_refusals_of_the_910b(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(matmul, fp8_case(), INVALID, "x1 of float8_e4m3fn needs Ascend950")
    assert_refused(matmul, int4_case(x1=int8(2, 256), pertoken_scale=torch.ones(2)), NULL, "offset must be a tensor")

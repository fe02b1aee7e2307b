"""Routing tokens to experts, against loops over Python's lists."""

import itertools

import pytest
import torch

from tests.ascend.layer_oracle import plain_950  # noqa: F401
from uncann.ascend import aclnn
from uncann.ascend.dtypes import CONSTANTS
from uncann.bench.compare import assert_same_bits

npu = torch.ops.npu
route = npu.npu_moe_init_routing_v2
IDS = torch.tensor([[2, 0], [5, 2], [0, 3], [2, 5]], dtype=torch.int32)


def by_expert(ids):
    flat = ids.flatten().tolist()
    return sorted(range(len(flat)), key=flat.__getitem__)


TOKENS = [source // 2 for source in by_expert(IDS)]


@pytest.mark.parametrize("bounds", [[], [0, 6], [2, 5], [4, 5]], ids=str)
def test_routing(bounds):
    x, (first, end), flat = torch.randn(4, 3), bounds or (0, 6), IDS.flatten().tolist()
    order = [source for source in by_expert(IDS) if first <= flat[source] < end]
    counts, spare = [flat.count(expert) for expert in range(first, end)], 8 - len(order)
    pairs = [[expert, count] for expert, count in enumerate(counts, first) if count]
    dropped = [s for s in by_expert(IDS) if flat[s] >= end] + [s for s in range(8) if flat[s] < first]
    indices = [[order.index(source) if source in order else -1 for source in range(8)], order + dropped]
    listed = [list(itertools.accumulate(counts)), counts, pairs + [[0, 0]] * (6 - len(pairs))]
    for row_idx_type, kind in itertools.product((0, 1), (0, 1, 2)):
        options = {"row_idx_type": row_idx_type, "expert_tokens_num_type": kind, "expert_tokens_num_flag": True}
        options |= {"expert_num": 6, "active_expert_range": bounds, "active_num": 8}
        rows, index, found, _ = route(x, IDS, **options)
        assert rows.tolist() == [x[source // 2].tolist() for source in order] + [[0] * 3] * spare
        assert (index.tolist(), found.tolist()) == (indices[row_idx_type], listed[kind])
        assert (index.dtype, found.dtype) == (torch.int32, torch.int64)
    assert [len(t) for t in route(x[:0], IDS[:0], **options)] == [0, 0, 6, 0]


def test_the_910b_keeps_active_num_rows(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, scale = torch.randn(4, 3), torch.rand(4)
    rows, index, counts, scales = route(x, IDS, scale=scale, expert_num=6, active_num=3)
    assert_same_bits([rows, scales], [x[TOKENS[:3]], scale[TOKENS[:3]]])
    assert_same_bits([index, counts], route(x, IDS, expert_num=6)[1:3])


@pytest.mark.usefixtures("c_memory")
def test_each_expert_gets_its_capacity():
    x, options = torch.arange(1.0, 5)[:, None], {"expert_num": 4, "expert_capacity": 2, "expert_tokens_num_type": 1}
    expected = [[[[1], [3]], [[0], [0]], [[1], [2]], [[3], [0]]], [4, 0, -1, 5, 1, 6, -1, -1], [2, 0, 3, 1]]
    rows, index, counts, _ = route(x, IDS, drop_pad_mode=1, **options)
    assert [rows.tolist(), index.tolist(), counts.tolist()] == expected

    rows, index, counts = rows + 9, index + 9, counts.int() + 9
    aclnn.aclrtSetDevice(0)
    first = aclnn.aclnnMoeInitRoutingV2GetWorkspaceSize
    size, executor, status = first(x, IDS, 0, 2, 4, 1, 0, True, rows, index, None, counts)
    assert status == 0 and aclnn.aclnnMoeInitRoutingV2(None, size, executor, None) == 0
    assert [rows.tolist(), index.tolist(), counts.tolist()] == expected


@pytest.mark.usefixtures("c_memory")
@pytest.mark.parametrize(("flag", "expected"), [(1, [2, 2, 5, 6, 6, 8]), (2, [2, 0, 3, 1, 0, 2])])
def test_v2_counts_in_int32(flag, expected):
    x, rows, index, counts = torch.randn(4, 3), torch.zeros(5, 3), torch.zeros(8).int(), torch.zeros(6).int()
    aclnn.aclrtSetDevice(0)
    first = aclnn.aclnnMoeInitRoutingV2GetWorkspaceSize
    size, executor, status = first(x, IDS, 5, 0, 6, 0, flag, False, rows, index, counts, None)
    assert status == 0 and aclnn.aclnnMoeInitRoutingV2(None, size, executor, None) == 0
    assert torch.equal(rows, x[TOKENS[:5]]) and counts.tolist() == expected
    assert index.argsort().tolist() == by_expert(IDS)


@pytest.mark.parametrize(
    ("dtype", "holds", "scale_shape"),
    [
        (torch.int8, None, ()),
        (torch.uint8, "hifloat8", ()),
        (torch.float8_e4m3fn, None, (1, 2)),
        (torch.uint8, "float4_e2m1fn_x2", (2, 2)),
    ],
)
def test_quantised_tokens_bring_their_scales(dtype, holds, scale_shape):
    codes, scale = torch.randint(256, (4, 40), dtype=torch.uint8), torch.randint(256, (4, *scale_shape))
    scale = scale.to(torch.uint8 if scale_shape else torch.float32)
    rows, _, _, scales = route(codes.view(dtype), IDS, scale=scale, x_dtype=CONSTANTS.get(holds))
    assert rows.dtype == dtype and scales.dtype == scale.dtype
    assert torch.equal(rows.view(torch.uint8), codes[TOKENS]) and torch.equal(scales, scale[TOKENS])


@pytest.mark.parametrize(("chip", "codes"), [("Ascend950", [100, -128, 0]), ("Ascend910B", [101, -128, 0])])
def test_static_int8_is_in_float16_on_the_950(monkeypatch, chip, codes):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    x, options = torch.tensor([[1.0001, -2, 0]]), {"scale": torch.tensor([100.0]), "offset": torch.tensor([0.5])}
    rows = route(x, IDS[:1], quant_mode=0, **options)[0]
    assert rows.dtype == torch.int8 and rows.tolist() == [codes] * 2


@pytest.mark.parametrize("smoothed", [0, 1, 3])
def test_dynamic_int8(smoothed):
    x, scale, experts = torch.randn(4, 96), torch.rand(smoothed, 96), IDS.flatten().sort().values[2:6] - 1
    x[1] = 0
    wide = x[TOKENS[2:6]] * (scale.expand(3, -1)[experts] if smoothed else 1)
    wide = torch.cat([wide, torch.zeros(4, 96)])
    scales = wide.abs().amax(1) / 127
    codes = torch.where(wide == 0, 0, wide / scales[:, None]).round().to(torch.int8)
    options = {"scale": scale if smoothed else None, "active_expert_range": [1, 4]}
    assert_same_bits(route(given := x.clone(), IDS, quant_mode=1, **options)[::3], [codes, scales])
    assert torch.equal(given, x)
    assert [len(t) for t in route(x[:0], IDS[:0], quant_mode=1, scale=torch.ones(0))] == [0] * 4


@pytest.mark.parametrize(("mode", "dtype"), [(2, torch.float8_e5m2), (3, torch.float8_e4m3fn)])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_mxfp8_rounds_the_scale_up(mode, dtype, half):
    x, largest = torch.randn(4, 3, 32).to(half), torch.finfo(dtype).max
    x[0, 0], x[1, 0, 0], x[2, 0, 0] = 1.875, 8 * 1.751, 8 * 1.76  # the second is 1.75 in bfloat16
    amax = (x.float().abs().amax(2, keepdim=True).view(torch.int32) >> 16 << 16).view(torch.float32)
    exponents = (amax.double() / largest).log2().ceil()
    codes = (x / exponents.exp2()).clamp(-largest, largest).float().to(dtype).flatten(1)
    rows, _, _, scales = route(x.flatten(1), IDS, quant_mode=mode)
    assert (rows.dtype, scales.dtype) == (dtype, torch.float8_e8m0fnu)
    assert torch.equal(rows.view(torch.uint8), codes.view(torch.uint8)[TOKENS])
    assert scales.view(torch.uint8).tolist() == [[*(exponents[t, :, 0] + 127).tolist(), 0] for t in TOKENS]
    assert mode == 2 or (rows[0, 0].item(), scales.view(torch.uint8)[0, 0].item()) == (240, 120)


def test_mxfp4_is_the_mx_quantiser():
    x = torch.randn(4, 96).bfloat16()
    found, expected = route(x, IDS, quant_mode=9)[::3], npu.npu_dynamic_mx_quant(x[TOKENS])
    assert [(t.dtype, t.shape) for t in found] == [(t.dtype, t.shape) for t in expected]
    assert_same_bits(found, expected)
    assert [len(t) for t in route(x[:0], IDS[:0], quant_mode=9)] == [0] * 4


FP8_PAIR = [torch.float8_e5m2, torch.float8_e4m3fn]


def uneven_tokens():
    """Three groups of 128, the last one short, of ordinary, tiny and zero values."""
    sizes = torch.tensor([[1, 1e-6, 30], [0, 1, 1e-5], [5, 5, 0], [1e-4, 1e3, 1]]).repeat_interleave(128, 1)
    return (torch.randn(4, 384) * sizes)[:, :288].bfloat16()


@pytest.mark.parametrize("dtype", FP8_PAIR, ids=str)
@pytest.mark.parametrize(
    ("first_mode", "size", "least", "rounded"),
    [(4, 128, 0, True), (14, 128, 1e-4, True), (11, 128, 0, False), (16, 32, 1e-4, True)],
)
def test_fp8_in_groups(dtype, first_mode, size, least, rounded):
    x, codes, scales = uneven_tokens(), [], []
    for group in x.float().split(size, 1):
        scale = group.abs().amax(1, keepdim=True).clamp(min=least) / torch.finfo(dtype).max
        scale = scale.double().log2().ceil().exp2().float() if rounded else scale
        codes.append(torch.where(scale == 0, group if rounded else 0, group / scale).to(dtype).view(torch.uint8))
        scales.append(scale)
    rows, _, _, found = route(x, IDS, quant_mode=first_mode + FP8_PAIR.index(dtype))
    assert rows.dtype == dtype and torch.equal(rows.view(torch.uint8), torch.cat(codes, 1)[TOKENS])
    assert found.shape == {11: (8, 2, 2), 16: (8, 10)}.get(first_mode, (8, 3))
    assert torch.equal(found.flatten(1).float()[:, : len(scales)], torch.cat(scales, 1)[TOKENS])
    assert not found.flatten(1)[:, len(scales) :].view(torch.uint8).any()


@pytest.mark.parametrize("mode", [5, 12])
def test_a_group_that_is_not_finite_gets_a_nan_scale_and_zeros(mode):
    x = torch.ones(1, 256).bfloat16()
    x[0, 0] = torch.inf
    rows, _, _, scales = route(x, IDS[:1], quant_mode=mode)
    assert scales.isnan().flatten().tolist() == [True, False] * 2
    assert rows.float().count_nonzero(0).tolist() == [0] * 128 + [2] * 128


def test_hifloat8():
    """By the format's table, 0x08 is 1, 0x10 is 2, 0x20 is 4, 0x6C is 16384 and 0x6E is 32768. The sign is 0x80."""
    x, ids = torch.tensor([[1, -2], [0, 0]]).bfloat16(), torch.tensor([[1], [0]]).int()
    assert route(x, ids, quant_mode=6)[0].tolist() == [[0, 0], [0x08, 0x90]]
    assert route(x, ids, quant_mode=7, scale=torch.tensor([2.0]))[0].tolist() == [[0, 0], [0x10, 0xA0]]
    assert route(x, ids, quant_mode=7, scale=torch.tensor([1e9]))[0].tolist() == [[0, 0], [0x6E, 0xEE]]
    assert [t.tolist() for t in route(x, ids, quant_mode=8)[::3]] == [[[0, 0], [0x6C, 0xEE]], [0, 2**-14]]


def test_int4_packs_the_first_of_a_pair_low():
    x, ids = torch.tensor([[7.0, -7, 5, 3], [0, 0, 0, 0]]), torch.tensor([[1], [0]]).int()
    rows, _, _, scales = route(x, ids, quant_mode=13, scale=torch.tensor([[2.0, 2, 1, -1]]))
    assert rows.tolist() == [[0, 0], [0x97, 0xE2]] and scales.tolist() == [0, 2]  # 7, -7, 2.5 and -1.5, to even


@pytest.mark.parametrize("mode", [-1, 1, 3, 5, 13])
def test_tokens_without_columns_are_still_counted(mode):
    rows, index, counts, scales = route(torch.empty(4, 0).bfloat16(), IDS, quant_mode=mode, expert_num=6)
    assert rows.shape == (8, 0) and index.argsort().tolist() == by_expert(IDS) and counts[-1] == 8
    assert not scales.view(torch.uint8).any()


def test_x_dtype_may_be_pytorchs_name_for_the_tokens_own_dtype():
    for dtype, scale in [(torch.int8, torch.rand(4)), (torch.float8_e4m3fn, torch.ones(4, 1, 2, dtype=torch.uint8))]:
        x = torch.randn(4, 64).to(dtype)
        assert_same_bits(route(x, IDS, scale=scale, x_dtype=dtype), route(x, IDS, scale=scale))

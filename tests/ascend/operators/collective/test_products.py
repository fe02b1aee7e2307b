"""Floats are small integers and scales are powers of two, unless a test says otherwise, so every sum is exact."""

import pytest
import torch

from tests.ascend.mx_oracle import E2M1, E4M3, dirty_950  # noqa: F401
from tests.ascend.operators.collective.threads import errors_on_ranks, on_ranks
from tests.ascend.operators.matmul.operands import E8M0, in_words, operand, ten_bits
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.quant import hifloat8

npu = torch.ops.npu
M, K, N, FP8 = 6, 256, 8, torch.float8_e4m3fn


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def powers(*shape):
    return 2.0 ** torch.randint(-3, 1, shape)


def spread(scale, shape):
    """A scale for each block of 128 by 128, as one for each value."""
    return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]].double()


def floats():
    """Each of these gives one rank's operands, its keywords, and the float64 values of both operands."""
    x1, x2 = whole(M, K), whole(N, K).T
    return x1, x2, {"bias": whole(N)}, x1.double(), x2.double()


def int8():
    x1, x2, rows, columns = whole(M, K, dtype=torch.int8), whole(K, N, dtype=torch.int8), powers(M, 1), powers(1, N)
    options = {"x1_scale": rows, "x2_scale": columns, "y_dtype": torch.bfloat16}
    return x1, x2, options, x1 * rows.double(), x2 * columns.double()


def int4():
    x1, x2, options, left, right = int8()
    return in_words(x1), in_words(x2), options, left, right


def hifloat8_by_tensor():
    x1, x2, kind = whole(M, K), whole(K, N), CONSTANTS["hifloat8"]
    options = {"x1_scale": torch.tensor([0.5]), "x2_scale": (scale := powers(1)), "x1_dtype": kind, "x2_dtype": kind}
    options |= {"y_dtype": torch.float32}
    return hifloat8.encode(x1), hifloat8.encode(x2), options, x1.double() / 2, x2.double() * scale


def fp8_in_blocks():
    """A rank's rows end within a block."""
    x1, x2, rows, columns = whole(132, K, dtype=FP8), whole(K, N, dtype=torch.float8_e5m2), powers(2, 2), powers(2, 1)
    options = {"x1_scale": rows, "x2_scale": columns, "y_dtype": torch.float32, "group_sizes": [128, 0, 128]}
    return x1, x2, options, x1.double() * spread(rows, x1.shape), x2.double() * spread(columns, x2.shape)


def mxfp4():
    """Its sums are not exact."""
    x1, x2 = operand((M, K), E2M1, -1), operand((K, N), E2M1, -2, transposed=True)
    options = {"x1_scale": x1.scale, "x2_scale": x2.scale, "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    options |= {"x1_dtype": E2M1, "x2_dtype": E2M1, "y_dtype": torch.float32}
    return x1.codes, x2.codes, options, x1.values.double(), x2.values.double()


@pytest.fixture(params=[floats, int8, int4, hifloat8_by_tensor, fp8_in_blocks, mxfp4], ids=lambda make: make.__name__)
def ranks(request, monkeypatch):
    """Two of them. The reference backend spares compiling the MX product."""
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    if request.param in (int8, int4):
        monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    return [request.param() for _ in range(2)]


def assert_is(found, exact):
    """After one rounding. float32 has the error of K sums, of which MX's are not exact."""
    slack = K * 2**-24 * float(exact.abs().max()) if found.dtype == torch.float32 else 0
    torch.testing.assert_close(found, exact.to(found.dtype), rtol=0, atol=slack)


def sum_of_parts(ranks, dtype):
    return sum((left @ right + options.get("bias", 0)).to(dtype).double() for _, _, options, left, right in ranks)


def test_all_gather(ranks):
    mode = {} if ranks[0][0].dtype not in (torch.int8, torch.int32) else {"comm_mode": "aiv"}
    found = on_ranks(2, lambda r, name: npu.npu_all_gather_quant_mm(*ranks[r][:2], name, 2, **ranks[r][2], **mode))
    for (y, gathered, amax), (x1, _, options, _, right) in zip(found, ranks, strict=True):
        assert_is(y, torch.cat([each[3] for each in ranks]) @ right + options.get("bias", 0))
        assert torch.equal(gathered.view(torch.uint8), torch.cat([each[0].view(torch.uint8) for each in ranks]))
        assert gathered.dtype == x1.dtype and amax is None


def test_reduce_scatter_and_all_reduce(ranks):
    def scatter(rank, name):
        return npu.npu_quant_mm_reduce_scatter(*ranks[rank][:2], name, 2, **ranks[rank][2])[0]

    def reduce(rank, name):
        options = {key.replace("x1_scale", "pertoken_scale"): value for key, value in ranks[rank][2].items()}
        options = {key.replace("x2_scale", "dequant_scale"): value for key, value in options.items()}
        if (x1 := ranks[rank][0]).dtype == torch.int8:
            options["dequant_scale"] = options["dequant_scale"].bfloat16()
        if "pertoken_scale" in options and x1.dtype != FP8 and "pertoken_scale_dtype" not in options:
            options["pertoken_scale"] = options["pertoken_scale"].flatten().expand(M)
        return npu.npu_mm_all_reduce_base(*ranks[rank][:2], name, **options)

    for call in (scatter, reduce):
        if ranks[0][0].dtype == torch.int32:
            assert all("dtype must be INT8" in error for error in errors_on_ranks(2, call))
            continue
        found = on_ranks(2, call)
        for y in [torch.cat(found)] if call is scatter else found:
            assert_is(y, sum_of_parts(ranks, y.dtype))


def test_where_the_bias_of_fp8_goes_and_when_scales_lose_bits():
    x1, x2, bias, scale = whole(1, K, dtype=FP8), whole(K, N, dtype=FP8), whole(N).float(), torch.tensor([0.3])
    sums, one, common = x1.float() @ x2.float(), torch.ones(1), {"y_dtype": torch.float32, "bias": bias}
    options = common | {"x1_scale": scale, "x2_scale": one}
    assert torch.equal(npu.npu_all_gather_quant_mm(x1, x2, "alone", 1, **options)[0], (sums + bias) * ten_bits(scale))
    assert torch.equal(npu.npu_quant_mm_reduce_scatter(x1, x2, "alone", 1, **options)[0], sums * scale + bias)
    y = npu.npu_mm_all_reduce_base(x1, x2, "alone", pertoken_scale=scale, dequant_scale=one, **common)
    assert torch.equal(y, (sums + bias) * scale)


def test_the_base_forms_choose_the_dtype_and_may_skip_the_gathered_rows(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x1, x2, scale = whole(M, K, dtype=torch.int8), whole(K, N, dtype=torch.int8), powers(1, N)
    packed, exact = npu.npu_trans_quant_param(scale[0])[None], x1.double() @ x2.double() * scale
    y, gathered = npu.npu_all_gather_base_mm(x1, x2, "alone", 1, x2_scale=scale, comm_mode="aiv", gather_output=False)
    assert y.dtype == torch.bfloat16 and gathered.shape == (0,)
    assert_is(y, exact)
    y = npu.npu_mm_reduce_scatter_base(x1, x2, "alone", 1, x2_scale=packed, comm_mode="aiv", output_dtype=y.dtype)
    assert y.dtype == torch.float16
    assert_is(y, exact)


@pytest.mark.parametrize(("kind", "size"), [("int8", 0), ("int8", 96), ("int4", 64), ("e4m3", 0)])
def test_all_reduce_with_a_quantised_weight_a_batch_and_fewer_rows_than_ranks(kind, size):
    x1, codes, x3 = whole(4, 1, 3, K), whole(4, K, N, dtype=torch.int8), whole(4, 1, 3, N)
    scale = powers(*([-(-K // size)] if size else []), N).bfloat16()
    offset = None if kind == "e4m3" else whole(*scale.shape)
    x2 = {"int8": codes, "int4": in_words(codes.mT).contiguous().mT, "e4m3": codes.to(FP8)}[kind]
    options = {"antiquant_scale": scale, "antiquant_offset": offset, "antiquant_group_size": size}
    found = on_ranks(4, lambda r, name: npu.npu_mm_all_reduce_base(x1[r], x2[r], name, x3=x3[r], **options))
    groups = torch.arange(K) // size if size else ...
    weights = (codes.double() + (0 if offset is None else offset[groups])) * scale[groups]
    for y in found:
        assert_is(y, ((x1.double() @ weights[:, None]).bfloat16() + x3).double().sum(0))


def test_mx_scales_may_lack_the_batch(monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    x1, x2 = operand((M, K), E4M3, -1), operand((K, N), E4M3, -2, transposed=True)
    scales = {"pertoken_scale": x1.scale, "dequant_scale": x2.scale, "y_dtype": torch.float32}
    scales |= {"pertoken_scale_dtype": E8M0, "dequant_scale_dtype": E8M0}
    y = npu.npu_mm_all_reduce_base(x1.codes.view(2, 3, K), x2.codes, "alone", **scales)
    assert_is(y, (x1.values.double() @ x2.values.double()).view(2, 3, N))


def test_parts_that_travel_as_int8():
    x1, x2, bias = whole(2, M, K, dtype=torch.int8), whole(2, K, N, dtype=torch.int8), whole(N, dtype=torch.int32)
    first, second = 4 * powers(N).half(), 8 * powers(N).half()
    options = {"dequant_scale": torch.ones(1), "bias": bias, "comm_quant_scale_1": first, "comm_quant_scale_2": second}
    parts = ((x1.double() @ x2.double() + bias) / first).round().clamp(-128, 127)
    for y in on_ranks(2, lambda r, name: npu.npu_mm_all_reduce_base(x1[r], x2[r], name, **options)):
        assert_is(y, (parts.sum(0) * first / second).round().clamp(-128, 127) * second)


def test_parts_that_travel_as_fp8():
    def rounded(values):
        tiles = [(tile, (448 / tile.abs().amax(-1, keepdim=True).double()).float()) for tile in values.split(128, -1)]
        return torch.cat([(tile * ratio).to(FP8).float() / ratio for tile, ratio in tiles], -1)

    x1, x2 = whole(2, M, 64, dtype=FP8), whole(2, 64, 136, dtype=FP8)
    options = {"dequant_scale": torch.ones(1), "pertoken_scale": torch.ones(M), "y_dtype": torch.float32}
    for y in on_ranks(2, lambda r, name: npu.npu_mm_all_reduce_base(x1[r], x2[r], name, comm_quant_mode=1, **options)):
        assert torch.equal(y, rounded(rounded(x1.float() @ x2.float()).sum(0)))


def test_ranks_that_disagree_on_a_product_all_hear_of_it():
    def operands(rank):
        return torch.ones(4 + 4 * rank, K).bfloat16(), torch.ones(K, N).bfloat16()

    for size, call, message in (
        (2, lambda r, name: npu.npu_all_gather_base_mm(*operands(r), name, 2), "M must be the same on all ranks"),
        (2, lambda r, name: npu.npu_mm_reduce_scatter_base(*operands(0), name, 2 + 2 * r), "size of hcom, 2, got 4"),
        (2, lambda r, name: npu.npu_mm_all_reduce_base(*operands(r), name), "the result must be the same on all"),
        (3, lambda r, name: npu.npu_mm_all_reduce_base(*operands(0), name), "a power of two up to 64, got one of 3"),
    ):
        assert all(message in error for error in errors_on_ranks(size, call))


def test_rows_go_to_their_experts_and_come_back():
    """`counts[s, r, e]` rows go from rank s to expert e of rank r. The last rank gets none."""
    counts = torch.randint(4, (4, 4, 2)) * (torch.arange(4) < 3)[:, None]
    x, up, down = [whole(int(own.sum()), 8) for own in counts], whole(4, 2, 8, 4), whole(4, 2, 8, 4)
    experts = [torch.arange(8).repeat_interleave(own.flatten()) for own in counts]
    shared = whole(3, 5), whole(5, 2)

    def run(rank, name):
        lists = counts[rank].flatten().tolist(), counts[:, rank].flatten().tolist()
        options = {"mm_x": shared[0], "mm_weight": shared[1]}
        hidden, mm_y, came = npu.npu_alltoallv_gmm(x[rank], up[rank], name, 4, *lists, permute_out_flag=True, **options)
        assert torch.equal(came, torch.cat([x[s][experts[s] == 2 * rank + e] for e in range(2) for s in range(4)]))
        y, again = npu.npu_gmm_alltoallv(hidden, down[rank], name, 4, *lists[::-1], trans_gmm_weight=True, **options)
        assert torch.equal(mm_y, again) and torch.equal(mm_y.double(), shared[0].double() @ shared[1].double())
        return y

    for rank, y in enumerate(on_ranks(4, run)):
        first, second = (weight.flatten(0, 1)[experts[rank]].double() for weight in (up, down))
        assert_is(y, torch.einsum("tk,tkn,tjn->tj", x[rank].double(), first, second))


@pytest.mark.parametrize("operator", [npu.npu_alltoallv_gmm, npu.npu_gmm_alltoallv], ids=str)
def test_counts_that_do_not_fit_are_an_error_on_all_ranks(operator):
    x, weight, right = whole(4, 8), whole(1, 8, 8), ([2, 2], [2, 2])
    for wrong, message in (
        (([2, 3], [2, 2]), "send_counts must add up to the 4 rows of gmm_x, got 5"),
        (([2, 2], [-2, 2]), "recv_counts must be from 0 to 52428799, got -2"),
        (([2, 2], [1, 3]), "recv_counts must be 2 at 0, as rank 0 sends, got 1"),
    ):
        errors = errors_on_ranks(2, lambda r, name, w=wrong: operator(x, weight, name, 2, *(w if r else right)))
        assert all(message in error for error in errors), errors

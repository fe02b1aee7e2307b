"""The prolog of latent attention, against its formula in float64."""

import pytest
import torch

from tests.ascend import forms
from tests.ascend.layer_oracle import rotary_embedding
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.latent.prolog import MlaProlog
from uncann.ascend.operators.quant import hifloat8

npu, cann = torch.ops.npu, torch.ops.cann_ops_transformer
T, HE, HCQ, N, D, HCKV, DR = 6, 64, 32, 2, 8, 64, 32
SLOTS = [9, 2, -1, 15, 0, 7]
E4M3 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.int8, torch.int8, E4M3, E4M3, torch.uint8]
LARGEST = {torch.int8: 127, E4M3: 448, torch.uint8: 32768}


@pytest.fixture(autouse=True)
def on_the_950(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")


def values(codes):
    return (hifloat8.decode(codes) if codes.dtype == torch.uint8 else codes).double()


def rounded(x, dtype):
    if dtype == torch.uint8:
        return hifloat8.encode(x)
    return x.round().clamp(-128, 127).to(dtype) if dtype == torch.int8 else x.clamp(-448, 448).to(dtype)


def arguments(weights=0, cache=0):
    shapes = {"token_x": (T, HE), "weight_dq": (HE, HCQ), "weight_uq_qr": (HCQ, N * (D + DR))}
    shapes |= {"weight_uk": (N, D, HCKV), "weight_dkv_kr": (HE, HCKV + DR), "rmsnorm_gamma_cq": (HCQ,)}
    shapes |= {"rmsnorm_gamma_ckv": (HCKV,), "rope_sin": (T, DR), "rope_cos": (T, DR)}
    shapes |= {"kv_cache": (4, 4, 1, HCKV), "kr_cache": (4, 4, 1, DR)}
    a, dtype = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}, DTYPES[weights]
    for name in [[], ["weight_uq_qr"], ["token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr"]][min(weights, 2)]:
        rows, columns = shapes[name]
        a[name], is_x = rounded(a[name].float() * 20, dtype), name == "token_x"
        scale = torch.rand((rows, 1) if is_x else (1, columns)) / 20 + 0.02
        if weights == 3:
            shape = (rows, columns // 32) if is_x else (columns, rows // 32)
            scale = torch.randint(121, 125, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        a["dequant_scale_x" if is_x else name.replace("weight", "dequant_scale_w")] = scale
        a |= {f"{name}_dtype": CONSTANTS["hifloat8"]} if weights == 5 else {}
    if weights not in (0, 3):
        a["smooth_scales_cq"] = torch.rand(1, HCQ) + 0.5
    if cache:
        a["kv_cache"] = rounded(torch.ones(4, 4, 1, HCKV + (2 * DR + 8) * (cache == 3)), dtype)
        a |= {"kv_cache_dtype": CONSTANTS["hifloat8"]} if weights == 5 else {}
    if cache == 1:
        a |= {"quant_scale_ckv": torch.tensor([11.0]), "query_quant_mode": 1}
    if cache == 2:
        a |= {"quant_scale_ckv": torch.rand(1, HCKV) + 10, "quant_scale_ckr": torch.rand(1, DR) + 1}
        a["kr_cache"] = a["kr_cache"].to(torch.int8)
    if cache == 3:
        a |= {"kr_cache": torch.empty(0).bfloat16(), "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1, "tile_size": 32}
        a |= {"k_nope_clip_alpha": torch.tensor([0.75])} if weights < 3 else {}
    return a | {"cache_index": torch.tensor(SLOTS), "weight_quant_mode": weights, "kv_cache_quant_mode": cache}


def dequantized(codes, scale, is_weight=False):
    if scale is None or not scale.numel():
        return codes.double()
    if scale.dtype == torch.float8_e8m0fnu:
        scale = scale.double().repeat_interleave(32, 1)
        scale = scale.T if is_weight else scale
    return values(codes) * scale


def weight(a, name):
    return dequantized(a[f"weight_{name}"], a.get(f"dequant_scale_w_{name}"), is_weight=True)


def norm(x, gamma, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gamma


def assert_near(actual, expected, dtype=torch.bfloat16):
    """Three roundings to bfloat16 on the way, each 2^-9 of a row's largest, and the result's own half step."""
    largest = expected.abs().amax(-1, keepdim=True)
    step = {torch.bfloat16: 2**-8 * expected.abs(), torch.int8: 0.5, E4M3: expected.abs() / 16}
    own = step.get(dtype, expected.abs() / 4)  # hifloat8 has one bit of mantissa for its largest values
    assert actual.shape == expected.shape and ((values(actual) - expected).abs() <= own + 3 * 2**-8 * largest).all()


@pytest.mark.parametrize(
    ("weights", "cache"), [(0, 0), (1, 0), (1, 2), (1, 3), *((w, c) for w in range(2, 6) for c in (0, 1, 3))]
)
def test_every_quantisation_mode(weights, cache):
    a, dtype = arguments(weights, cache), DTYPES[weights]
    before, options = a["kv_cache"].clone(), {"rmsnorm_epsilon_cq": 9.0, "rmsnorm_epsilon_ckv": 20.0}
    query, rope, query_scale, c, c_scale = npu.npu_mla_prolog_v3(
        **a, **options, query_norm_flag=True, qc_qr_scale=2.0, kc_scale=0.5
    )
    x, tables = dequantized(a["token_x"], a.get("dequant_scale_x")), (a["rope_cos"][:, None], a["rope_sin"][:, None])
    exact = 2 * norm(x @ weight(a, "dq"), a["rmsnorm_gamma_cq"], 9) * a.get("smooth_scales_cq", 1)
    if weights == 3:  # the floor rule saturates at 448 of 512
        assert c_scale.double().eq(2 ** (exact.bfloat16().abs().amax(1, True).double().log2().floor() - 8)).all()
        assert_near(c, (exact / c_scale.double()).clamp(-448, 448), dtype)
    elif weights:
        assert_near(c_scale, exact.abs().amax(1, True) / LARGEST[dtype])
        assert_near(c, exact / c_scale, dtype)
    else:
        assert_near(c, exact)

    heads = (dequantized(c, c_scale) @ weight(a, "uq_qr")).view(T, N, D + DR)
    exact = torch.einsum("tnd,ndh->tnh", heads[..., :D], a["weight_uk"].double())
    rotated = rotary_embedding(heads[..., D:], *tables, "interleave-half")
    if cache == 1:
        assert_near(query_scale, exact.abs().amax(2, True) / LARGEST[dtype])
        exact, rotated = exact / query_scale, rotated * 11 / query_scale
    assert_near(query, exact, dtype if cache == 1 else torch.bfloat16)
    assert_near(rope, rotated)

    tokens = [token for token, slot in enumerate(SLOTS) if slot >= 0]
    slots, both = [SLOTS[token] for token in tokens], x @ weight(a, "dkv_kr")
    latent = norm(both[tokens, :HCKV], a["rmsnorm_gamma_ckv"], 20) / 2
    rotated = rotary_embedding(both[:, None, HCKV:], *tables, "interleave-half")[tokens, 0]
    raw, others = a["kv_cache"].view(torch.uint8).view(16, -1), [slot for slot in range(16) if slot not in slots]
    assert torch.equal(raw[others], before.view(torch.uint8).view(16, -1)[others])
    stored = raw[slots].view(a["kv_cache"].dtype)
    if cache == 3:
        tiles, scales = latent.view(-1, 2, 32), stored[:, -8:].view(torch.float32)[..., None]
        amax = tiles.abs().amax(2, True) * a.get("k_nope_clip_alpha", 1)
        assert_near(scales, amax / LARGEST[dtype])
        assert_near(stored[:, :HCKV], (tiles.clamp(-amax, amax) / scales).flatten(1), dtype)
        assert_near(stored[:, HCKV:-8].view(torch.bfloat16), rotated)
    else:
        assert_near(stored, latent * a.get("quant_scale_ckv", 1), stored.dtype)
        rotated = (rotated * a["quant_scale_ckr"]).clamp(-128, 127) if cache == 2 else rotated
        assert_near(a["kr_cache"].view(16, DR)[slots], rotated, a["kr_cache"].dtype)


def rows_of(a):
    """Each token's two vectors, from the layout that needs no index."""
    caches = {name: a[name].new_zeros(T, 1, a[name].shape[-1]) for name in ("kv_cache", "kr_cache")}
    npu.npu_mla_prolog_v3(**a | caches | {"cache_index": None}, cache_mode="TND")
    return caches


def in_batches(a):
    return a | {name: a[name].view(2, 3, -1) for name in ("token_x", "rope_sin", "rope_cos")}


@pytest.mark.parametrize("layout", ["BSND", "NZ"])
@pytest.mark.parametrize("modes", [(0, 0), (1, 2)])
def test_paged_layouts(layout, modes):
    a, ends = arguments(*modes), torch.tensor([5, 5, 6], dtype=torch.int32)
    rows = rows_of(a)
    for mode, call, slots in [
        ("PA", a, SLOTS),
        ("PA", in_batches(a) | {"cache_index": torch.tensor(SLOTS).view(2, 3)}, SLOTS),
        ("PA_BLK", in_batches(a) | {"cache_index": torch.tensor([[-1], [2]])}, [-1, -1, -1, 8, 9, 10]),
        ("PA_BLK", a | {"cache_index": torch.tensor([3, 0, 2]), "actual_seq_len": ends}, [12, 13, 14, 15, 0, 8]),
    ]:
        caches = {name: a[name].repeat(2, 1, 1, 1)[::2].copy_(a[name]) for name in rows}
        npu.npu_mla_prolog_v3(**call | caches, cache_mode=f"{mode}_{layout}")
        for name, cache in caches.items():
            expected, strip = a[name].clone(), 32 // cache.itemsize if layout == "NZ" else cache.shape[-1]
            for row, slot in zip(rows[name], slots, strict=True):
                if slot >= 0:
                    expected.view(4, -1, 4, strip)[slot // 4, :, slot % 4] = row.view(-1, strip)
            assert torch.equal(cache, expected)


def test_a_cache_for_each_batch():
    a = arguments()
    caches = {name: torch.zeros(2, 3, 1, a[name].shape[-1]).bfloat16() for name in ("kv_cache", "kr_cache")}
    npu.npu_mla_prolog_v3(**in_batches(a) | caches | {"cache_index": None}, cache_mode="BSND")
    assert all(torch.equal(caches[name].flatten(0, 1), rows) for name, rows in rows_of(a).items())


def test_without_tables_nothing_is_rotated_or_reordered():
    a = arguments()
    _, rope, _, c, _ = cann.mla_prolog(**a | {"rope_sin": None, "rope_cos": None}, query_norm_flag=True)
    assert_near(rope, (c.double() @ weight(a, "uq_qr")).view(T, N, -1)[..., D:])
    assert_near(a["kr_cache"].view(16, DR)[9], (a["token_x"].double() @ weight(a, "dkv_kr"))[0, HCKV:])
    with pytest.raises(RuntimeError, match="rope_cos must be a tensor"):
        cann.mla_prolog(**a | {"rope_cos": None})


@pytest.mark.parametrize(("name", "modes"), [("npu_mla_prolog", (1, 2)), ("npu_mla_prolog_v2", (2, 1))])
def test_early_versions_read_their_modes_from_dtypes(name, modes, monkeypatch):
    a = arguments(*modes)
    query, rope, scale, _, _, *caches = npu.npu_mla_prolog_v3_functional(**a)
    a = {role: value for role, value in a.items() if not role.endswith("mode")}
    with pytest.raises(RuntimeError, match="needs Ascend910B"):
        getattr(npu, name)(**a)
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    results = getattr(npu, name)(**a | {"quant_scale_ckv": a["quant_scale_ckv"].expand(1, HCKV)})
    assert all(map(torch.equal, results, [query, rope, *caches, scale])) and torch.equal(a["kv_cache"], caches[0])


@pytest.mark.usefixtures("c_memory")
def test_c_takes_a_weight_in_the_shape_of_its_tiles():
    sample = forms.samples_of(MlaProlog)[0]
    form = next(form for form in MlaProlog.forms if form.name == "aclnnMlaPrologV4WeightNz")
    matrix = torch.randn(1536, 192).bfloat16()
    query, rope, *_ = npu.npu_mla_prolog_v3_functional(**sample.arguments | {"weight_uq_qr": matrix})
    changed = {"weight_uq_qr": forms.in_tiles(matrix).view(torch.bfloat16).view(12, 96, 16, 16)}
    changed |= {"query": torch.zeros_like(query), "query_rope": torch.zeros_like(rope)}
    status, message, buffers = forms.in_c(form, forms.arguments_for(form, sample) | changed)
    assert status == 0, message
    assert torch.equal(buffers["query"].read(), query)


def test_no_tokens_and_no_blocks():
    a = arguments()
    query = npu.npu_mla_prolog_v3(**a | {name: a[name][:0] for name in ("kv_cache", "kr_cache")})[0]
    assert torch.equal(query, npu.npu_mla_prolog_v3(**a)[0])
    none = {name: a[name][:0] for name in ("token_x", "rope_sin", "rope_cos", "cache_index")}
    assert npu.npu_mla_prolog_v3(**a | none)[0].shape == (0, N, HCKV)


@pytest.mark.parametrize(
    ("mode", "index", "ends", "message"),
    [
        ("PA_BSND", [0, 1, 2, 3, 4, 16], None, "cache_index must be less than the cache's 16 slots"),
        ("PA_BLK_NZ", [0, 2**62], [6], "cache_index must be from 0 to 3"),
        ("PA_BLK_NZ", [0], [6], "cache_index must list the sequences' 2 blocks"),
        ("PA_BLK_NZ", [0, 1], [7, 6], "actual_seq_len must rise"),
        ("PA_BLK_NZ", [0, 1], [7], "actual_seq_len must rise"),
    ],
)
def test_an_index_out_of_range_writes_nothing(mode, index, ends, message):
    a = arguments() | {"cache_index": torch.tensor(index), "actual_seq_len": ends and torch.tensor(ends).int()}
    before = a["kv_cache"].clone(), a["kr_cache"].clone()
    with pytest.raises(RuntimeError, match=message):
        npu.npu_mla_prolog_v3(**a, cache_mode=mode)
    assert torch.equal(a["kv_cache"], before[0]) and torch.equal(a["kr_cache"], before[1])

"""The latent attention's norm, rotation and write, against float64."""

import itertools

import pytest
import torch

from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.quant import hifloat8
from uncann.ascend.settings import ASCEND_910B
from uncann.bench.compare import assert_close

npu = torch.ops.npu


def randn(*shape):
    return torch.randn(shape).bfloat16()


def normalised(x, gamma):
    return x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * gamma


def rotated(x, cos, sin):
    even, odd, half = x[..., ::2].double(), x[..., 1::2].double(), x.shape[-1] // 2
    return torch.cat(
        [even * cos[..., :half] - odd * sin[..., :half], odd * cos[..., half:] + even * sin[..., half:]], -1
    )


def tokens(batch, length):
    """The first four arguments, and the two results."""
    kv, gamma, cos, sin = randn(batch, 1, length, 96), randn(64), *randn(2, batch, 1, length, 32)
    return (kv, gamma, cos, sin), (rotated(kv[..., 64:], cos, sin), normalised(kv[..., :64], gamma))


@pytest.mark.parametrize(
    ("mode", "index", "places"),
    [
        ("Norm", [[3, -1, 0], [1, 2, 0]], [(0, 3), None, (0, 0), (1, 1), (1, 2), (1, 0)]),
        ("PA", [7, 0, -1, 2, 3, 4], [(3, 1), (0, 0), None, (1, 0), (1, 1), (2, 0)]),
        ("PA_NZ", [7, 0, -1, 2, 3, 4], [(3, 1), (0, 0), None, (1, 0), (1, 1), (2, 0)]),
        ("PA_BLK_BNSD", [6, 3, -1, 0], [(3, 0), (3, 1), (1, 0), None, None, (0, 0)]),
        ("PA_BLK_NZ", [6, 3, -1, 0], [(3, 0), (3, 1), (1, 0), None, None, (0, 0)]),
    ],
)
def test_each_mode_writes_the_results_to_its_places(mode, index, places):
    given, exact = tokens(2, 3)
    pool = randn(*((2, 1, 4) if mode == "Norm" else (4, 2, 1)), 96)
    caches = pool[..., :32], pool[..., 32:].clone()  # the blocks of the first are not contiguous
    expected = [cache.contiguous().clone() for cache in caches]
    found = npu.npu_kv_rmsnorm_rope_cache(*given, torch.tensor(index), *caches, cache_mode=mode, is_output_kv=True)
    assert found[0] is caches[0] and found[1] is caches[1]
    assert_close(found[2:], exact)
    for cache, result in zip(expected, found[2:], strict=True):
        for place, row in zip(places, result.flatten(0, 2), strict=True):
            if place and mode.endswith("NZ"):
                cache[place[0]].view(-1, 2, 16)[:, place[1]] = row.view(-1, 16)
            elif place:
                cache[place[0]].view(-1, len(row))[place[1]] = row
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn", "float8_e5m2", "hifloat8"])
def test_a_quantised_cache_has_the_nearest_codes(kind):
    """Float32 may tip a tie, so a code may be worse than the nearest by 1e-3 of a step of int8."""
    (given, exact), dtype = tokens(3, 1), getattr(torch, kind, torch.uint8)
    decode = hifloat8.decode if kind == "hifloat8" else torch.Tensor.float
    codes = decode(torch.arange(256, dtype=torch.uint8).view(dtype)).double()
    caches, scale, offset = [torch.zeros(1, 3, 1, width, dtype=dtype) for width in (32, 64)], torch.rand(64) * 200, 2.5
    options = {"k_rope_scale": torch.tensor([9.0]), "c_kv_scale": scale, "c_kv_offset": torch.full((1, 64), offset)}
    options |= dict.fromkeys(("k_cache_dtype", "ckv_cache_dtype"), CONSTANTS[kind])
    found = npu.npu_kv_rmsnorm_rope_cache_v2_functional(*given, torch.arange(3), *caches, cache_mode="PA", **options)
    for cache, wanted in zip(found[2:], (exact[0] * 9, exact[1] * scale + offset), strict=True):
        least = (wanted.view(-1, 1) - codes[codes.isfinite()]).abs().amin(1)
        assert ((decode(cache).view(-1) - wanted.view(-1)).abs() <= least + 1e-3).all()
    assert not any(cache.view(torch.uint8).any() for cache in caches)


def test_the_910b_takes_separate_values(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", ASCEND_910B)
    kv, gamma, (cos, sin), v = randn(1, 2, 3, 192), randn(192), randn(2, 1, 2, 1, 64), randn(1, 2, 3, 128)
    caches = torch.zeros(1, 2, 3, 192).bfloat16(), torch.zeros(1, 2, 3, 128, dtype=torch.int8)
    index, scale, offset = [2, 0, 1], torch.randint(1, 9, (2, 128)).float(), torch.randint(9, (2, 128)).float()
    options = {"v": v, "c_kv_scale": scale, "c_kv_offset": offset}
    npu.npu_kv_rmsnorm_rope_cache_v2(kv, gamma, cos, sin, torch.tensor([index]), *caches, **options)
    key = normalised(kv, gamma)
    assert_close(caches[0][:, :, index], [torch.cat([rotated(key[..., :64], cos, sin), key[..., 64:]], -1)])
    for head, token in itertools.product(range(2), range(3)):
        expected = (v[0, head, token] * scale[head] + offset[head]).round()
        assert torch.equal(caches[1][0, head, index[token]].float(), expected)


@pytest.mark.parametrize(
    ("mode", "shape", "index"), [("Norm", (2, 1, 4), [[4], [0]]), ("PA_BLK_NZ", (2, 4, 1), [0, 8])]
)
def test_an_index_past_the_end_writes_nothing(mode, shape, index):
    caches = [torch.zeros(*shape, width).bfloat16() for width in (32, 64)]
    with pytest.raises(RuntimeError, match="index must be less than"):
        npu.npu_kv_rmsnorm_rope_cache(*tokens(2, 1)[0], torch.tensor(index), *caches, cache_mode=mode)
    assert not any(cache.any() for cache in caches)

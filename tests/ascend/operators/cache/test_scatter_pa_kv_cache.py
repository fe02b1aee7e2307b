"""Writes to paged caches. They only move bits, so all but the means are compared exactly."""

import itertools

import pytest
import torch

from uncann.ascend import aclnn
from uncann.ascend.operators.cache import paged
from uncann.bench.compare import assert_same_bits

npu = torch.ops.npu


def noise(*shape, dtype=torch.float16):
    """Bytes that are finite in every float."""
    return torch.randint(64, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def in_c(key, key_cache, slots, value, value_cache, mode, lens=None, offsets=None, seq_lens=None, places=(None, None)):
    arguments = key, key_cache, slots, value, value_cache, lens, offsets, seq_lens, "Norm", mode, *places
    size, executor, status = aclnn.aclnnScatterPaKvCacheGetWorkspaceSize(*arguments)
    return status or aclnn.aclnnScatterPaKvCache(None, size, executor, None)


@pytest.mark.parametrize("slots", [[6], [-1], [5, -1, 0, 11, -7], [-1, -1], [*range(139, -3, -1)], []], ids=len)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.uint32], ids=str)
def test_only_the_slots_of_interleaved_caches_change(slots, dtype):
    pool, tokens = noise(35, 2, 4, 2, 64, dtype=dtype), noise(len(slots), 3, 2, 64, dtype=dtype)
    expected = pool.clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[slot // 4, :, slot % 4] = tokens[token, 1:]
    slots = torch.tensor(slots, dtype=torch.int32)
    npu.npu_scatter_pa_kv_cache(tokens[:, 1], tokens[:, 2], pool[:, 0], pool[:, 1], slots, cache_mode="Norm")
    assert_same_bits(pool.view(torch.uint8), expected.view(torch.uint8))


def test_nz_is_the_default_and_the_functional_form_leaves_its_arguments():
    key, value, slots = noise(3, 2, 32, dtype=torch.int8), noise(3, 2, 32), [7, -1, 2]
    caches = noise(2, 2, 4, 32, dtype=torch.int8), noise(2, 2, 2, 4, 16)
    before, expected = [cache.clone() for cache in caches], [cache.clone() for cache in caches]
    for token, head, element in itertools.product((0, 2), range(2), range(32)):
        block, row = divmod(slots[token], 4)
        expected[0][block, head, row, element] = key[token, head, element]
        expected[1][block, head, element // 16, row, element % 16] = value[token, head, element]
    found = npu.npu_scatter_pa_kv_cache_functional(key, value, *caches, torch.tensor(slots))
    assert all(map(torch.equal, (*found, *caches), (*expected, *before)))


def test_a_slot_past_the_end_or_caches_that_overlap_write_nothing():
    pool, key = torch.zeros(5, 4, 1, 8), torch.ones(2, 1, 8)
    for _ in range(2):  # the second call with these layouts skips some checks
        npu.npu_scatter_pa_kv_cache(key, key, pool[:2], pool[2:4], torch.tensor([-1, -1]), cache_mode=None)
    with pytest.raises(RuntimeError, match="slot_mapping must be less than the cache's 8 slots, got 8"):
        npu.npu_scatter_pa_kv_cache(key, key, pool[:2], pool[2:4], torch.tensor([0, 8]), cache_mode=None)
    with pytest.raises(RuntimeError, match="must not overlap"):
        npu.npu_scatter_pa_kv_cache(key, key, pool[:2], pool[1:3], torch.tensor([0, 1]), cache_mode=None)
    assert not pool.any()


@pytest.mark.parametrize("slots", [[-1, 3, 9, 0], [-1, 8, -1, -2]])
def test_slots_that_cannot_be_read_are_skipped_where_they_are_out_of_range(slots, monkeypatch):
    monkeypatch.setattr(paged, "may_read", lambda tensor: False)
    cache, rows = torch.randn(2, 4, 3), torch.randn(4, 3)
    expected = [rows[slots.index(slot)] if slot in slots else row for slot, row in enumerate(cache.view(8, 3).clone())]
    paged.Slots("slots", torch.tensor(slots), 2, 4).write(cache, rows)
    assert torch.equal(cache.view(8, 3), torch.stack(expected))


@pytest.mark.parametrize("mode", ["Alibi", "Rope", "Omni"])
def test_compression(mode):
    """Multiples of 6 have exact means of two or three."""
    key, lengths = torch.randint(-9, 9, (2, 5, 2, 4)) * 6.0, [5, 4]
    slots, counts, offsets = [0, 6, -1, 12], [3, 2, 1, 2], [1, -1, 0, 2]
    expected = torch.zeros(16, 4)
    for place in (0, 1, 3):
        rows, count, offset = list(key[place // 2, : lengths[place // 2], place % 2]), counts[place], offsets[place]
        if mode == "Alibi":
            rows = rows[-count:]
        elif offset >= 0:
            rows[offset : offset + count] = [sum(rows[offset : offset + count]) / count] if mode == "Rope" else []
        expected[slots[place] : slots[place] + len(rows)] = torch.stack(rows)
    slots, counts, offsets, lengths = map(torch.tensor, (slots, counts, offsets, lengths))

    caches, packed = torch.zeros(5, 4, 4, 1, 4), torch.cat([key[0], key[1, :4]])
    assert in_c(packed, caches[0], slots, -packed, caches[1], mode, counts, offsets, lengths) == 0
    if mode != "Omni":
        options = {"compress_lens": counts, "seq_lens": lengths}
        options |= {"compress_seq_offsets": offsets} if mode == "Rope" else {}
        npu.npu_scatter_pa_kv_cache(key, -key, caches[2], caches[3], slots.view(2, 2), cache_mode="Norm", **options)
        assert npu.npu_scatter_pa_cache(key, slots, key_cache=(last := caches[4]), **options) is last
    for cache, sign in zip(caches, (1, -1) if mode == "Omni" else (1, -1, 1, -1, 1), strict=False):
        assert torch.equal(cache.view(16, 4), sign * expected)

    caches.zero_()
    for wrong in ((slots + 3, counts, lengths), (slots, counts + 3, lengths), (slots, counts, lengths + 1)):
        assert in_c(packed, caches[0], wrong[0], packed, caches[1], mode, wrong[1], offsets, wrong[2]) == 161002
    assert not caches.any()


def test_cs_other_modes():
    fused, slots = torch.randn(2, 3, 2, 4), torch.tensor([5, 0])
    nhsd, nct, alone = torch.zeros(2, 2, 2, 3, 4), torch.zeros(2, 2, 3, 2, 4), torch.zeros(2, 3, 2, 4)
    assert in_c(fused[:, 1], nhsd[0], slots, fused[:, 2], nhsd[1], "NHSD") == 0
    assert in_c(fused[:, 0], nct[0], slots, fused[:, 0], nct[1], "Nct", places=([24, 24], [8, 16])) == 0
    assert in_c(fused[:, 0], nct[0], slots, fused[:, 0], nct[1], "Nct", places=([24, 24], [8, 17])) == 161002
    assert in_c(fused[:, 1], alone, slots, None, None, None) == 0
    expected = torch.zeros(2, 2, 3, 2, 4)
    expected[:, 1, 2], expected[:, 0, 0] = fused[:, 1:]
    assert all(map(torch.equal, (nhsd.transpose(2, 3), nct, alone), (expected, expected, expected[0])))

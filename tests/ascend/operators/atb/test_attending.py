"""ATB's attentions, against float64 on one sequence at a time."""

import math

import pytest
import torch

from uncann.ascend.operators.atb import attending
from uncann.bench.compare import assert_close

atb = torch.ops.atb
TABLE = torch.tensor([[3, 0, 4], [-1, -1, -1], [1, 2, 99]], dtype=torch.int32)
KEYS, QUERIES, SCALE = [9, 0, 5], [3, 0, 2], 0.3


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attention(query, key, value, added=0):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    weights = (torch.einsum("qnd,knd->nqk", query.double(), key) * SCALE + added).softmax(-1)
    return torch.einsum("nqk,knd->qnd", weights, value)


def own(cache, sequence):
    return torch.stack([cache[TABLE[sequence, token // 4], token % 4] for token in range(KEYS[sequence])])


def causal(queries, keys):
    return torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)


def in_nz(cache):
    return cache.flatten(2).unflatten(2, (-1, 16)).transpose(1, 2).contiguous()


@pytest.mark.parametrize("layout", [lambda cache: cache, in_nz], ids=["ND", "NZ"])
def test_decoding(layout):
    query, key, value, out = randn(3, 4, 16), randn(5, 4, 2, 16), randn(5, 4, 2, 8), randn(3, 4, 8)
    atb._npu_paged_attention(query, layout(key), layout(value), 2, 4, SCALE, TABLE, ints(KEYS), out)
    assert_close([out[[0]], out[[2]]], [attention(query[[b]], own(key, b), own(value, b)) for b in (0, 2)])
    assert not out[1].any()


def test_latent_decoding():
    query, cache, out = randn(3, 4, 24), randn(5, 4, 1, 24), randn(3, 4, 16)
    atb._npu_paged_attention_mla(query, cache, 1, 4, SCALE, TABLE, ints(KEYS), 16, out)
    expected = [attention(query[[b]], own(cache, b), own(cache, b)[..., :16]) for b in (0, 2)]
    assert_close([out[[0]], out[[2]]], expected)


def test_chunked_prefill():
    query, key, value, mask = randn(5, 4, 16), randn(5, 4, 2, 16), randn(5, 4, 2, 8), randn(5, 10)
    mask[:, 1], out, triangle = -10000, randn(3, 5, 4, 8), torch.ones(128, 128).triu(1).bfloat16()
    keys, queries = ints(KEYS), ints(QUERIES)
    atb._npu_paged_attention_splitfuse(query, key, value, TABLE, keys, mask, queries, 2, 4, SCALE, out[0])
    atb._npu_flash_attention_qlens(query, key, value, TABLE, triangle, queries, keys, 2, 4, SCALE, out[1])
    caches = in_nz(key), in_nz(value)
    atb._npu_paged_attention_splitfuse_v2(query, *caches, TABLE, keys, triangle, queries, 2, 4, SCALE, out=out[2])
    for b, rows in ((0, slice(3)), (2, slice(3, 5))):
        masks = mask[rows, : KEYS[b]], *[causal(QUERIES[b], KEYS[b])] * 2
        assert_close([*out[:, rows]], [attention(query[rows], own(key, b), own(value, b), each) for each in masks])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packed_sequences(dtype):
    query, key, value, out = (randn(*shape, dtype=dtype) for shape in [(6, 4, 8), (6, 2, 8), (6, 2, 4), (4, 6, 4, 4)])
    mask = added = randn(2, 4, 4, dtype=dtype)
    if dtype == torch.bfloat16:
        mask = (mask > 0).to(dtype) * (1 - torch.eye(4, dtype=dtype))
        added = mask.double() * -3e38
    options = ints([3, 2]), SCALE, 4, 2
    atb._npu_flash_attention(query, key, value, mask, *options, out[0])
    atb._npu_flash_attention_v3(query, key, value, torch.ones(128, 128).triu(1).to(dtype), *options, out=out[1])
    atb._npu_flash_attention_unpad(*(x.flatten(1) for x in (query, key, value)), *options, out[2].flatten(1))
    atb._npu_flash_attention_unpad_v2(query, key, value, *options, kernel_type=2, out=out[3])
    for b, (rows, count) in enumerate([(slice(3), 3), (slice(3, 5), 2)]):
        masks = added[b, :count, :count], causal(count, count), 0, 0
        assert_close([*out[:, rows]], [attention(query[rows], key[rows], value[rows], each) for each in masks])
    assert not out[:, 5].any()


def test_keys_with_lengths_of_their_own_and_a_result_in_place_of_the_query():
    query, key, value = randn(3, 2, 8), *randn(2, 7, 2, 8)
    expected = [attention(query[:1], key[:4], value[:4]), attention(query[1:], key[4:], value[4:])]
    atb._npu_flash_attention_unpad(query, key, value, ints([[1, 2], [4, 3]]), SCALE, 2, 0, query)
    assert_close([query[:1], query[1:]], expected)


@pytest.mark.parametrize(
    ("keys", "queries", "message"),
    [
        ([9, 1, 5], QUERIES, "block_table must be from 0 to 4, got -1"),
        ([9, 0, 9], QUERIES, "block_table must be from 0 to 4, got 99"),
        ([13, 0, 5], QUERIES, "context_lens must be from 0 to the 12 tokens"),
        (KEYS, [3, 1, 2], "seq_len must be 0 or more, and add up to at most the 5 tokens"),
        (KEYS, [3, -1, 2], "seq_len must be 0 or more"),
    ],
)
def test_what_is_out_of_range_writes_nothing(keys, queries, message):
    query, cache, mask, out = randn(5, 4, 8), randn(5, 4, 2, 8), randn(128, 128), torch.ones(5, 4, 8).bfloat16()
    with pytest.raises(RuntimeError, match=message):
        atb._npu_flash_attention_qlens(query, cache, cache, TABLE, mask, ints(queries), ints(keys), 2, 4, SCALE, out)
    assert (out == 1).all()


def test_a_large_mask_is_widened_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(attending, "_WIDE_MASK", 3000)
    (query, key, value, out), mask = randn(4, 200, 1, 8), torch.ones(200, 200).triu(1).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        atb._npu_flash_attention(query, key, value, mask, ints([200]), SCALE, 1, 1, out)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert max(map(math.prod, copied)) <= 3000
    assert_close(out, attention(query, key, value, causal(200, 200)))

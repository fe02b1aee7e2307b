"""Training's further modes, against each sequence's whole score matrix in float64, with the gradients."""

import re
from itertools import accumulate

import numpy as np
import pytest
import torch

from tests.ascend.operators.attention.oracle import CAUSAL, TRIANGLE, expected, largest_allocation
from uncann.ascend.operators.attention import tiles
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

attention = torch.ops.npu.npu_fusion_attention_v2
PREFIX_MASK = torch.cat([TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, -1)])
QUERIES, KEYS, SCALE = [5, 5, 0, 9], [7, 7, 2, 10], 0.3


def ahead(queries, keys):
    return torch.arange(keys) - torch.arange(queries)[:, None]


def assert_packed(options, reference, lengths=(QUERIES, KEYS), rope=0):
    """`reference(sequence, queries, keys)` gives the oracle's options. Two query heads share one key head."""
    rows, columns = map(sum, lengths)
    shapes = [(rows, 2, 8), (columns, 1, 8), (columns, 1, 4), *[(rows, 2, rope), (columns, 1, rope)] * bool(rope)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    totals = {
        name: list(accumulate(own)) for name, own in zip(("actual_seq_qlen", "actual_seq_kvlen"), lengths, strict=True)
    }
    ropes = dict(zip(("query_rope", "key_rope"), tensors[3:], strict=False))
    out = attention(*tensors[:3], 2, "TND", scale=SCALE, **totals, **ropes, **options)[0]
    query, key, value = (
        torch.cat(own, 2).double().transpose(0, 1)[None] for own in (tensors[::3], tensors[1::3], tensors[2:3])
    )
    sequences = zip(query.split(lengths[0], 2), key.split(lengths[1], 2), value.split(lengths[1], 2), strict=True)
    parts = [
        expected(q, k, v, scale=SCALE, **reference(i, q.shape[2], k.shape[2]))[0]
        for i, (q, k, v) in enumerate(sequences)
    ]
    wanted, upstream = torch.cat(parts, 2)[0].transpose(0, 1).float(), torch.randn(out.shape)
    assert_close(*([y.detach(), *torch.autograd.grad(y, tensors, upstream)] for y in (out, wanted)))


def test_rope_parts_with_a_sink(attention_route):
    options = CAUSAL | {"sink": torch.randn(2)}
    assert_packed(options, lambda *_: options, rope=4)


def test_rope_parts_in_a_batch():
    tensors = [torch.randn(2, 3, 2 * width, requires_grad=True) for width in (8, 8, 4, 4, 4)]
    out = attention(*tensors[:3], 2, "BSH", query_rope=tensors[3], key_rope=tensors[4])[0]
    query, key, value, query_rope, key_rope = (t.double().unflatten(2, (2, -1)).transpose(1, 2) for t in tensors)
    wanted = (
        expected(torch.cat([query, query_rope], 3), torch.cat([key, key_rope], 3), value)[0].transpose(1, 2).flatten(2)
    )
    assert_close(*([y.detach(), *torch.autograd.grad(y.sin().sum(), tensors)] for y in (out, wanted.float())))


def test_a_compressed_prefix(attention_route):
    prefix = [3, 6, 1, 9]

    def hidden(sequence, queries, keys):
        return {"atten_mask": (ahead(queries, keys) > keys - queries) & (torch.arange(keys) >= prefix[sequence])}

    assert_packed({"atten_mask": PREFIX_MASK, "sparse_mode": 6, "prefix": prefix}, hidden)


def test_a_whole_prefix():
    tensors, prefix = torch.randn(3, 2, 2, 6, 8), [2, 5]
    mask = (ahead(6, 6) > 0) & (torch.arange(6) >= torch.tensor(prefix)[:, None, None, None])
    for mode, given in ((5, mask), (6, PREFIX_MASK)):
        out = torch.ops.npu.npu_fusion_attention(*tensors, 2, "BNSD", atten_mask=given, sparse_mode=mode, prefix=prefix)
        assert_close(out[0], expected(*tensors.double(), atten_mask=mask)[0].float())


@pytest.mark.parametrize(("mode", "cut", "others"), [(7, 3, 3), (8, 0, 2)])
def test_sequences_cut_between_devices(mode, cut, others, attention_route):
    def masking(sequence, *_):
        return CAUSAL | {"sparse_mode": 4 if sequence == cut else others, "next_tockens": -1}

    assert_packed(CAUSAL | {"sparse_mode": mode, "pre_tokens": 10, "next_tokens": -1}, masking)


@pytest.mark.parametrize(("kind", "shape", "power"), [(2, (2,), 1), (3, (4, 2), 0.5)])
def test_alibi_from_slopes(kind, shape, power, attention_route):
    slopes = torch.rand(shape)

    def bias(sequence, queries, keys):
        distances = (ahead(queries, keys) + 1 - 3).abs().double() ** power
        return {"pse": -slopes.expand(4, 2)[sequence, :, None, None] * distances / SCALE}

    assert_packed({"pse": slopes, "pse_type": kind, "q_start_idx": [3], "kv_start_idx": [1]}, bias)


@pytest.mark.parametrize(("kind", "has_rows"), [(0, True), (1, False)])
def test_a_flat_bias(kind, has_rows, attention_route):
    parts = [torch.randn(2, rows if has_rows else 1, keys) for rows, keys in zip(QUERIES, KEYS, strict=True)]
    options = {"pse": torch.cat([part.flatten() for part in parts]), "pse_type": kind}
    assert_packed(options, lambda sequence, *_: {"pse": parts[sequence] / (1 if kind else SCALE)})


def test_compressed_alibi(attention_route):
    slopes, lengths = torch.rand(2, 1, 1), [3, 9]
    options = CAUSAL | {"pse": (slopes * -(ahead(1024, 9) + 1024 - 9).abs())[None]}
    assert_packed(options, lambda _, *sizes: CAUSAL | {"pse": slopes * ahead(*sizes)}, (lengths, lengths))


def test_a_bias_after_scaling(attention_route):
    tensors, pse = torch.randn(3, 1, 2, 5, 8), torch.randn(1, 2, 5, 5)
    out = attention(*tensors, 2, "BNSD", pse=pse, pse_type=0, scale=SCALE)[0]
    assert_close(out, expected(*tensors.double(), pse.double() / SCALE, scale=SCALE)[0].float())


@pytest.mark.parametrize("source", ["seed", "mask"])
def test_dropout_follows_the_bits(source, attention_route):
    sizes = [2 * queries * keys for queries, keys in zip(QUERIES, KEYS, strict=True)]
    bits = torch.ops.npu._npu_dropout_gen_mask(torch.empty(1), [sum(sizes)], 0.25, 5, 8)
    kept = torch.from_numpy(np.unpackbits(bits.numpy(), count=sum(sizes), bitorder="little")).split(sizes)
    options = {"seed": 5, "offset": 8} if source == "seed" else {"dropout_mask": bits}
    assert_packed(options | {"keep_prob": 0.75}, lambda i, *shape: {"kept": kept[i].view(2, *shape) / 0.75})


def test_the_bits_are_independent():
    """Each share is within 5 standard deviations of a binomial's."""

    def bits(seed, offset, p=0.5):
        mask = torch.ops.npu._npu_dropout_gen_mask(torch.empty(1), [2**19], p, seed, offset)
        return np.unpackbits(mask.numpy(), bitorder="little")

    first = bits(1, 0)
    others = [bits(2, 0), bits(1, 4), *(np.roll(first, shift) for shift in (1, 2, 128, 1024, 2**18))]
    assert all(abs((first ^ other).mean() - 0.5) < 5 * 0.5 / 2**9 for other in others)
    assert abs(bits(1, 0, 0.1).mean() - 0.9) < 5 * 0.3 / 2**9.5
    assert bits(1, 0, 0).all() and not bits(1, 0, 1).any()


def test_memory_is_linear(set_threads):
    set_threads(1)
    options = {"atten_mask": PREFIX_MASK, "sparse_mode": 6, "prefix": [9], "pse": torch.ones(1), "pse_type": 2}
    tensors = torch.randn(3, 1, 1100, 8)
    assert largest_allocation(lambda: attention(*tensors, 1, "BSH", **options)) < 1100 * 1100


@pytest.mark.parametrize("window", [{}, {"next_tockens": 0}, {"pre_tockens": 150, "next_tockens": 20}], ids=str)
def test_a_large_mask_is_widened_a_few_rows_at_a_time(window, monkeypatch, set_threads):
    set_threads(1)
    monkeypatch.setattr(tiles, "_WIDE_MASK", 1)
    tensors = [torch.randn(1, 1, 400, 8, requires_grad=True) for _ in range(3)]
    masking, upstream = {"atten_mask": torch.rand(400, 400) < 0.3, **window}, torch.randn(1, 1, 400, 8)
    out, found = torch.ops.npu.npu_fusion_attention(*tensors, 1, "BNSD", **masking)[0], []
    assert largest_allocation(lambda: found.extend(torch.autograd.grad(out, tensors, upstream))) < 400 * 400 * 4
    wanted = expected(*(t.double() for t in tensors), **masking)[0].float()
    assert_close(found, list(torch.autograd.grad(wanted, tensors, upstream)))


def test_compressed_alibi_in_a_long_batch():
    tensors, distances = torch.randn(3, 1, 1, 1030, 8), ahead(1030, 1030).abs() / -64
    out = attention(*tensors, 1, "BNSD", pse=distances[None, None, 6:], **CAUSAL)[0]
    assert_close(out, expected(*tensors.double(), distances, **CAUSAL)[0].float())


def test_the_reserved_softmax_in_is_not_read():
    query, key, value, dy = torch.randn(4, 1, 5, 8)
    out, largest, total, *_ = attention(query, key, value, 1, "BSH")
    saved = {"attention_in": out, "softmax_max": largest, "softmax_sum": total}
    found = (
        torch.ops.npu.npu_fusion_attention_grad(query, key, value, dy, 1, "BSH", softmax_in=reserved, **saved)[:3]
        for reserved in (None, torch.ones(1, 1, 5, 5))
    )
    assert_same_bits(*found)


@pytest.mark.parametrize("last", [None, torch.zeros(1).expand(1, 1, 5, 8)], ids=["None", "expanded"])
def test_the_third_version_checks_every_output_before_it_writes(last, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    outputs = {"attention_score": torch.zeros(1, 5, 8), "softmax_max": torch.zeros(1, 1, 5, 8), "softmax_sum": last}
    outputs |= {"softmax_out": torch.empty(0), "seed": torch.zeros(1).long(), "offset": torch.zeros(1).long()}
    with pytest.raises(Refusal, match="softmax_sum must"):
        torch.ops.npu.npu_fusion_attention_v3.out(*torch.ones(3, 1, 5, 8), 1, "BSH", **outputs)
    assert not outputs["attention_score"].any()


def test_the_versions_agree():
    tensors = torch.randn(3, 1, 5, 8)
    first = torch.ops.npu.npu_fusion_attention(*tensors, 1, "BSH", **CAUSAL | {"sparse_mode": 4}, pre_tockens=1)
    assert_same_bits(first[:3], attention(*tensors, 1, "BSH", **CAUSAL | {"sparse_mode": 4}, pre_tokens=1)[:3])


def test_the_third_version_takes_and_returns_tensors(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    tensors = [torch.randn(6, 2, 8, requires_grad=True) for _ in range(3)]
    lists = {"actual_seq_qlen": [2, 6], "actual_seq_kvlen": [3, 6]}
    totals = {name: torch.tensor(ends) for name, ends in lists.items()} | {"keep_prob": 0.5}
    out, largest, total, _, seed, offset = torch.ops.npu.npu_fusion_attention_v3(*tensors, 2, "TND", **totals)
    wanted = attention(*tensors, 2, "TND", keep_prob=0.5, seed=int(seed), offset=int(offset), **lists)[0]
    grads = [torch.autograd.grad(y, tensors, out) for y in (out, wanted)]
    assert_same_bits([out, *grads[0]], [wanted, *grads[1]])
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "seed": seed, "offset": offset}
    found = torch.ops.npu.npu_fusion_attention_grad_v3(*tensors, out, 2, "TND", **saved, **totals)
    assert_same_bits(found[:3], grads[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atten_mask": PREFIX_MASK, "sparse_mode": 6, "prefix": [6]}, "prefix must list 1 lengths, from 0 to"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 6, "prefix": [2]}, "atten_mask shape must be [3072, 2048]"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 7}, "sparse_mode must be from 0 to 6"),
        ({"pse": torch.ones(3), "pse_type": 2}, "pse shape must be [1] or [1, 1]"),
        ({"pse": torch.ones(1), "pse_type": 2, "kv_start_idx": [2**63 - 1]}, "kv_start_idx must be from"),
        ({"query_rope": torch.ones(1, 5, 4), "key_rope": torch.ones(1, 4, 4)}, "key_rope must have the batch"),
        ({"keep_prob": 0.5, "dropout_mask": torch.ones(3).byte()}, "must have a bit for each of 25 scores"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        attention(*torch.ones(3, 1, 5, 8), 1, "BSH", **options)

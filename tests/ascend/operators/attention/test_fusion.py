"""`npu_fusion_attention` against the whole score matrix in float64."""

import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ascend import forms
from tests.ascend.operators.attention.oracle import CAUSAL, LAYOUTS, TRIANGLE, expected, largest_allocation
from tests.mhc.oracle import gradients, leaves_of, upstream_for, wide
from uncann.ascend.contract import Sample
from uncann.ascend.operators.attention.fusion import FlashAttentionScore
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

attention = torch.ops.npu.npu_fusion_attention
attention_grad = torch.ops.npu.npu_fusion_attention_grad


def assert_right(results, tensors, oracle, doubles, tolerance=1e-5):
    assert_close(results[:1], oracle[:1], tolerance)
    for found, statistic in zip(results[1:3], oracle[1:], strict=True):
        torch.testing.assert_close(found, statistic.float(), rtol=2e-5, atol=2e-5)
    assert [t.requires_grad for t in results[:4]] == [True, False, False, False]
    upstream = upstream_for(results[:1])
    # Absolute too: the inputs are of order 1, and a query that sees one key has a gradient of exactly 0.
    for found, gradient in zip(gradients(results[:1], tensors), gradients(oracle[:1], doubles, upstream), strict=True):
        torch.testing.assert_close(found.double(), gradient, rtol=2 * tolerance, atol=2 * tolerance)


def bnsd(queries, keys, dtype=torch.float32, value_width=8):
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, value_width)
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (6, 11), (11, 6), (1, 7)])
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"sparse_mode": 3, "next_tockens": 0}),
        (None, {"sparse_mode": 7}),
        ((), {}),
        ((1, 1), {"pre_tockens": 3, "next_tockens": 1}),
        ((2, 1), {"sparse_mode": 1, "pre_tockens": 0}),
        ((2, 4), {"sparse_mode": 1}),
        ("triangle", {"sparse_mode": 2, "pre_tockens": 1}),
        ("triangle", {"sparse_mode": 2, "scale": -0.5}),
        ("triangle", {"sparse_mode": 3, "next_tockens": 2}),
        ("triangle", {"sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1}),
        ("triangle", {"sparse_mode": 4, "pre_tockens": 4, "next_tockens": -2}),
    ],
    ids=str,
)
def test_masks_and_modes(queries, keys, mask, options, attention_route):
    if isinstance(mask, tuple):
        mask = (torch.rand(*mask, queries, keys) < 0.4).to(torch.uint8 if mask else torch.bool)
    options = {"atten_mask": TRIANGLE if isinstance(mask, str) else mask, "scale": 0.3} | options
    tensors = leaves_of(*bnsd(queries, keys))
    doubles = wide(*tensors)
    assert_right(attention(*tensors, 4, "BNSD", **options), tensors, expected(*doubles, **options), doubles)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "value_width"), [(torch.float32, 8), (torch.bfloat16, 8), (torch.float16, 4)])
def test_layouts_and_dtypes(layout, dtype, value_width, attention_route):
    tensors = leaves_of(*bnsd(7, 7, dtype, value_width))
    doubles = wide(*tensors)
    results = attention(*map(LAYOUTS[layout], tensors), 4, layout, scale=0.3, **CAUSAL)
    out, *statistics = expected(*doubles, scale=0.3, **CAUSAL)
    assert (results[0].dtype, results[3].shape, results[4:]) == (dtype, (0,), (0, 0, 2 * 4 * 7 * 7))
    assert_right(results, tensors, [LAYOUTS[layout](out), *statistics], doubles, 1e-5 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize("masking", ["none", "causal", "whole"])
def test_packed_sequences(softmax_layout, masking, attention_route):
    """Among them an empty one, one without queries, one without keys, and two unused slots."""
    query_ends, key_ends = (5, 5, 5, 7, 13), (5, 5, 8, 8, 17)
    tensors = leaves_of(torch.randn(13, 4, 8), torch.randn(17, 2, 8), torch.randn(17, 2, 8))
    doubles, mask = wide(*tensors), torch.rand(6, 9) < 0.3
    options = {"none": {}, "causal": CAUSAL, "whole": {"atten_mask": mask}}[masking]
    lengths = {"actual_seq_qlen": (*query_ends, 0, 0), "actual_seq_kvlen": [*key_ends, 0, 0]}
    results = attention(*tensors, 4, "TND", softmax_layout=softmax_layout, **lengths, **options)
    parts = []
    for queries, keys in zip(pairwise((0, *query_ends)), pairwise((0, *key_ends)), strict=True):
        q, k, v = (t[None, slice(*s)].transpose(1, 2) for t, s in zip(doubles, (queries, keys, keys), strict=True))
        own = {"atten_mask": mask[: q.shape[2], : k.shape[2]]} if masking == "whole" else options
        out, *statistics = (t[0] for t in expected(q, k, v, **own))
        statistics = [t.transpose(0, 1) if softmax_layout else t.reshape(q.shape[2], 4, 8) for t in statistics]
        parts.append([out.transpose(0, 1), *statistics])
    assert_right(results, tensors, [torch.cat(column) for column in zip(*parts, strict=True)], doubles)


@pytest.mark.parametrize("pse", [None, (2, 4, 6), (2, 4, 1), (1, 4, 6), (1, 4, 1)], ids=str)
@pytest.mark.parametrize("sink", [None, [-1.0, 0.5, 9.0, -torch.inf]], ids=["no sink", "sink"])
@pytest.mark.parametrize(("keys", "options"), [(7, {}), (4, CAUSAL)], ids=["full", "rows without keys"])
def test_pse_and_sink(pse, sink, keys, options, attention_route):
    tensors = leaves_of(*bnsd(6, keys), pse and torch.randn(*pse, keys), sink and torch.tensor(sink))
    doubles = wide(*tensors)
    results = attention(*tensors[:3], 4, "BNSD", pse=tensors[3], sink=tensors[4], scale=0.3, **options)
    assert_right(results, tensors, expected(*doubles, scale=0.3, **options), doubles)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "options"),
    [
        (150, 300, 72, CAUSAL),
        (300, 150, 32, CAUSAL),
        (140, 290, 33, CAUSAL | {"sparse_mode": 4, "pre_tockens": 137, "next_tockens": 3}),
        (2, 300, 72, CAUSAL | {"sparse_mode": 4, "pre_tockens": 203, "next_tockens": -9}),
        (1, 261, 130, {"sparse_mode": 1}),
        (100, 261, 5, {"sparse_mode": 0, "pre_tockens": 20, "next_tockens": 150}),
    ],
)
def test_lengths_that_cross_the_kernels_blocks(queries, keys, width, options):
    """Three heads share a key head, so a query's rows straddle panels and items. Every operand is strided."""
    shapes = (1, 3, queries, width), (1, 1, keys, width), (1, 1, keys, width + 7), (1, 3, queries, keys), (3,)
    tensors = leaves_of(*(torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2] for shape in shapes))
    options = {"atten_mask": (torch.rand(keys, queries) < 0.5).T, "scale": width**-0.5} | options
    doubles = wide(*tensors)
    results = attention(*tensors[:3], 3, "BNSD", pse=tensors[3], sink=tensors[4], **options)
    assert_right(results, tensors, expected(*doubles, **options), doubles)


def test_gradients_of_overlapping_views(attention_route):
    """Their last stride is 1, but not once they are widened."""
    views, found = [t.as_strided(t.shape, (1, 1, 1, 1)) for t in bnsd(5, 7, torch.bfloat16)], []
    for given in (views, [t.contiguous() for t in views]):
        tensors = [t.detach().requires_grad_() for t in given]
        found.append(gradients(attention(*tensors, 4, "BNSD")[:1], tensors))
    assert_same_bits(*found)


@pytest.mark.parametrize("queries", [1, 20])
def test_nan_reaches_only_the_rows_that_see_it(queries, attention_route):
    query, key, value = bnsd(queries, 9)
    key[0, :, 3], mask = torch.nan, torch.zeros(2, 4, queries, 9, dtype=torch.bool)
    mask[0, :2, :, 3] = True
    spoiled = attention(query, key, value, 4, "BNSD", atten_mask=mask)[0].isnan()
    assert spoiled[0, 2:].all() and not spoiled[0, :2].any() and not spoiled[1].any()


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    tensors, found = bnsd(200, 200, torch.bfloat16), []
    for threads in (1, 3):
        set_threads(threads)
        found.append(attention(*tensors, 4, "BNSD", **CAUSAL)[:3])
    assert_same_bits(*found)


@pytest.mark.parametrize("options", [{}, {"keep_prob": 0.7}], ids=len)
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_the_explicit_gradient_is_autograds(options, softmax_layout):
    shapes = (9, 4, 8), (8, 2, 8), (8, 2, 8), (2, 4, 1, 5)
    tensors = leaves_of(*(torch.randn(shape).bfloat16() for shape in shapes), torch.randn(4))
    options = options | {"actual_seq_qlen": [2, 8], "actual_seq_kvlen": [3, 8], "softmax_layout": softmax_layout}
    options |= {"pse": tensors[3], "sink": tensors[4]}
    out, largest, total, _, seed, offset, numels = attention(*tensors[:3], 4, "TND", scale=0.3, **options)
    options |= {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "scale_value": 0.3}
    found = attention_grad(
        *tensors[:3], *upstream_for([out]), 4, "TND", seed=seed, offset=offset, numels=numels, **options
    )
    assert_same_bits(found, gradients([out], tensors))
    assert not out[8].any() and not found[0][8].any()


def test_a_ring_of_explicit_gradients_adds_up():
    """Each step has some of the keys, and the statistics of all."""
    query, key, value = tensors = leaves_of(*bnsd(5, 8))
    out, largest, total, *_ = attention(*tensors, 4, "BNSD")
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
    first, second = (
        attention_grad(query, *halves, *upstream_for([out]), 4, "BNSD", **saved)
        for halves in zip(key.chunk(2, 2), value.chunk(2, 2), strict=True)
    )
    joined = [first[0] + second[0], *(torch.cat([first[index], second[index]], 2) for index in (1, 2))]
    assert_close(joined, gradients([out], tensors))


def test_the_gradients_of_absent_arguments():
    out, largest, total, *_ = attention(*(tensors := bnsd(5, 7, torch.bfloat16)), 4, "BNSD")
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
    *_, dpse, dsink = attention_grad(*tensors, out, 4, "BNSD", **saved)
    assert (dpse, dsink.shape, dsink.dtype) == (None, (0,), torch.float32)


def test_the_numbers_without_dropout():
    assert call(seed=5, offset=6)[4:] == (5, 6, 2 * 4 * 5 * 7)
    assert call(**packed([2, 6], [3, 5]))[6] == 4 * (2 * 3 + 4 * 2)
    assert call(**packed([2, 0], [3, 0]))[6] == 4 * (2 * 3 + -2 * -3)


def test_other_spellings_of_a_call():
    """`prefix` is read only in modes 5 and 6."""
    tensors, causal = bnsd(5, 7), CAUSAL | {"atten_mask": TRIANGLE[None, None]}
    assert_same_bits(
        attention(*tensors, 4, "bnsd", prefix=[0], **causal)[:3], attention(*tensors, 4, "BNSD", **CAUSAL)[:3]
    )


@pytest.mark.parametrize("options", [{}, CAUSAL], ids=["full", "causal"])
def test_dropout(options, attention_route):
    """With the identity for values, the output shows which probabilities a seed keeps."""
    query, key, value, pse, sink = tensors = leaves_of(*bnsd(14, 16), torch.randn(2, 4, 14, 16), torch.randn(4))
    options, doubles = options | {"scale": 0.3}, wide(*tensors)

    def dropping(value, **seeds):
        return attention(query, key, value, 4, "BNSD", pse=pse, sink=sink, keep_prob=0.75, **options, **seeds)

    results, identity = dropping(value), torch.eye(16).expand(2, 2, 16, 16)
    seed, offset, numels = results[4:]
    kept, seen = dropping(identity, seed=seed, offset=offset)[0] > 0, expected(query, key, identity, **options)[0] > 0
    assert numels == kept.numel() and abs(kept.sum() / seen.sum() - 0.75) < 4 * (0.75 * 0.25 / seen.sum()) ** 0.5
    assert_right(results, tensors, expected(*doubles, kept=kept / 0.75, **options), doubles)
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 1])
    for other in ({}, {"seed": seed, "offset": offset + 1}):
        assert not torch.equal(dropping(value, **other)[0], results[0])


@pytest.mark.slow
def test_dropout_follows_the_global_seed_and_survives_checkpointing():
    tensors, found = leaves_of(*bnsd(6, 6)), []

    def layer(*tensors):
        return attention(*tensors, 4, "BNSD", keep_prob=0.5)[0].sin()

    for function in (layer, partial(checkpoint, layer, use_reentrant=False)):
        torch.manual_seed(1)
        found.append([y := function(*tensors), *gradients([y], tensors)])
    assert_same_bits(*found)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 0, 8)])
def test_no_tokens(shape):
    tensors = leaves_of(*torch.randn(3, *shape))
    out, largest, *_ = attention(*tensors, 2, "BNSD")
    assert [t.shape for t in (out, largest, *gradients([out], tensors))] == [shape] * 5


@pytest.mark.parametrize(
    "options", [{}, CAUSAL, CAUSAL | {"sparse_mode": 4, "next_tockens": 5}], ids=["full", "causal", "band"]
)
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_memory_is_linear(options, name, monkeypatch, set_threads):
    set_threads(1)  # each thread has a buffer of fixed size
    monkeypatch.setenv("UNCANN_BACKEND", name)
    tensors = leaves_of(*torch.randn(3, 1, 1, 1500, 8), torch.ones(1))
    largest = largest_allocation(
        lambda: attention(*tensors[:3], 1, "BNSD", sink=tensors[3], **options)[0].sum().backward()
    )
    assert 1500 * 8 * 4 <= largest < 1500 * 1500


def packed(queries, keys):
    q, k = torch.ones(6, 4, 8), torch.ones(6, 2, 8)
    return {
        "query": q,
        "key": k,
        "value": k,
        "input_layout": "TND",
        "actual_seq_qlen": queries,
        "actual_seq_kvlen": keys,
    }


def call(**changes):
    query, key, value = bnsd(5, 7)
    return attention(**{"query": query, "key": key, "value": value, "head_num": 4, "input_layout": "BNSD"} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_layout": "NTD"}, "input_layout must be BSH, SBH, BSND, BNSD or TND, got 'NTD'"),
        ({"input_layout": "BSH"}, "query dim must be 3"),
        ({"softmax_layout": "TND"}, "softmax_layout must be '', got 'TND'"),
        ({"sparse_mode": 9}, "sparse_mode must be from 0 to 8"),
        ({"inner_precise": 4}, "inner_precise must be from 0 to 3"),
        ({"keep_prob": 0.0}, "keep_prob must be above 0"),
        ({"padding_mask": torch.ones(1)}, "padding_mask must be None"),
        ({"query": torch.ones(2, 4, 5, 8).double()}, "query dtype must be FLOAT16, BFLOAT16 or FLOAT32"),
        ({"value": torch.ones(2, 2, 7, 8).half()}, "value dtype must be FLOAT32, got FLOAT16"),
        ({"head_num": 0}, "head_num must be positive"),
        ({"head_num": 2}, "head_num must be the number of heads in query, 4, got 2"),
        ({"key": torch.ones(1, 2, 7, 8)}, "key must have the batch and head size of query"),
        ({"key": torch.ones(2, 3, 7, 8)}, "key must have a number of heads that divides head_num, 4, got 3"),
        ({"key": torch.ones(2, 0, 7, 8)}, "key must have heads that are not empty"),
        ({"value": torch.ones(2, 2, 6, 8)}, "value must have the batch, heads and tokens of key"),
        (packed(None, None) | {"input_layout": "BSH", "head_num": 3}, "divides into 3 heads, got 8"),
        ({"atten_mask": torch.ones(5, 7)}, "atten_mask dtype must be BOOL or UINT8, got FLOAT32"),
        ({"atten_mask": torch.ones(2, 4, 1, 7).bool()}, "or [2, 4, 5, 7], got [2, 4, 1, 7]"),
        ({"atten_mask": TRIANGLE}, "atten_mask shape must be [5, 7]"),
        ({"atten_mask": TRIANGLE[:5, :7], "sparse_mode": 2}, "atten_mask shape must be [2048, 2048]"),
        ({"atten_mask": TRIANGLE.T, "sparse_mode": 3}, "atten_mask must be true just above its diagonal"),
        ({"pse": torch.ones(2, 1, 5, 7)}, "pse shape must be [2, 4, 5, 7], [2, 4, 1, 7], [1, 4, 5, 7] or"),
        ({"pse": torch.ones(2, 4, 5, 7).half()}, "pse dtype must be FLOAT32, got FLOAT16"),
        ({"sink": torch.ones(2)}, "sink shape must be [4], got [2]"),
        ({"sink": torch.ones(4).half()}, "sink dtype must be FLOAT32, got FLOAT16"),
        ({"actual_seq_qlen": [5]}, "actual_seq_qlen must be None unless the layout is TND"),
        (packed([6], None), "actual_seq_kvlen must list the cumulative lengths"),
        (packed([2, 6], [6]), "actual_seq_kvlen must be as long as actual_seq_qlen, 2, got 1"),
        (packed([4, 2], [3, 6]), "actual_seq_qlen must be running totals of at most 6 tokens, got [4, 2]"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(Refusal, match=re.escape(message)) as caught:
        call(**changes)
    assert caught.value.status == 161002


@pytest.mark.usefixtures("c_memory")
@pytest.mark.parametrize(
    ("name", "changes", "status", "message"),
    [
        ("Score", {"keep_prob": 0.5}, 161001, "dropMaskOptional must be a tensor with keepProb below 1"),
        ("Score", {"input_layout": "TND"}, 161002, "inputLayout must be BSH, SBH, BSND or BNSD, got 'TND'"),
        ("VarLenScore", {}, 161002, "inputLayout must be TND, got 'BNSD'"),
        ("ScoreV4", {"softmax_layout": "TND"}, 161002, "softmaxOutLayout must be '' or 'same_as_input'"),
    ],
)
def test_what_only_c_refuses(name, changes, status, message):
    form = next(form for form in FlashAttentionScore.forms if form.name == f"aclnnFlashAttention{name}")
    tensors = dict(zip(("query", "key", "value"), bnsd(5, 7), strict=True))
    outputs = {role: torch.ones(2, 4, 5, 8) for role in ("attention_out", "softmax_max", "softmax_sum")}
    sample = Sample(tensors | outputs | {"heads": 4, "input_layout": "BNSD"} | changes)
    found = forms.in_c(form, forms.arguments_for(form, sample))
    assert found[0] == status and message in found[1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dy": None}, Refusal, "dy must be a tensor"),
        ({"softmax_max": None}, Refusal, "softmax_max must be a tensor, from the forward pass"),
        ({"softmax_sum": torch.ones(2, 4, 5, 1)}, Refusal, "softmax_sum shape must be [2, 4, 5, 8]"),
        ({"softmax_sum": torch.ones(2, 4, 5, 8).half()}, Refusal, "softmax_sum dtype must be FLOAT32"),
        ({"attention_in": torch.ones(2, 4, 6, 8)}, Refusal, "attention_in shape must be [2, 4, 5, 8]"),
        ({"keep_prob": 0.5}, Refusal, "seed must be the one that the forward pass returned"),
    ],
)
def test_the_gradients_refusals(changes, error, message):
    saved = dict.fromkeys(("dy", "softmax_max", "softmax_sum", "attention_in"), torch.ones(2, 4, 5, 8))
    with pytest.raises(error, match=re.escape(message)):
        attention_grad(*bnsd(5, 7), head_num=4, input_layout="BNSD", **saved | changes)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_compiled_dropout_draws_anew_and_its_gradient_sees_the_same_mask():
    def layer(q, k, v):
        return attention(q.sin(), k, v, 4, "BNSD", keep_prob=0.5)[0] * 2

    tensors, found = leaves_of(*bnsd(6, 6)), []
    for function in (layer, torch.compile(layer, backend="aot_eager")):
        torch.manual_seed(1)
        found.append([[y := function(*tensors), *gradients([y], tensors)] for _ in range(2)])
    assert_same_bits(*found)
    assert not torch.equal(found[1][0][0], found[1][1][0])


@pytest.mark.slow
@pytest.mark.ci
def test_opcheck():
    arguments = packed([2, 6], [3, 6]) | CAUSAL | {"head_num": 4}
    arguments |= {name: torch.randn_like(arguments[name]).requires_grad_() for name in ("query", "key", "value")}
    arguments |= {"pse": torch.randn(2, 4, 4, 3, requires_grad=True), "sink": torch.randn(4, requires_grad=True)}
    torch.library.opcheck(attention.default, (), arguments)


@pytest.mark.slow
def test_one_graph_trains_every_length():
    def causal(q, k, v, mask):
        return attention(q, k, v, 4, "BNSD", scale=0.3, atten_mask=mask, sparse_mode=3)[::6]

    compiled = torch.compile(causal, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, keys in ((5, 7), (9, 12)):
        tensors = leaves_of(*bnsd(queries, keys))
        with torch.compiler.set_stance("default" if queries == 5 else "fail_on_recompile"):
            results = [function(*tensors, TRIANGLE) for function in (compiled, causal)]
        assert_same_bits(*([y, *gradients([y], tensors)] for y, _ in results))
        assert results[0][1] == results[1][1] == 2 * 4 * queries * keys

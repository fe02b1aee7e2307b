"""`npu_fusion_attention` against the whole score matrix in float64."""

import re
from itertools import pairwise

import pytest
import torch

import uncann.ascend.operators.attention  # noqa: F401
from tests.mhc.oracle import gradients, leaves_of, upstream_for, wide
from uncann.ascend.operators import attention_tiles
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

attention = torch.ops.npu.npu_fusion_attention
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
CAUSAL = {"atten_mask": TRIANGLE, "sparse_mode": 3}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention_tiles, "_ROWS", 4)
    monkeypatch.setattr(attention_tiles, "_CPU_SCORES", 64)


def expected(q, k, v, *, atten_mask=None, scale=1.0, sparse_mode=0, pre_tockens=2**31, next_tockens=2**31):
    """The output and the two statistics, from and to BNSD."""
    k, v = (t[:, torch.arange(q.shape[1]) // (q.shape[1] // t.shape[1])] for t in (k, v))
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    i = i + (k.shape[2] - q.shape[2]) * (sparse_mode in (3, 4))
    scores = scale * q @ k.mT
    if atten_mask is not None:
        outside = (j < i - pre_tockens) | (j > i + next_tockens)
        hidden = [lambda: atten_mask.bool() | outside, atten_mask.bool, lambda: j > i, lambda: j > i, lambda: outside]
        scores = scores.masked_fill(hidden[sparse_mode](), -torch.inf)
    largest = torch.nn.functional.pad(scores, (0, 1), value=torch.finfo().min).amax(-1, keepdim=True).detach()
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    return weights @ v / torch.where(total > 0, total, 1), *(t.expand(-1, -1, -1, 8) for t in (largest, total))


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
def test_masks_and_modes(queries, keys, mask, options, small_tiles):
    if isinstance(mask, tuple):
        mask = (torch.rand(*mask, queries, keys) < 0.4).to(torch.uint8 if mask else torch.bool)
    options = {"atten_mask": TRIANGLE if isinstance(mask, str) else mask, "scale": 0.3} | options
    tensors = leaves_of(*bnsd(queries, keys))
    doubles = wide(*tensors)
    assert_right(attention(*tensors, 4, "BNSD", **options), tensors, expected(*doubles, **options), doubles)


LAYOUTS = {
    "BNSD": lambda t: t.mT.contiguous().mT,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "value_width"), [(torch.float32, 8), (torch.bfloat16, 8), (torch.float16, 4)])
def test_layouts_and_dtypes(layout, dtype, value_width):
    tensors = leaves_of(*bnsd(7, 7, dtype, value_width))
    doubles = wide(*tensors)
    results = attention(*map(LAYOUTS[layout], tensors), 4, layout, scale=0.3, **CAUSAL)
    out, *statistics = expected(*doubles, scale=0.3, **CAUSAL)
    assert (results[0].dtype, results[3].shape, results[4:]) == (dtype, (0,), (0, 0, 0))
    assert_right(results, tensors, [LAYOUTS[layout](out), *statistics], doubles, 1e-5 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize("masking", ["none", "causal", "whole"])
def test_packed_sequences(softmax_layout, masking, small_tiles):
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


def test_causal_attention_has_the_bits_of_pytorchs_own():
    tensors = bnsd(40, 40, torch.bfloat16)
    own = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, scale=0.3, enable_gqa=True)
    assert_same_bits(attention(*tensors, 4, "BNSD", scale=0.3, **CAUSAL)[0], own)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 0, 8)])
def test_no_tokens(shape):
    tensors = leaves_of(*torch.randn(3, *shape))
    out, largest, *_ = attention(*tensors, 2, "BNSD")
    assert [t.shape for t in (out, largest, *gradients([out], tensors))] == [shape] * 5


@pytest.mark.parametrize(
    "options", [{}, CAUSAL, CAUSAL | {"sparse_mode": 4, "next_tockens": 5}], ids=["full", "causal", "band"]
)
def test_memory_is_linear(options):
    tensors = leaves_of(*torch.randn(3, 1, 1, 1500, 8))
    with torch.profiler.profile(profile_memory=True) as profile:
        attention(*tensors, 1, "BNSD", **options)[0].sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 1500 * 8 * 4 < largest < 1500 * 1500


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
        ({"actual_seq_qlen": [5]}, "actual_seq_qlen must be None unless the layout is TND"),
        (packed([6], None), "actual_seq_kvlen must list the cumulative lengths"),
        (packed([2, 6], [6]), "actual_seq_kvlen must be as long as actual_seq_qlen, 2, got 1"),
        (packed([4, 2], [3, 6]), "actual_seq_qlen must be running totals of at most 6 tokens, got [4, 2]"),
        (packed([3, 6], [3, 7]), "actual_seq_kvlen must be running totals of at most 6 tokens"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(Refusal, match=re.escape(message)) as caught:
        call(**changes)
    assert caught.value.status == 161002


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pse", torch.ones(2, 4, 5, 7)),
        ("sink", torch.ones(4)),
        ("dropout_mask", torch.ones(1)),
        ("prefix", [1, 1]),
        ("keep_prob", 0.9),
        ("sparse_mode", 5),
    ],
)
def test_what_is_missing_is_named(name, value):
    with pytest.raises(NotImplementedError, match=name):
        call(**{name: value})


def test_opcheck():
    arguments = packed([2, 6], [3, 6]) | CAUSAL | {"head_num": 4}
    arguments |= {name: torch.randn_like(arguments[name]).requires_grad_() for name in ("query", "key", "value")}
    torch.library.opcheck(attention.default, (), arguments)


def test_one_graph_trains_every_length():
    def causal(q, k, v, mask):
        return attention(q, k, v, 4, "BNSD", scale=0.3, atten_mask=mask, sparse_mode=3)[0]

    compiled = torch.compile(causal, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, keys in ((5, 7), (9, 12)):
        tensors = leaves_of(*bnsd(queries, keys))
        with torch.compiler.set_stance("default" if queries == 5 else "fail_on_recompile"):
            results = [function(*tensors, TRIANGLE) for function in (compiled, causal)]
        assert_same_bits(*([y, *gradients([y], tensors)] for y in results))

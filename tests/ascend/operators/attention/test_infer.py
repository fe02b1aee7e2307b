"""`npu_fused_infer_attention_score` against each sequence's whole score matrix in float64."""

import re
from itertools import accumulate

import pytest
import torch

from tests.ascend import forms
from tests.ascend.operators.attention.oracle import CAUSAL, LAYOUTS, TRIANGLE, expected, largest_allocation
from uncann.ascend.contract import Sample
from uncann.ascend.operators.attention.infer import FusedInferAttentionScore
from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close, assert_same_bits

infer = torch.ops.npu.npu_fused_infer_attention_score
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
QUERIES, KEYS, BLOCK = [1, 9, 0, 3, 2], [150, 9, 4, 2, 0], 6


def arranged(parts, layout):
    """From `[N, S, D]` for each sequence. What lies past a sequence's end is NaN, and must not be read."""
    tokens_first = [part.transpose(0, 1) for part in parts]
    if layout == "TND":
        return torch.cat(tokens_first)
    return LAYOUTS[layout](torch.nn.utils.rnn.pad_sequence(tokens_first, True, torch.nan).transpose(1, 2))


def paged(parts, table, layout):
    cache = parts[0].new_full((40, 2, BLOCK, parts[0].shape[2]), torch.nan)
    for sequence, part in enumerate(parts):
        for token in range(part.shape[1]):
            cache[table[sequence, token // BLOCK], :, token % BLOCK] = part[:, token]
    return LAYOUTS[layout](cache).contiguous()


def block_table():
    table, blocks = torch.full((len(KEYS), 27), -1, dtype=torch.int32), iter(torch.randperm(40))
    for sequence, keys in enumerate(KEYS):
        for page in range(-(-keys // BLOCK)):
            table[sequence, page] = next(blocks)
    return table


@pytest.mark.parametrize(
    ("layout", "cache"),
    [
        *((layout, None) for layout in ("BSH", "BSND", "BNSD", "TND")),
        *((layout, "BSH") for layout in ("BSH", "BNSD", "TND")),
        ("BSND", "BNSD"),
        ("BNSD", "BNSD"),
        ("TND", "BNSD"),
    ],
)
@pytest.mark.parametrize(
    ("masking", "dtype"),
    [("none", torch.float16), ("causal", torch.bfloat16), ("band", torch.float32), ("whole", torch.float32)],
)
def test_ragged_batches(layout, cache, masking, dtype, attention_route):
    sizes = (QUERIES, 4, 8), (KEYS, 2, 8), (KEYS, 2, 4)
    parts = [[torch.randn(heads, n, width).to(dtype) for n in lengths] for lengths, heads, width in sizes]
    whole, window = torch.rand(5, 1, 9, 150) < 0.3, {"pre_tockens": 5, "next_tockens": 1}
    options = {
        "none": {},
        "causal": CAUSAL | {"atten_mask": TRIANGLE.view(torch.int8)},
        "band": CAUSAL | {"sparse_mode": 4} | window,
        "whole": {"atten_mask": whole},
    }[masking]
    given = {name.replace("tockens", "tokens"): value for name, value in options.items()} | HEADS
    given["actual_seq_lengths"] = list(accumulate(QUERIES)) if layout == "TND" else QUERIES
    given["actual_seq_lengths_kv"] = list(accumulate(KEYS)) if layout == "TND" and not cache else KEYS
    if cache:
        given |= {"block_table": block_table(), "block_size": BLOCK}
    key, value = (paged(own, given["block_table"], cache) if cache else arranged(own, layout) for own in parts[1:])
    out, lse = infer(
        arranged(parts[0], layout), key, value, input_layout=layout, scale=0.3, softmax_lse_flag=True, **given
    )

    outs, lses = [], []
    for index, (q, k, v) in enumerate(zip(*parts, strict=True)):
        own = {"atten_mask": whole[index, :, : q.shape[1], : k.shape[1]]} if masking == "whole" else options
        exact, largest, total = expected(*(t[None].double() for t in (q, k, v)), scale=0.3, **own)
        outs.append(exact[0])
        lses.append((largest + total.log())[0, ..., :1])
    assert out.dtype == dtype
    assert_close(out, [arranged(outs, layout).nan_to_num()])
    exact = arranged(lses, "TND" if layout == "TND" else "BNSD").float()
    torch.testing.assert_close(lse, exact.masked_fill(~exact.isfinite(), torch.inf), rtol=1e-5, atol=1e-5)


def test_the_defaults():
    """One head in BSH, with a scale of 1 and no log-sum-exp."""
    q, k, v = torch.randn(3, 2, 5, 8).half()
    out, lse = infer(q, k, v)
    assert_close(out, [expected(*(t[:, None].double() for t in (q, k, v)))[0][:, 0]])
    assert_same_bits([lse, infer(q, k, v, sparse_mode=5)[0]], [torch.zeros(0), out])


def decoding(**changes):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(shape, generator=generator) for shape in ((2, 4, 8), (5, 4, 16), (5, 4, 16)))
    arguments = {"query": query, "key": key, "value": value, "input_layout": "TND", "block_size": 4} | HEADS
    arguments |= {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": [6, 3]}
    return arguments | {"block_table": torch.tensor([[4, 0], [2, 99]], dtype=torch.int32)} | changes


@pytest.mark.parametrize("flag", [False, True])
def test_the_forms_for_graph_capture(flag):
    arguments = decoding(softmax_lse_flag=flag)
    workspace = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(**arguments)
    out = [torch.empty(8, 4, 2).permute(2, 1, 0), torch.empty(2, 4, 1) if flag else torch.ones(1).half()]
    results = infer.out(**arguments, workspace=workspace, out=out)
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert_same_bits(out, [infer(**arguments)[0], infer(**arguments)[1] if flag else torch.ones(1).half()])
    assert (workspace.shape, workspace.dtype) == ((0,), arguments["query"].dtype)
    for wrong, message in [(out[:1], "out must hold two tensors"), ([out[0][:1], out[1]], r"out\[0\] shape must be")]:
        with pytest.raises(Refusal, match=message):
            infer.out(**arguments, out=wrong)


def test_the_output_may_be_the_query():
    arguments = decoding()
    exact = infer(**arguments)[0]
    assert_same_bits(infer.out(**arguments, out=[arguments["query"], torch.empty(1)])[0], exact)


def bnsd(queries, keys=6):
    return torch.randn(2, 4, queries, 8), *torch.randn(2, 2, 2, keys, 8)


def assert_attends(tensors, masked=None, **options):
    """`masked` is `[B or 1, 1, Sq, Skv]`."""
    exact = expected(*(t.double() for t in tensors), atten_mask=masked)
    assert_close(infer(*tensors, input_layout="BNSD", **HEADS, **options)[0], exact[:1])


@pytest.mark.parametrize("shape", [(2, 3, 6), (1, 3, 6), (2, 1, 8, 32), (1, 4, 7), (5, 9), (2, 4, 3, 6)], ids=str)
def test_the_shapes_of_a_whole_mask(shape, attention_route):
    mask = torch.rand(shape) < 0.4
    assert_attends(bnsd(3), (mask[:, None] if mask.ndim == 3 else mask)[..., :3, :6], atten_mask=mask)


@pytest.mark.parametrize("mask", [TRIANGLE[None], TRIANGLE[None, None]], ids=["rank 3", "rank 4"])
def test_the_shapes_of_the_triangle(mask):
    assert_attends(bnsd(3), TRIANGLE[3:6, :6], atten_mask=mask, sparse_mode=3)


@pytest.mark.parametrize("lengths", [[2], [2, 2, 99]], ids=len)
def test_one_length_is_shared_and_further_ones_are_not_read(lengths):
    query, key, value = bnsd(3)
    given = {"actual_seq_lengths": lengths, "actual_seq_lengths_kv": lengths}
    out = infer(query, key, value, input_layout="BNSD", **HEADS, **given)[0]
    assert_close(out[:, :, :2], expected(*(t[:, :, :2].double() for t in (query, key, value)))[:1])
    assert not out[:, :, 2].any()


def test_one_query_on_the_950():
    assert_attends(bnsd(1), TRIANGLE[:1, :6], atten_mask=torch.zeros(1, 1, 6).bool(), next_tokens=0)
    assert_attends(bnsd(1), actual_seq_lengths=[6, 6])


def test_one_query_on_the_910b(monkeypatch, attention_route):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    mask = torch.tensor([[0, 1, 0, 0, 1, 0, 0], [1, 0, 0, 1, 0, 0, 0]]).bool()
    assert_attends(bnsd(1), atten_mask=torch.zeros(2, 1, 1, 6).bool(), next_tokens=0, actual_seq_lengths=[0, 0])
    assert_attends(bnsd(1), atten_mask=TRIANGLE, sparse_mode=2)
    assert_attends(bnsd(1), mask[:, None, None, :6], atten_mask=mask, sparse_mode=3)
    with pytest.raises(Refusal, match="key dim must be 3"):
        infer(**decoding(input_layout="BSH", key=torch.ones(5, 2, 4, 8)))


@pytest.mark.parametrize(("chip", "first"), [("Ascend910B", 2), ("Ascend950", 0)])
def test_the_910bs_sliding_window(chip, first, monkeypatch, attention_route):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    tensors = bnsd(1)
    paging = {"block_table": torch.tensor([[0], [1]]).int(), "block_size": 6, "actual_seq_lengths_kv": [6, 3]}
    out = infer(*map(LAYOUTS["BSH"], tensors), pre_tokens=4, **HEADS, **paging)[0]
    masked = torch.stack([torch.arange(6) < first, torch.arange(6) >= 3])[:, None, None]
    assert_close(out, [LAYOUTS["BSH"](expected(*(t.double() for t in tensors), atten_mask=masked)[0])])


@pytest.mark.parametrize(
    "layout", ["NSD", "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "BSH_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"]
)
def test_other_layouts(layout, attention_route):
    arrange = LAYOUTS | {"NBSD": lambda t: t.transpose(0, 1), "NSD": lambda t: t[0]}
    arrange |= {"TND": lambda t: t.transpose(1, 2).flatten(0, 1), "NTD": lambda t: t.transpose(0, 1).flatten(1, 2)}
    tensors, own, lengths = bnsd(3), layout.partition("_")[0], {}
    if "T" in layout:
        lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [6, 12]}
    out, lse = infer(*map(arrange[own], tensors), input_layout=layout, softmax_lse_flag=True, **HEADS, **lengths)
    exact, largest, total = expected(*(t.double() for t in tensors))
    rows = (largest + total.log())[: 1 if layout == "NSD" else 2, ..., :1]
    assert_close([out, lse], [arrange[layout.rpartition("_")[2]](exact), arrange["TND"](rows) if lengths else rows])


@pytest.mark.usefixtures("c_memory")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": []}, "key must hold at least one tensor"),
        ({"value": [torch.ones(1, 3, 8)]}, "value must hold as many tensors as key, 2, got 1"),
        ({"value": [torch.ones(1, 3, 8)] * 2}, "value[1] shape must be [1, 2, 8], got [1, 3, 8]"),
        ({"key_lengths": [3]}, "actualSeqLengthsKvOptional must be at most the lengths of the tensors in key, [3, 2]"),
        ({"input_layout": "TND"}, "key must hold one tensor"),
    ],
)
def test_the_lists_that_c_refuses(changes, message):
    form, cache = FusedInferAttentionScore.forms[-1], [torch.ones(1, 3, 8), torch.ones(1, 2, 8)]
    tensors = {"query": torch.ones(2, 1, 8), "key": cache, "value": cache, "attention_out": torch.ones(2, 1, 8)}
    status, found, _ = forms.in_c(form, forms.arguments_for(form, Sample(tensors | changes, heads=1)))
    assert status == 161002 and message in found


@pytest.mark.slow
def test_a_compiled_call_fills_out():
    arguments, out = decoding(softmax_lse_flag=True), [torch.zeros(2, 4, 8), torch.zeros(2, 4, 1)]
    results = torch.compile(lambda: infer.out(**arguments, out=out), backend="aot_eager", fullgraph=True)()
    assert_same_bits([*out, *results], infer(**arguments) * 2)


@pytest.mark.slow
@pytest.mark.ci
def test_opcheck():
    torch.library.opcheck(infer.default, (), decoding(softmax_lse_flag=True))
    outputs = {"attention_out": torch.zeros(2, 4, 8), "softmax_lse": torch.zeros(1)}
    torch.library.opcheck(torch.ops.npu._npu_fused_infer_attention_score_into.default, (), decoding(**outputs))


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_memory_is_linear(name, monkeypatch, set_threads):
    set_threads(1)  # each thread has a buffer of fixed size
    monkeypatch.setenv("UNCANN_BACKEND", name)
    query, cache, table = torch.randn(1, 1000, 8), torch.randn(10, 100, 8), torch.arange(10).int()[None]
    paging = {"block_table": table, "block_size": 100, "actual_seq_lengths_kv": [1000]}
    assert 1000 * 8 * 4 <= largest_allocation(lambda: infer(query, cache, cache, **paging, **CAUSAL)) < 1000 * 1000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_table": torch.tensor([[4, 5], [2, 0]]).int()}, "block_table must be from 0 to 4, got 5 at [0, 1]"),
        ({"block_table": torch.tensor([[4, 0], [-1, 0]]).int()}, "block_table must be from 0 to 4, got -1 at [1, 0]"),
        ({"block_table": torch.zeros(2, 2).long()}, "block_table dtype must be INT32, got INT64"),
        ({"block_table": torch.zeros(2).int()}, "block_table dim must be 2"),
        ({"block_table": torch.zeros(1, 2).int()}, "block_table must have a row for each of 2 sequences, got 1"),
        ({"block_size": 0}, "block_size must be positive, and the number of tokens in a block of key, 4, got 0"),
        ({"actual_seq_lengths_kv": None}, "actual_seq_lengths_kv must list the lengths for a paged cache"),
        ({"actual_seq_lengths_kv": [9, 3]}, "actual_seq_lengths_kv must list 2 lengths from 0 to 8, got [9, 3]"),
        ({"actual_seq_lengths_kv": [6]}, "actual_seq_lengths_kv must list 2 lengths"),
        ({"actual_seq_lengths": None}, "actual_seq_lengths must list the cumulative lengths for TND"),
        ({"actual_seq_lengths": [1, 3]}, "actual_seq_lengths must be running totals of at most 2 tokens"),
        ({"num_heads": 2}, "num_heads must be the number of heads in query, 4, got 2"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be the number of heads in key, 2, got 0"),
        ({"value": torch.ones(4, 4, 16)}, "value must have the batch, heads and tokens of key"),
        (dict.fromkeys(("key", "value"), torch.ones(5, 2, 4, 9)), "key must have the head size of query, 8, got 9"),
        ({"input_layout": "SBH"}, "input_layout must be BSH, BSND"),
        ({"atten_mask": TRIANGLE, "sparse_mode": 5}, "sparse_mode must be from 0 to 4 with a mask, got 5"),
        ({"atten_mask": torch.zeros(2, 6).bool()}, "or [1, 6 or more], got [2, 6]"),
        ({"atten_mask": torch.zeros(3, 1, 6).bool()}, "got [3, 1, 6]"),
        ({"atten_mask": torch.zeros(1, 5).bool()}, "atten_mask shape must be [2 or 1, 1, 1 or more, 6 or more]"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(Refusal, match=re.escape(message)) as caught:
        infer(**decoding(**changes))
    assert caught.value.status == 161002


def test_what_is_missing_is_named():
    with pytest.raises(NotImplementedError, match="key_rope_antiquant_scale"):
        infer(**decoding(key_rope_antiquant_scale=torch.ones(1)))

"""What `npu_fusion_attention` and its gradient refuse. Only shapes, dtypes and options are read."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from uncann.ascend.rules import FLOATS, refuse_missing
from uncann.ascend.rules.operands import Operands
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec

LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
"""Batch, sequence, heads (N), head size (D), H = N * D, and the tokens of all sequences (T)."""

TRIANGLE = (2048, 2048)
"""The mask that sparse modes 2 to 4 take, whatever the lengths."""

REPEATS = 8
"""Each of the softmax's statistics is stored this many times."""


class Sizes(NamedTuple):
    """Of a tensor in any layout. TND is one batch of T tokens."""

    batch: int
    heads: int
    tokens: int
    width: int


class Extent(NamedTuple):
    """Where one sequence's tokens lie."""

    first_query: int
    queries: int
    first_key: int
    keys: int


def _sizes(given: Operands, role: str, layout: str, *, heads: int = 0, width: int = 0) -> Sizes:
    """H is cut into `heads` heads, or else into heads of `width`."""
    size = dict(zip(layout.replace("T", "S"), given[role].shape, strict=True))
    if "H" in size:
        if size["H"] % (heads or width):
            cut = f"{heads} heads" if heads else f"heads of size {width}"
            raise given.refusal(role, f"must have a last dimension that divides into {cut}", size["H"])
        size["N"], size["D"] = (heads, size["H"] // heads) if heads else (size["H"] // width, width)
    sizes = Sizes(size.get("B", 1), size["N"], size["S"], size["D"])
    if sizes.heads == 0 or sizes.width == 0:
        raise given.refusal(role, "must have heads that are not empty", f"shape {list(given[role].shape)}")
    return sizes


def sizes(given: Operands, paged_layout: str = "") -> tuple[Sizes, Sizes, Sizes]:
    """Those of query, key and value. A paged cache has a layout of its own, and blocks for a batch."""
    layout, heads = given["input_layout"].upper(), given["head_num"]
    if heads < 1:
        raise given.refusal("head_num", "must be positive", heads)
    query = _sizes(given, "query", layout, heads=heads)
    key = _sizes(given, "key", paged_layout or layout, width=query.width)
    value = _sizes(given, "value", paged_layout or layout, heads=key.heads)
    if query.heads != heads:
        raise given.refusal("head_num", f"must be the number of heads in query, {query.heads}", heads)
    if paged_layout and key.width != query.width:
        raise given.refusal("key", f"must have the head size of query, {query.width}", key.width)
    if not paged_layout and (key.batch, key.width) != (query.batch, query.width):
        expected = f"must have the batch and head size of query, {query.batch} and {query.width}"
        raise given.refusal("key", expected, f"{key.batch} and {key.width}")
    if heads % key.heads:
        expected = f"must have a number of heads that divides {given.name('head_num')}, {heads}"
        raise given.refusal("key", expected, key.heads)
    if value[:3] != key[:3]:
        raise given.refusal("value", f"must have the batch, heads and tokens of key, {key[:3]}", value[:3])
    return query, key, value


def packed(given: Operands, role: str, tokens: int) -> list[tuple[int, int]]:
    """The first token and the length of each of TND's sequences. Trailing zeros are unused slots, of length 0."""
    if not given[role]:
        raise given.refusal(role, "must list the cumulative lengths for TND", given[role])
    ends = [0, *given[role]]
    while len(ends) > 2 and ends[-1] == 0:
        del ends[-1]
    if any(start > stop for start, stop in pairwise(ends)) or ends[-1] > tokens:
        raise given.refusal(role, f"must be running totals of at most {tokens} tokens", given[role])
    unused = [(ends[-1], 0)] * (len(given[role]) + 1 - len(ends))
    return [(start, stop - start) for start, stop in pairwise(ends)] + unused


def extents(given: Operands, query: Sizes, key: Sizes) -> list[Extent]:
    """Of each sequence."""
    if given["input_layout"].upper() != "TND":
        return [Extent(0, query.tokens, 0, key.tokens)] * query.batch
    roles = ("actual_seq_qlen", "actual_seq_kvlen")
    queries, keys = packed(given, roles[0], query.tokens), packed(given, roles[1], key.tokens)
    if len(queries) != len(keys):
        raise given.refusal(roles[1], f"must be as long as {given.name(roles[0])}, {len(queries)}", len(keys))
    while len(queries) > 1 and given[roles[0]][len(queries) - 1] == given[roles[1]][len(queries) - 1] == 0:
        del queries[-1], keys[-1]
    return [Extent(*own, *seen) for own, seen in zip(queries, keys, strict=True)]


def longest(sequences: Sequence[Extent]) -> tuple[int, int, int]:
    """The number of sequences, the most queries in one, and the most keys."""
    queries = functools.reduce(torch.sym_max, (extent.queries for extent in sequences), 0)
    return len(sequences), queries, functools.reduce(torch.sym_max, (extent.keys for extent in sequences), 0)


def check_operands(given: Operands, mask_dtypes: Sequence[torch.dtype]) -> None:
    given.require("query", "key", "value")
    given.check_option("sparse_mode", range(9))
    given.check_option("inner_precise", range(4))
    given.check_dtype(FLOATS, "query")
    given.check_dtype((given["query"].dtype,), "key", "value", "pse", "dy", "attention_in")
    given.check_dtype(mask_dtypes, "atten_mask")


def check_mode(operator: str, given: Operands) -> None:
    """Without a mask, attention is full in every mode."""
    if given["sparse_mode"] > 4 and given["atten_mask"] is not None:
        refuse_missing(operator, f"sparse_mode={given['sparse_mode']} with atten_mask")


def check_mask(given: Operands, batch: int, heads: int, *scores: int) -> None:
    if given["sparse_mode"] in (2, 3, 4):
        given.check_shape("atten_mask", TRIANGLE)
    elif given["sparse_mode"] in (0, 1):
        given.check_shape("atten_mask", scores, (1, 1, *scores), (batch, 1, *scores), (batch, heads, *scores))


def results(given: Operands, query: Sizes, value: Sizes) -> tuple[Spec, tuple[int, ...]]:
    """The output, and the leading shape of a statistic."""
    layout = given["input_layout"].upper()
    last = query.heads * value.width if "H" in layout else value.width
    rows = (query.tokens, query.heads) if layout == "TND" else query[:3]
    return Spec((*given["query"].shape[:-1], last), given["query"].dtype), rows


def _check_options(given: Operands) -> None:
    layout = given["input_layout"]
    if layout.upper() not in LAYOUTS:
        raise given.refusal("input_layout", f"must be {either(LAYOUTS)}", repr(layout))
    given.check_option("softmax_layout", ("", "TND") if layout.upper() == "TND" else ("",))
    if not 0 < given["keep_prob"] <= 1:
        raise given.refusal("keep_prob", "must be above 0 and at most 1", given["keep_prob"])
    if given["padding_mask"] is not None:
        raise given.refusal("padding_mask", "must be None, as the vendor does not support it", "a tensor")
    for role in ("actual_seq_qlen", "actual_seq_kvlen"):
        if given[role] and layout.upper() != "TND":
            raise given.refusal(role, "must be None unless the layout is TND", given[role])


def plan_fusion_attention(given: Operands) -> tuple[Spec, Spec]:
    """The output, and each of the two statistics."""
    check_operands(given, (torch.bool, torch.uint8))
    _check_options(given)
    layout = given["input_layout"].upper()
    given.check_rank((len(layout),), "query", "key", "value")
    query, key, value = sizes(given)
    heads, batch, queries, keys = query.heads, query.batch, query.tokens, key.tokens
    if layout == "TND":
        batch, queries, keys = longest(extents(given, query, key))
    check_mask(given, batch, heads, queries, keys)
    given.check_shape("pse", (batch, heads, queries, keys), (batch, heads, 1, keys), (1, heads, queries, keys))
    given.check_dtype((torch.float32,), "sink")
    given.check_shape("sink", (heads,))
    out, rows = results(given, query, value)
    return out, Spec((*rows, REPEATS), torch.float32)


def check_fusion_attention_grad(given: Operands, out: Spec, statistic: Spec) -> None:
    """What it checks beyond `plan_fusion_attention`, which described these results."""
    given.require("dy")
    given.require("softmax_max", "softmax_sum", "attention_in", why=", from the forward pass")
    given.check_dtype((statistic.dtype,), "softmax_max", "softmax_sum")
    given.check_shapes(dy=out.shape, attention_in=out.shape, softmax_max=statistic.shape, softmax_sum=statistic.shape)
    if given["keep_prob"] < 1 and given["seed"] == given["offset"] == 0:
        raise given.refusal("seed", "must be the one that the forward pass returned, with keep_prob below 1", 0)

"""What `npu_fusion_attention` refuses. Only shapes, dtypes and options are read."""

import functools
from itertools import pairwise
from typing import NamedTuple

import torch

from uncann.ascend.rules.mhc_operands import Operands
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


def sizes(given: Operands) -> tuple[Sizes, Sizes, Sizes]:
    """Those of query, key and value."""
    layout, heads = given["input_layout"].upper(), given["head_num"]
    if heads < 1:
        raise given.refusal("head_num", "must be positive", heads)
    query = _sizes(given, "query", layout, heads=heads)
    key = _sizes(given, "key", layout, width=query.width)
    value = _sizes(given, "value", layout, heads=key.heads)
    if query.heads != heads:
        raise given.refusal("head_num", f"must be the number of heads in query, {query.heads}", heads)
    if (key.batch, key.width) != (query.batch, query.width):
        expected = f"must have the batch and head size of query, {query.batch} and {query.width}"
        raise given.refusal("key", expected, f"{key.batch} and {key.width}")
    if heads % key.heads:
        raise given.refusal("key", f"must have a number of heads that divides head_num, {heads}", key.heads)
    if value[:3] != key[:3]:
        raise given.refusal("value", f"must have the batch, heads and tokens of key, {key[:3]}", value[:3])
    return query, key, value


def boundaries(given: Operands) -> tuple[list[int], list[int]]:
    """Where TND's sequences start and end, in query and in key. Trailing zeros are unused slots."""
    queries, keys = [0, *given["actual_seq_qlen"]], [0, *given["actual_seq_kvlen"]]
    while len(queries) > 2 and queries[-1] == 0 and keys[-1] == 0:
        del queries[-1], keys[-1]
    return queries, keys


def _check_lengths(given: Operands, query: Sizes, key: Sizes) -> tuple[int, int, int]:
    """Returns the number of sequences, and the longest one's queries and keys."""
    roles, packed = ("actual_seq_qlen", "actual_seq_kvlen"), given["input_layout"].upper() == "TND"
    for role in roles:
        if bool(given[role]) != packed:
            expected = "must list the cumulative lengths for TND" if packed else "must be None unless the layout is TND"
            raise given.refusal(role, expected, given[role])
    if not packed:
        return query.batch, query.tokens, key.tokens
    if len(given[roles[0]]) != len(given[roles[1]]):
        raise given.refusal(roles[1], f"must be as long as {roles[0]}, {len(given[roles[0]])}", len(given[roles[1]]))
    longest = []
    for role, ends, tokens in zip(roles, boundaries(given), (query.tokens, key.tokens), strict=True):
        lengths = [stop - start for start, stop in pairwise(ends)]
        if any(length < 0 for length in lengths) or ends[-1] > tokens:
            raise given.refusal(role, f"must be running totals of at most {tokens} tokens", given[role])
        longest.append(functools.reduce(torch.sym_max, lengths))
    return len(lengths), longest[0], longest[1]


def _check_options(given: Operands) -> None:
    layout = given["input_layout"]
    if layout.upper() not in LAYOUTS:
        raise given.refusal("input_layout", f"must be {either(LAYOUTS)}", repr(layout))
    given.check_choice("softmax_layout", ("", "TND") if layout.upper() == "TND" else ("",))
    given.check_choice("sparse_mode", range(9))
    given.check_choice("inner_precise", range(4))
    if not 0 < given["keep_prob"] <= 1:
        raise given.refusal("keep_prob", "must be above 0 and at most 1", given["keep_prob"])
    if given["padding_mask"] is not None:
        raise given.refusal("padding_mask", "must be None, as the vendor does not support it", "a tensor")


def fusion_attention(given: Operands) -> tuple[Spec, Spec]:
    """The output, and each of the two statistics."""
    given.require("query", "key", "value")
    _check_options(given)
    layout = given["input_layout"].upper()
    given.check_dtype((torch.float16, torch.bfloat16, torch.float32), "query")
    given.check_dtype((given["query"].dtype,), "key", "value")
    given.check_dtype((torch.bool, torch.uint8), "atten_mask")
    given.check_rank((len(layout),), "query", "key", "value")
    query, key, value = sizes(given)
    batch, *scores = _check_lengths(given, query, key)
    if given["sparse_mode"] in (2, 3, 4):
        given.check_shape("atten_mask", TRIANGLE)
    elif given["sparse_mode"] in (0, 1):
        given.check_shape("atten_mask", scores, (1, 1, *scores), (batch, 1, *scores), (batch, query.heads, *scores))
    last = query.heads * value.width if "H" in layout else value.width
    rows = (query.tokens, query.heads) if layout == "TND" else query[:3]
    return Spec((*given["query"].shape[:-1], last), given["query"].dtype), Spec((*rows, REPEATS), torch.float32)

"""What `npu_fused_infer_attention_score` refuses. Only shapes, dtypes and options are read."""

from collections.abc import Sequence

import torch

from uncann.ascend.rules import attention
from uncann.ascend.rules.attention import Extent, Sizes
from uncann.ascend.rules.operands import Operands
from uncann.runtime.definition import Spec

LAYOUTS = ("BSH", "BSND", "BNSD", "TND")

NAMES = {
    "head_num": "num_heads",
    "pre_tockens": "pre_tokens",
    "next_tockens": "next_tokens",
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
}
"""Its names for the roles of `npu_fusion_attention`."""


def cache_layout(given: Operands) -> str:
    """That of key and value. A paged cache has a block in place of each sequence."""
    if given["block_table"] is None:
        return given["input_layout"].upper()
    return "BSH" if len(given["key"].shape) == 3 else "BNSD"


def sizes(given: Operands) -> tuple[Sizes, Sizes, Sizes]:
    """Those of query, key and value."""
    query, key, value = attention.sizes(given, cache_layout(given) if given["block_table"] is not None else "")
    if (stated := given["num_key_value_heads"]) != key.heads and (stated, query.heads) != (0, key.heads):
        raise given.refusal("num_key_value_heads", f"must be the number of heads in key, {key.heads}", stated)
    return query, key, value


def _lengths(given: Operands, role: str, sequences: int, longest: int) -> Sequence[int]:
    """Of each sequence."""
    if not (lengths := given[role]):
        return [longest] * sequences
    if len(lengths) != sequences or any(not 0 <= length <= longest for length in lengths):
        raise given.refusal(role, f"must list {sequences} lengths from 0 to {longest}", lengths)
    return lengths


def extents(given: Operands, query: Sizes, key: Sizes) -> list[Extent]:
    table, packed = given["block_table"], given["input_layout"].upper() == "TND"
    if packed and table is None:
        return attention.extents(given, query, key)
    if packed:
        queries = attention.packed(given, "actual_seq_qlen", query.tokens)
    else:
        queries = [(0, length) for length in _lengths(given, "actual_seq_qlen", query.batch, query.tokens)]
    if table is not None and table.shape[0] != len(queries):
        raise given.refusal("block_table", f"must have a row for each of {len(queries)} sequences", table.shape[0])
    keys = _lengths(given, "actual_seq_kvlen", len(queries), key.tokens * (1 if table is None else table.shape[1]))
    return [Extent(*own, 0, length) for own, length in zip(queries, keys, strict=True)]


def _check_paging(given: Operands, layout: str) -> None:
    given.check_dtype((torch.int32,), "block_table")
    given.check_rank((2,), "block_table")
    given.check_rank((3, 4) if layout in ("BNSD", "TND") else (3,), "key")
    given.check_rank((len(given["key"].shape),), "value")
    block = given["key"].shape[-2]
    if given["block_size"] != block or block == 0:
        expected = f"must be positive, and the number of tokens in a block of key, {block}"
        raise given.refusal("block_size", expected, given["block_size"])
    if not given["actual_seq_kvlen"]:
        raise given.refusal("actual_seq_kvlen", "must list the lengths for a paged cache", given["actual_seq_kvlen"])


def plan_infer_attention(given: Operands) -> list[Spec]:
    """The output and the log-sum-exp."""
    attention.check_operands(given, (torch.bool, torch.int8, torch.uint8))
    layout, paged = given["input_layout"].upper(), given["block_table"] is not None
    given.check_rank((len(layout),), "query", *(() if paged else ("key", "value")))
    if paged:
        _check_paging(given, layout)
    query, key, value = sizes(given)
    sequences, queries, keys = attention.longest(extents(given, query, key))
    if layout != "TND":
        queries, keys = query.tokens, keys if paged else key.tokens
    if paged and given["atten_mask"] is not None and given["atten_mask"].shape:  # it may cover unused tokens too
        keys = torch.sym_max(keys, given["atten_mask"].shape[-1])
    attention.check_mask(given, sequences, query.heads, queries, keys)
    out, rows = attention.results(given, query, value)
    return [out, Spec((*rows, 1) if given["softmax_lse_flag"] else (1,), torch.float32)]

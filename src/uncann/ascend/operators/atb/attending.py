"""What ATB's attentions share: packed sequences, whose keys are packed too or lie in a paged cache."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Outputs, VendorOperator, like, normal
from uncann.ascend.contract.checks import check_block_table
from uncann.ascend.operators.attention.base import attend
from uncann.ascend.operators.attention.layouts import as_bnsd
from uncann.ascend.operators.attention.problem import Problem, Segment
from uncann.ascend.operators.cache import layouts

NAMES: dict[str, Any] = {"heads": "num_heads", "key_heads": "num_kv_heads", "scale": "scale_value", "namespace": "atb"}
"""The parameters that ATB's forms have for these roles."""

_WIDE_MASK = 2**22
"""The elements of a mask that are held as float32 at once."""


def _by_head(x: Tensor, heads: int) -> Tensor:
    """`x` as [T, N, D], from that shape, [T, N * D] or [B, S, N, D]."""
    return x.unflatten(1, (heads, -1)) if x.ndim == 2 else x.flatten(0, -3)


def _parts(segment: Segment, mask: Tensor | None) -> Iterator[tuple[Segment, Tensor | None]]:
    """Cut a sequence that has a mask, and so no band, into runs of queries, each with its rows of the mask."""
    if mask is None:
        yield segment, None
        return
    step = max(_WIDE_MASK // segment.keys, 1)
    for start in range(0, segment.queries, step):
        rows = mask[start : start + step]
        yield segment._replace(first_query=segment.first_query + start, queries=len(rows), low=-len(rows)), rows


class PackedAttention(VendorOperator):
    in_place: ClassVar = {"out": ("query",)}
    on_host = ("query_lengths", "key_lengths")

    query: Tensor
    key: Tensor
    heads: int
    key_heads: int
    scale: float

    def check_heads(self, given: Operands) -> None:
        """Check the counts of heads. A `key_heads` of 0 becomes what it stands for."""
        given.check_dtype(HALVES, "query")
        given.check_dtype((self.query.dtype,), "key", "value")
        given.check_dtype(layouts.INDICES, "query_lengths", "key_lengths")
        if self.heads < 1:
            raise given.refusal("heads", "must be 1 or more", self.heads)
        if self.key_heads < 0 or self.heads % (self.key_heads or 1):
            raise given.refusal(
                "key_heads", f"must be 0, or divide {given.name('heads')}, {self.heads}", self.key_heads
            )
        self.key_heads = self.key_heads or self.heads

    def sizes_of(self, given: Operands, role: str, heads: int) -> tuple[int, int]:
        """The number of packed tokens, and the size of a head."""
        given.check_rank((2, 4), role)
        shape = given[role].shape
        if (shape[1] % heads if len(shape) == 2 else shape[-2] != heads) or not shape[-1]:
            raise given.refusal(role, f"must have {heads} heads that are not empty", f"shape {list(shape)}")
        return (shape[0], shape[1] // heads) if len(shape) == 2 else (math.prod(shape[:-2]), shape[-1])

    def plan_out(self, given: Operands, tokens: int, width: int) -> Outputs:
        given.check_dtype((self.query.dtype,), "out")
        shapes = [(tokens, self.heads, width), (tokens, self.heads * width)]
        given.check_shape("out", *shapes, *([(*self.query.shape[:3], width)] if self.query.ndim == 4 else []))
        return {"out": like(given["out"])}

    def plan_paged(self, given: Operands, sequences: int | None = None) -> Outputs:
        """Plan attention over a paged cache.

        Without `sequences`, each token is a sequence. A form that has no `value` must have checked its width in `out`.
        """
        self.check_heads(given)
        tokens, width = self.sizes_of(given, "query", self.heads)
        value_width = self.sizes_of(given, "out", self.heads)[1]
        widths = {"key": width} | ({"value": value_width} if given.has("value") else {})
        found = layouts.fitting(given, {role: self.key_heads * size for role, size in widths.items()}, ("ND", "NZ"))
        given.check_rank((4,), *widths)
        self.layouts = [each for each in found if each == "NZ" or all(given[r].shape[3] == widths[r] for r in widths)]
        for role, size in () if self.layouts else widths.items():
            given.check_shape(role, (*self.key.shape[:2], self.key_heads, size))
        given.check_not_empty("key")
        given.check_dtype((torch.int32,), "block_table")
        given.check_rank((2,), "block_table")
        given.check_rank((1,), "query_lengths", "key_lengths")
        sequences = tokens if sequences is None else sequences
        for role in ("block_table", "key_lengths"):
            if given[role].shape[0] < sequences:
                expected = f"must have an entry for each of {sequences} sequences"
                raise given.refusal(role, expected, f"shape {list(given[role].shape)}")
        return self.plan_out(given, tokens, value_width)

    def check_triangle(self, given: Operands, *sides: int) -> None:
        """Check the shape of a compressed mask, which stands for a causal one of any size. Its values are not read."""
        given.check_dtype(HALVES, "mask")
        given.check_shape(
            "mask", *(shape for n in sides for shape in ((n, n), (1, n, n), (1, 1, n, n), (1, n // 16, n, 16)))
        )

    def starts(self, role: str, lengths: list[int], tokens: int) -> list[int]:
        """The first token of each packed sequence, whose `lengths` came in `role`."""
        if min(lengths, default=0) < 0 or sum(lengths) > tokens:
            raise self.given.refusal(role, f"must be 0 or more, and add up to at most the {tokens} tokens", lengths)
        return [0, *itertools.accumulate(lengths)][:-1]

    def paged_lengths(self, sequences: int) -> list[int]:
        """The number of keys in each sequence. These and the entries of the block table that they reach are checked."""
        given, table = self.given, self.given["block_table"]
        blocks, block_size = layouts.pages_of(self.key, layouts.chosen(self.layouts, self.key)).shape[:2]
        lengths, most = given["key_lengths"].tolist()[:sequences], table.shape[1] * block_size
        if not all(0 <= length <= most for length in lengths):
            raise given.refusal(
                "key_lengths", f"must be from 0 to the {most} tokens that the table has blocks for", lengths
            )
        check_block_table(given.name("block_table"), table, [-(-length // block_size) for length in lengths], blocks)
        return lengths

    def segments(self, queries: list[int], keys: list[int], *, is_causal: bool = False) -> list[Segment]:
        """A segment for each sequence. In a causal one, the last query sees the last key."""
        first_queries = self.starts("query_lengths", queries, len(_by_head(self.query, self.heads)))
        first_keys = [0] * len(keys)
        if not self.given.has("block_table"):
            first_keys = self.starts("query_lengths", keys, len(_by_head(self.key, self.key_heads)))
        return [
            Segment(first_query, rows, first_key, columns, -rows, columns - rows if is_causal else columns)
            for first_query, rows, first_key, columns in zip(first_queries, queries, first_keys, keys, strict=True)
        ]

    def fill(
        self, out: Tensor, value: Tensor | None, segments: list[Segment], masks: list[Tensor] | None = None
    ) -> None:
        """Attend, and fill `out`.

        `masks` has one for each sequence. Without `value`, the values are the start of each key.
        """
        is_direct = out.is_contiguous() and out.data_ptr() != self.query.data_ptr()
        target = _by_head(out if is_direct else out.new_empty(out.shape), self.heads)
        query, table = _by_head(self.query, self.heads), self.given["block_table"]
        layout = "" if table is None else layouts.chosen(self.layouts, self.key)
        if not any(segment.queries and segment.keys for segment in segments):
            target.zero_()
        elif masks is None and layout != "NZ":
            operands = self.key, self.key[..., : target.shape[2]] if value is None else value
            key, value = (
                x.transpose(1, 2) if layout else as_bnsd(_by_head(x, self.key_heads), "TND", 0, len(segments))
                for x in operands
            )
            queries, pages = as_bnsd(query, "TND", 0, len(segments)), None if table is None else table[: len(segments)]
            attend(Problem(queries, key, value, self.scale, segments, pages=pages), target, "TND")
        else:
            target.zero_()
            for sequence, segment in enumerate(segments):
                if segment.queries and segment.keys:
                    key = self._own(self.key, layout, sequence, segment)
                    own = key[..., : target.shape[2]] if value is None else self._own(value, layout, sequence, segment)
                    for part, mask in _parts(segment, None if masks is None else masks[sequence]):
                        rows = slice(part.first_query, part.first_query + part.queries)
                        target[rows] = self._attended(query[rows].float(), key, own, part, mask)
        if not is_direct:
            out.copy_(target.view(out.shape))

    def _own(self, x: Tensor, layout: str, sequence: int, segment: Segment) -> Tensor:
        """One sequence's keys or values, as float32 [S, Nkv, D]."""
        if not layout:
            return _by_head(x, self.key_heads)[segment.first_key : segment.first_key + segment.keys].float()
        pages = layouts.pages_of(x, layout)
        blocks = self.given["block_table"][sequence, : -(-segment.keys // pages.shape[1])]
        return pages[blocks].flatten(0, 1)[: segment.keys].float().reshape(segment.keys, self.key_heads, -1)

    def added(self, mask: Tensor) -> Tensor:
        """What some rows of a sequence's mask add to the scores."""
        return mask

    def _attended(self, query: Tensor, key: Tensor, value: Tensor, segment: Segment, mask: Tensor | None) -> Tensor:
        """Attention in float32, since a `Problem` has its bias in the query's dtype, and scales it with the scores."""
        bias = None if mask is None else self.added(mask).float().expand(1, self.heads, -1, -1)
        out = query.new_empty(*query.shape[:2], value.shape[2])
        query, key, value = (as_bnsd(x, "TND", 0, 1) for x in (query * self.scale, key, value))
        attend(Problem(query, key, value, 1.0, [segment._replace(first_query=0, first_key=0)], bias=bias), out, "TND")
        return out


def sample_paged() -> Mapping[str, Any]:
    """A sample's arguments: two queries, whose sequences have 3 and 2 keys."""
    caches = {"key": normal(3, 2, 2, 8), "block_table": torch.tensor([[2, 0], [1, 9]]).int()}
    common = {"heads": 4, "key_heads": 2, "scale": 0.3, "key_lengths": torch.tensor([3, 2]).int()}
    return {"query": normal(2, 4, 8), "out": normal(2, 4, 4), **caches, **common}

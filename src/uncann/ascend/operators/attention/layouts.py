"""Reading a tensor's sizes from its layout, and finding where each sequence's tokens lie."""

import dataclasses
import functools
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import Operands

NZ = "BNZSD"
"""The layout of a paged cache whose heads are cut into `Z` strips."""
PAGED = {3: "BSH", 4: "BNSD", 5: NZ}
"""A paged cache's layout, by its rank. It has a block in place of each sequence."""


class Sizes(NamedTuple):
    """A tensor's sizes, whatever its layout. A packed layout is one batch of T tokens."""

    batch: int
    heads: int
    tokens: int
    width: int

    def shape(self, layout: str) -> tuple[int, ...]:
        size = {"B": self.batch, "N": self.heads, "S": self.tokens, "T": self.tokens, "D": self.width}
        return tuple(self.heads * self.width if letter == "H" else size[letter] for letter in layout)


class Extent(NamedTuple):
    """Where one sequence's tokens lie."""

    first_query: int
    queries: int
    first_key: int
    keys: int


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The sizes of a call's three operands, and its sequences."""

    query: Sizes
    key: Sizes
    value: Sizes
    extents: list[Extent]

    def longest(self) -> tuple[int, int]:
        """The most queries in one sequence, and the most keys."""
        queries = functools.reduce(torch.sym_max, (extent.queries for extent in self.extents), 0)
        return queries, functools.reduce(torch.sym_max, (extent.keys for extent in self.extents), 0)

    def output_shape(self, layout: str) -> tuple[int, ...]:
        return self.query._replace(width=self.value.width).shape(layout)

    def statistic_shape(self, layout: str, repeats: int) -> tuple[int, ...]:
        """The shape of a result that has `repeats` numbers for each row of scores."""
        return self.query._replace(width=repeats).shape("TND" if "T" in layout else "BNSD")


def as_bnsd(tensor: Tensor, layout: str, heads: int, sequences: int) -> Tensor:
    """A view of the tensor. In a packed layout, each sequence is given all the tokens."""
    if "B" not in layout:
        tensor, layout = tensor.expand(sequences, *tensor.shape), "B" + layout.replace("T", "S")
    elif "H" in layout:
        tensor, layout = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads)), layout.replace("H", "ND")
    return tensor.permute(*map(layout.index, "BNSD"))


def sizes_of(given: Operands, role: str, layout: str, *, heads: int = 0, width: int = 0, packing: int = 1) -> Sizes:
    """H is cut into `heads` heads, or else into heads of `width`. Each element holds `packing` values."""
    given.check_rank((len(layout),), role)
    size = dict(zip(layout.replace("T", "S"), given[role].shape, strict=True))
    size[layout[-1]] *= packing * size.get("Z", 1)
    if "H" in size:
        if size["H"] % (heads or width):
            cut = f"{heads} heads" if heads else f"heads of size {width}"
            raise given.refusal(role, f"must have a last dimension that divides into {cut}", size["H"])
        size["N"], size["D"] = (heads, size["H"] // heads) if heads else (size["H"] // width, width)
    sizes = Sizes(size.get("B", 1), size["N"], size["S"], size["D"])
    if sizes.heads == 0 or sizes.width == 0:
        raise given.refusal(role, "must have heads that are not empty", f"shape {list(given[role].shape)}")
    if sizes.width % packing:
        raise given.refusal(role, f"must have a head size that is a multiple of {packing}", sizes.width)
    return sizes


def operand_sizes(given: Operands, layout: str, paged_layout: str = "", packing: int = 1) -> tuple[Sizes, Sizes, Sizes]:
    """The sizes of query, key and value. A paged cache has a layout of its own, and blocks for a batch."""
    if (heads := given["heads"]) < 1:
        raise given.refusal("heads", "must be positive", heads)
    query = sizes_of(given, "query", layout, heads=heads)
    key = sizes_of(given, "key", paged_layout or layout, width=query.width, packing=packing)
    value = sizes_of(given, "value", paged_layout or layout, heads=key.heads, packing=packing)
    if query.heads != heads:
        raise given.refusal("heads", f"must be the number of heads in query, {query.heads}", heads)
    if paged_layout and key.width != query.width:
        raise given.refusal("key", f"must have the head size of query, {query.width}", key.width)
    if not paged_layout and (key.batch, key.width) != (query.batch, query.width):
        expected = f"must have the batch and head size of query, {query.batch} and {query.width}"
        raise given.refusal("key", expected, f"{key.batch} and {key.width}")
    if heads % key.heads:
        raise given.refusal(
            "key", f"must have a number of heads that divides {given.name('heads')}, {heads}", key.heads
        )
    if value[:3] != key[:3]:
        raise given.refusal("value", f"must have the batch, heads and tokens of key, {key[:3]}", value[:3])
    return query, key, value


def rope_width(given: Operands, query: Sizes, key: Sizes, layout: str, key_layout: str) -> int:
    """The head size of `query_rope` and `key_rope`, or 0 without them. Their other sizes are those of query and key."""
    if not any(tensor.numel() for _, tensor in given.tensors(("query_rope", "key_rope"))):
        return 0
    for role, other in (("query_rope", "key_rope"), ("key_rope", "query_rope")):
        if given[role] is None:
            raise given.refusal(role, f"must be given with {given.name(other)}", None)
    width = sizes_of(given, "query_rope", layout, heads=query.heads).width
    given.check_shape("query_rope", query._replace(width=width).shape(layout))
    if (found := sizes_of(given, "key_rope", key_layout, heads=key.heads)) != (wanted := key._replace(width=width)):
        raise given.refusal(
            "key_rope", f"must have the batch, heads, tokens and head size {tuple(wanted)}", tuple(found)
        )
    return width


def unpack(given: Operands, role: str, tokens: int) -> list[tuple[int, int]]:
    """The first token and the length of each packed sequence. Trailing zeros are unused slots, of length 0."""
    if not given[role]:
        raise given.refusal(role, f"must list the cumulative lengths for {given['input_layout']}", given[role])
    ends = [0, *given[role]]
    while len(ends) > 2 and ends[-1] == 0:
        del ends[-1]
    if any(start > stop for start, stop in pairwise(ends)) or ends[-1] > tokens:
        raise given.refusal(role, f"must be running totals of at most {tokens} tokens", given[role])
    unused = [(ends[-1], 0)] * (len(given[role]) + 1 - len(ends))
    return [(start, stop - start) for start, stop in pairwise(ends)] + unused


def packed_extents(given: Operands, query: Sizes, key: Sizes) -> list[Extent]:
    """The sequences of a call whose queries and keys are both packed."""
    queries, keys = unpack(given, "query_lengths", query.tokens), unpack(given, "key_lengths", key.tokens)
    if len(queries) != len(keys):
        expected = f"must be as long as {given.name('query_lengths')}, {len(queries)}"
        raise given.refusal("key_lengths", expected, len(keys))
    while len(queries) > 1 and given["query_lengths"][len(queries) - 1] == given["key_lengths"][len(queries) - 1] == 0:
        del queries[-1], keys[-1]
    return [Extent(*own, *seen) for own, seen in zip(queries, keys, strict=True)]

"""What the indexer and sparse attention share: their layouts, and the walk over tiles of queries and their keys."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, VendorOperator
from uncann.ascend.contract.checks import check_block_table, check_indices
from uncann.ascend.operators.cache.paged import as_bits
from uncann.ascend.status import TILING

PAGED = "PA_BSND"
CAUSAL = 3
UNLIMITED = 2**63 - 1
WINDOW = f"int pre_tokens={UNLIMITED}, int next_tokens={UNLIMITED}"
BACKWARD_MASK = f"int? sparse_mode=3, int? pre_tokens={UNLIMITED}, int? next_tokens={UNLIMITED}"
C_MASK = "int64_t sparseMode, int64_t preTokens, int64_t nextTokens"

TILE = 1 << 20
"""The most elements of a tile's largest temporary, unless one query needs more."""
_GPU_TILES = 32
_MAX_BLOCK_SIZE = 1024


def by_token(tensor: Tensor) -> Tensor:
    """[B, S, N, D] or [T, N, D] as [tokens, N, D]."""
    return tensor.flatten(0, -3)


def is_flat(keys: Tensor) -> bool:
    """Whether `by_token` gives a view."""
    return keys.ndim == 3 or keys.stride(0) == keys.shape[1] * keys.stride(1)


def gather(keys: Tensor, slots: Tensor) -> Tensor:
    """The keys at these slots, [*slots.shape, D], from any layout and strides.

    A slot counts the tokens of all of `keys`.
    """
    bits = as_bits(keys)[..., 0, :]
    if not is_flat(keys):
        return bits[slots // keys.shape[1], slots % keys.shape[1]].contiguous().view(keys.dtype)
    return bits.flatten(0, -2).index_select(0, slots.flatten()).view(*slots.shape, -1).view(keys.dtype)


def scatter_add(total: Tensor, slots: Tensor, rows: Tensor) -> None:
    """The transpose of `gather`, into a contiguous tensor."""
    total.flatten(0, -2).index_add_(0, slots.flatten(), rows.flatten(0, -2))


class SequenceSpan(NamedTuple):
    """One sequence, which has queries and keys."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    is_causal: bool
    blocks: Tensor | None = None
    block_size: int = 0

    def slots(self, positions: Tensor) -> Tensor:
        if self.blocks is None:
            return positions + self.first_key
        return self.blocks[positions // self.block_size] * self.block_size + positions % self.block_size

    def seen(self, device: torch.device) -> Tensor:
        """[queries, 1]: how many keys each query sees."""
        if not self.is_causal:
            return torch.full((self.queries, 1), self.keys, device=device)
        return torch.arange(self.keys - self.queries + 1, self.keys + 1, device=device).clamp_(min=0)[:, None]

    def tiles(self, each: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
        """Tiles of queries that take `each` elements: their places in this sequence, and among all tokens."""
        step = max(1, TILE * (1 if device.type == "cpu" else _GPU_TILES) // each)
        for start in range(max(0, self.queries - self.keys) if self.is_causal else 0, self.queries, step):
            stop = min(start + step, self.queries)
            yield slice(start, stop), slice(self.first_query + start, self.first_query + stop)


class Chosen(NamedTuple):
    """A tile of queries, and the keys that `sparse_indices` lists for each."""

    rows: slice
    slots: Tensor
    """The slots of each query's keys, [queries, keys], all of them valid."""
    skipped: Tensor
    """Which of `slots` only fill up a row."""


class OverSequences(VendorOperator):
    """An operator with queries and one head of keys. A backward operator has one layout, and None for its defaults."""

    query: Tensor
    key: Tensor
    block_table: Tensor | None = None
    query_lengths: Any = None
    key_lengths: Any = None
    layout_query: str | None = "BSND"
    layout_key: str = "BSND"
    sparse_mode: int | None = CAUSAL
    pre_tokens: int | None = UNLIMITED
    next_tokens: int | None = UNLIMITED

    @property
    def layouts(self) -> tuple[str, str]:
        of_queries = "BSND" if self.layout_query is None else self.layout_query
        return of_queries, self.layout_key if "layout_key" in self.form.names else of_queries

    def check_layouts(self, given: Operands, most_heads: int) -> None:
        of_queries, of_keys = self.layouts
        for role, choices in (("layout_query", ("BSND", "TND")), ("sparse_mode", (0, CAUSAL))):
            if given[role] is not None:
                given.check_option(role, choices, status=TILING)
        if given.has("layout_key"):
            given.check_option("layout_key", (of_queries, PAGED), f"for queries in {of_queries}", status=TILING)
            given.check_option("pre_tokens", (UNLIMITED,), status=TILING)
            given.check_option("next_tokens", (UNLIMITED,), status=TILING)
        given.check_not_empty("query", "key")
        given.check_rank((len(of_queries),), "query", status=TILING)
        given.check_rank((3 if of_keys == "TND" else 4,), "key", status=TILING)
        lead = (self.query.shape[0], self.key.shape[1]) if of_keys == "BSND" else self.key.shape[:-2]
        given.check_shape("key", (*lead, 1, self.key.shape[-1]), status=TILING)
        self.check_heads(given, "query", most_heads)
        self._check_lengths(given)

    @staticmethod
    def check_heads(given: Operands, role: str, most: int) -> None:
        if not 0 < (heads := given[role].shape[-2]) <= most:
            raise given.refusal(role, f"must have from 1 to {most} heads", heads, TILING)

    @staticmethod
    def check_head_size(given: Operands, size: int, *roles: str) -> None:
        for role in roles:
            given.check_shape(role, (*given[role].shape[:-1], size), status=TILING)

    def _check_lengths(self, given: Operands) -> None:
        of_queries, of_keys = self.layouts
        for role, layout in (("query_lengths", of_queries), ("key_lengths", of_keys)):
            if layout != "BSND":
                given.require(role, why=f" for {layout}")
        given.check_dtype((torch.int32,), "query_lengths", "key_lengths", "block_table", status=TILING)
        given.check_rank((1,), "query_lengths", "key_lengths", status=TILING)
        sizes = {
            role: given[role].shape[0] if isinstance(given[role], Tensor) else len(given[role])
            for role in ("query_lengths", "key_lengths")
            if given[role] is not None
        }
        batch = self.query.shape[0] if of_queries == "BSND" else sizes["query_lengths"]
        for role, size in sizes.items():
            if size != batch or not size:
                raise given.refusal(role, f"must have a length for each of {batch or 'the'} sequences", size, TILING)
        if of_keys != PAGED:
            if self.block_table is not None:
                raise given.refusal("block_table", f"must be None for keys in {of_keys}", "a tensor", TILING)
            return
        given.require("block_table", why=f" for {PAGED}")
        given.check_rank((2,), "block_table", status=TILING)
        given.check_shape("block_table", (batch, given["block_table"].shape[1]), status=TILING)
        if (size := self.key.shape[1]) % 16 or size > _MAX_BLOCK_SIZE:
            raise given.refusal("key", "must have a block size that is a multiple of 16 up to 1024", size, TILING)

    def check_indices(self, given: Operands, middles: Collection[tuple[int, ...]] = ((1,),)) -> None:
        """Check `sparse_indices`. `middles` is what may stand between the tokens and K in its shape."""
        given.check_dtype((torch.int32,), "sparse_indices", status=TILING)
        given.check_not_empty("sparse_indices")
        lead, count = self.query.shape[:-2], given["sparse_indices"].shape[-1:]
        given.check_shape("sparse_indices", *((*lead, *middle, *count) for middle in middles), status=TILING)

    def _extents(self, role: str, layout: str, tensor: Tensor) -> list[tuple[int, int]]:
        """Each sequence's first token, and how many it has."""
        lengths = getattr(self, role)
        lengths = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        if layout == "TND":
            extents = [(start, end - start) for start, end in itertools.pairwise([0, *lengths])]
            if any(count < 0 for _, count in extents) or lengths[-1] > len(tensor):
                raise self.given.refusal(role, f"must rise from 0 or more to at most {len(tensor)}", lengths)
            return extents
        room = tensor.shape[1] * (self.given["block_table"].shape[1] if layout == PAGED else 1)
        lengths = [room] * len(tensor) if lengths is None else lengths
        if wrong := [length for length in lengths if not 0 <= length <= room]:
            raise self.given.refusal(role, f"must be from 0 to {room}", wrong[0])
        return [(index * room, length) for index, length in enumerate(lengths)]

    def spans(self) -> list[SequenceSpan]:
        """The sequences, once the lengths and the block table are checked."""
        queries = self._extents("query_lengths", self.layouts[0], self.query)
        keys = self._extents("key_lengths", self.layouts[1], self.key)
        spans = [
            SequenceSpan(*of_query, *of_key, self.sparse_mode != 0)
            for of_query, of_key in zip(queries, keys, strict=True)
        ]
        if self.block_table is not None:
            size = self.key.shape[1]
            used = [-(-span.keys // size) if span.queries else 0 for span in spans]
            check_block_table(self.given.name("block_table"), self.block_table, used, len(self.key))
            rows = zip(spans, self.block_table.long(), strict=True)
            spans = [span._replace(blocks=row, block_size=size) for span, row in rows]
        return [span for span in spans if span.queries and span.keys]

    def chosen(self, indices: Tensor, each: int, block: int = 1) -> Iterator[Chosen]:
        """The chosen keys, a tile at a time.

        Every value is checked first. A chosen key takes `each` elements, and an index `block` keys.
        """
        indices, checked = indices.reshape(-1, indices.shape[-1]), []
        for span in self.spans():
            blocks, seen = -(-span.keys // block), span.seen(indices.device)
            own = indices[span.first_query : span.first_query + span.queries, :blocks]
            is_last = (own == -1) | (torch.arange(own.shape[1], device=own.device) * block >= seen)
            ends, places = is_last.max(1, keepdim=True)  # the first, among equals
            counts = places.where(ends, own.shape[1])
            own = own.masked_fill(torch.arange(own.shape[1], device=own.device) >= counts, 0)
            check_indices(self.given.name("sparse_indices"), own, blocks)
            checked.append((span, own, counts, seen))
        return itertools.chain.from_iterable(_tiles(*found, each, block) for found in checked)


def _tiles(
    span: SequenceSpan, indices: Tensor, counts: Tensor, seen: Tensor, each: int, block: int
) -> Iterator[Chosen]:
    widths, device = counts.flatten().tolist(), indices.device
    for own, rows in span.tiles(max(1, *widths) * block * each, device):
        if not (width := max(widths[own])):
            continue
        positions = (indices[own, :width, None].long() * block + torch.arange(block, device=device)).flatten(1)
        skipped = (positions >= seen[own]) | (torch.arange(width * block, device=device) >= counts[own] * block)
        # A key that counts stands in for the others, which may hold anything.
        stand_in = positions.gather(1, skipped.min(1, keepdim=True).indices)
        yield Chosen(rows, span.slots(stand_in.where(skipped, positions)), skipped)

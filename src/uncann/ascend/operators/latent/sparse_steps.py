"""What the operators that score chosen keys with latent attention share: their checks, and their steps on a tile."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Spec, normal
from uncann.ascend.operators.attention.base import attend
from uncann.ascend.operators.attention.problem import Problem, Segment
from uncann.ascend.operators.latent.sequences import PAGED, Chosen, OverSequences, by_token, gather
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import TILING

LATENT, ROPE = 512, 64
_MAX_HEADS = 128
_FORWARD_TILES = 16
"""The forward pass takes this many tiles at once, since its kernel gives each thread whole queries."""


def probabilities(scores: Tensor, skipped: Tensor, most: Tensor, total: Tensor) -> Tensor:
    """Turn `scores` into probabilities in place, from the forward pass's statistics."""
    return scores.sub_(most).exp_().div_(total).masked_fill_(skipped, 0)


class SparseAttentionBase(OverSequences):
    """The inputs of sparse attention. Queries and keys are lists of *parts*: the latent one, and any rotary one."""

    sparse_indices: Tensor
    scale_value: float
    sparse_block_size: int = 1
    sinks: Tensor | None = None

    def check_attention(self, given: Operands) -> None:
        self.check_layouts(given, _MAX_HEADS)
        self.check_indices(given)
        given.check_dtype(HALVES, "query", status=TILING)
        if self.sinks is not None and self.chip != ASCEND_950:
            raise given.refusal("sinks", f"must be None on the {self.chip}", "a tensor", TILING)
        given.check_dtype((torch.float32,), "sinks", status=TILING)
        given.check_shape("sinks", self.query.shape[-2:-1], status=TILING)

    def check_forward(self, given: Operands, largest_block: int) -> None:
        self.check_attention(given)
        given.check_option("attention_mode", (2,), status=TILING)
        self.check_block(given, 1 if self.chip == ASCEND_950 else largest_block)

    def check_block(self, given: Operands, largest: int) -> None:
        sizes = [1 << power for power in range(largest.bit_length())]
        given.check_option("sparse_block_size", sizes, f"on the {self.chip}", status=TILING)
        if self.layouts[1] == PAGED and self.key.shape[1] % self.sparse_block_size:
            expected = f"must divide the cache's block size, {self.key.shape[1]}"
            raise given.refusal("sparse_block_size", expected, self.sparse_block_size, TILING)

    def check_unquantized(self, given: Operands) -> None:
        self.check_head_size(given, LATENT, "query", "key")
        given.check_dtype((self.query.dtype,), "key", "value", "query_rope", "key_rope", status=TILING)
        given.check_shape("value", self.key.shape, status=TILING)
        if given["query_rope"] is not None or given["key_rope"] is not None:
            given.require("query_rope", "key_rope", why=", since the other rotary part is")
        for role in ("query", "key"):
            given.check_shape(f"{role}_rope", (*given[role].shape[:-1], ROPE), status=TILING)

    def statistics_spec(self) -> Spec:
        *batch, tokens, heads, _ = self.query.shape
        return Spec((*batch, 1, tokens, heads), torch.float32)

    def check_statistics(self, given: Operands) -> None:
        given.check_matches(self.statistics_spec(), "softmax_max", "softmax_sum")

    def parts(self, role: str) -> list[Tensor]:
        return [part for name in (role, f"{role}_rope") if (part := getattr(self, name, None)) is not None]

    def tiles(self) -> Iterator[tuple[Chosen, list[Tensor], list[Tensor]]]:
        """Each tile, with its float32 queries, [queries, N, D], and keys, [queries, keys, D].

        It checks every index first.
        """
        queries, keys = [by_token(part) for part in self.parts("query")], self.parts("key")
        return (
            (tile, [part[tile.rows].float() for part in queries], [gather(part, tile.slots).float() for part in keys])
            for tile in self.chosen(self.sparse_indices, LATENT, self.sparse_block_size)
        )

    def scores(self, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensor:
        """A tile's scores, [queries, N, keys]."""
        scores = queries[0] @ keys[0].mT
        if len(queries) > 1:
            scores.baddbmm_(queries[1], keys[1].mT)
        return scores.mul_(self.scale_value)

    def stored(self, tile: Chosen) -> tuple[list[Tensor], Tensor | None]:
        """The values and the parts of the keys, and their pages if they have any, as a `Problem` takes them."""
        raise NotImplementedError

    def attend(self, queries: Sequence[Tensor], out: Tensor, *statistics: Tensor) -> None:
        """Attend, with each query as a sequence of its own to dense attention.

        `statistics` is nothing, or both of them.
        """
        tiles = self.chosen(self.sparse_indices, LATENT // _FORWARD_TILES, self.sparse_block_size)
        out, *queries = (by_token(tensor)[:, :, None] for tensor in (out.zero_(), *queries))
        kept = [found.view(len(out), -1) for found in statistics]
        if kept:  # for the queries without keys
            kept[0][:], kept[1][:] = 0 if self.sinks is None else self.sinks, self.sinks is not None
        for tile in tiles:
            (value, key, *key_rope), pages = self.stored(tile)
            (query, *query_rope), (count, keys) = (part[tile.rows] for part in queries), tile.slots.shape
            segments, mask = (
                [Segment(first_query=0, queries=1, first_key=0, keys=keys, low=0, high=keys)] * count,
                tile.skipped[:, None, None],
            )
            problem = Problem(query, key, value, self.scale_value, segments, mask, pages=pages)
            if query_rope:
                problem = problem._replace(query_rope=query_rope[0], key_rope=key_rope[0])
            softmax = attend(problem, out[tile.rows], "BNSD", self.sinks)
            out[tile.rows].masked_fill_(mask.all(-1, keepdim=True), 0)
            for found, computed in zip(kept, softmax, strict=False):
                found[tile.rows] = computed.masked_fill(softmax.total == 0, 0).flatten(1)


def sample(*, statistics: bool = False) -> dict[str, Any]:
    """Two queries and four keys in TND, without their lengths."""
    call = {"query": normal(2, 2, LATENT), "key": normal(4, 1, LATENT), "layout_query": "TND", "scale_value": 0.04}
    call |= {"query_rope": normal(2, 2, ROPE), "key_rope": normal(4, 1, ROPE)}
    call |= {"sparse_indices": torch.tensor([[[2, 0, -1]], [[3, 1, 2]]]).int()}
    return call | ({"softmax_max": torch.ones(1, 2, 2), "softmax_sum": torch.ones(1, 2, 2)} if statistics else {})


def sample_lengths() -> dict[str, Any]:
    return {"query_lengths": torch.tensor([2]).int(), "key_lengths": torch.tensor([4]).int()}

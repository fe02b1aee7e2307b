"""Attention and its gradient on `[batch, heads, tokens, width]` views, in memory that is linear in the tokens.

Scores are held one tile at a time: a few queries, against the keys that any of them sees. Where PyTorch's flash
attention for the CPU can say which those are, it does the work, and the tiles only find each row's largest score.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
"""The largest score of a query that sees no key. Its sum, its output and its gradient are 0."""

_ROWS = 128
_CPU_SCORES, _GPU_SCORES = 2**20, 2**26
"""A tile takes further heads and batches up to this many scores: 4 MB for a CPU's cache, 256 MB for few launches."""


class Problem(NamedTuple):
    """Query `i` sees key `j` if `low <= j - i <= high` and `hidden` is false there."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    low: int
    high: int
    hidden: Tensor | None
    """`[batch or 1, heads or 1, queries, keys]`"""


class _Tile(NamedTuple):
    queries: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]
    scores: Tensor
    """Scaled and masked, `[batch, key heads, the rows of each query head that shares one, keys]`."""

    def rows(self, tensor: Tensor) -> Tensor:
        """Its part of a tensor that has a row for each query, laid out as the scores are."""
        return tensor[self.queries].float().reshape(*self.scores.shape[:3], -1)

    def store(self, tensor: Tensor, rows: Tensor) -> None:
        part = tensor[self.queries]
        part.copy_(rows.view(part.shape))


def _mask(scores: Tensor, low: int, high: int) -> None:
    """Hide all but `low <= column - row <= high`, and touch only the columns that this cuts through."""
    rows, columns = scores.shape[-2:]
    if (start := max(high + 1, 0)) < columns:
        outside = scores.new_ones(rows, columns - start, dtype=torch.bool).triu_(high + 1 - start)
        scores[..., start:].masked_fill_(outside, -torch.inf)
    if (stop := min(low + rows - 1, columns)) > 0:
        scores[..., :stop].masked_fill_(scores.new_ones(rows, stop, dtype=torch.bool).tril_(low - 1), -torch.inf)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _tiles(p: Problem) -> Iterator[_Tile]:
    """Queries that see no key may be in none."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = p.query.shape, p.key.shape
    if 0 in (queries, keys) or p.low > p.high:
        return
    group = heads // key_heads
    fit = max((_CPU_SCORES if p.query.is_cpu else _GPU_SCORES) // (group * min(queries, _ROWS) * keys), 1)
    for batches, shared in product(_spans(batch, max(fit // key_heads, 1)), _spans(key_heads, fit)):
        own, key = slice(shared.start * group, shared.stop * group), p.key[batches, shared].float()
        for rows in _spans(queries, _ROWS):
            columns = slice(max(rows.start + p.low, 0), min(rows.stop + p.high, keys))
            if columns.start < columns.stop:
                query = p.query[batches, own, rows].float() * p.scale
                scores = query.reshape(*key.shape[:2], -1, key.shape[3]) @ key[:, :, columns].mT
                by_head, shift = scores.view(*query.shape[:3], -1), rows.start - columns.start
                _mask(by_head, p.low + shift, p.high + shift)
                if p.hidden is not None:
                    hidden = p.hidden.expand(batch, heads, -1, -1)[batches, own, rows, columns]
                    by_head.masked_fill_(hidden.bool(), -torch.inf)
                yield _Tile((batches, own, rows), (batches, shared, columns), scores)


def _suits_flash(p: Problem) -> bool:
    """It takes full attention, or causal attention from the top left, with one head size."""
    queries, keys = p.query.shape[2], p.key.shape[2]
    plain = p.hidden is None and p.low <= 1 - queries and (p.high == 0 or p.high >= keys - 1)
    sized = p.query.numel() > 0 and keys > 0 and p.value.shape[3] == p.key.shape[3]
    return p.query.is_cpu and plain and sized and p.scale > 0  # it scales after masking with -inf


def _unit_strides(*tensors: Tensor) -> list[Tensor]:
    """Flash attention assumes this of the last dimension, and does not check."""
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


def forward(p: Problem, out: Tensor, largest: Tensor, total: Tensor) -> None:
    """Fill `out`, each row's `largest` score and its `total` of `exp(score - largest)`. They hold 0, LOWEST and 0."""
    if _suits_flash(p):
        result, log_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *_unit_strides(p.query, p.key, p.value), is_causal=p.high == 0, scale=p.scale
        )
        for tile in _tiles(p):
            tile.store(largest, tile.scores.amax(-1))
        out.copy_(result)
        total.copy_((log_total[..., None] - largest).exp_())
        return
    value = p.value.float()
    for tile in _tiles(p):
        top = tile.scores.amax(-1, keepdim=True).clamp_(min=LOWEST)
        weights = tile.scores.sub_(top).exp_()
        sums = weights.sum(-1, keepdim=True)
        tile.store(largest, top)
        tile.store(total, sums)
        tile.store(out, (weights @ value[tile.keys]).div_(sums.clamp_(min=1)))  # a sum is 0, or includes exp(0)


def backward(p: Problem, out: Tensor, largest: Tensor, total: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """The gradients of query, key and value."""
    if _suits_flash(p):
        # Widened, since its bfloat16 backward pass is 5 times slower on AVX2 (torch 2.13, 1024 tokens).
        tensors = _unit_strides(*(tensor.float() for tensor in (grad, p.query, p.key, p.value, out)))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, (largest + total.log())[..., 0], 0.0, p.high == 0, scale=p.scale
        )
    key, value = p.key.float(), p.value.float()
    grad_query, grad_key, grad_value = map(torch.zeros_like, (p.query, key, value))
    for tile in _tiles(p):
        upstream = tile.rows(grad)
        weights = tile.scores.sub_(tile.rows(largest)).exp_().div_(tile.rows(total).clamp(min=1))
        grad_value[tile.keys].add_(weights.mT @ upstream)
        # grad_scores = weights * (grad @ value^T - sum(grad * out))
        through_sum = (upstream * tile.rows(out)).sum(-1, keepdim=True)
        grad_scores = (upstream @ value[tile.keys].mT).sub_(through_sum).mul_(weights)
        tile.store(grad_query, (grad_scores @ key[tile.keys]).mul_(p.scale))
        grad_key[tile.keys].add_(grad_scores.mT @ tile.rows(p.query), alpha=p.scale)
    return grad_query, grad_key, grad_value

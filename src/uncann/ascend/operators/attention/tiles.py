"""Attention and its gradient in plain PyTorch, on any device, in memory that is linear in the tokens.

Scores are held one tile at a time: a few queries, against the keys that any of them sees.
"""

from collections.abc import Iterator
from itertools import groupby, product
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from uncann.ascend.operators.attention import dropout
from uncann.ascend.operators.attention.problem import Problem, Softmax

_ROWS = 128
_CPU_SCORES, _GPU_SCORES = 2**19, 2**26
"""A tile takes further heads and batches up to this many scores: 2 MB for a CPU's cache, 256 MB for few launches."""
_WIDE_MASK = 2**22
"""The elements of a mask that the backward pass holds as float32 at once."""

_Index: TypeAlias = tuple[slice, slice, slice]


class InputGradients(NamedTuple):
    """The gradients, laid out as the problem's tensors are. That of `bias` is float32."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None


class _Origin(NamedTuple):
    """How many sequences and scores of the whole problem come before a part."""

    sequence: int
    score: int


class _Tile(NamedTuple):
    queries: _Index
    keys: _Index
    scores: Tensor
    """The scaled and masked scores, `[batch, key heads, the rows of each query head that shares one, keys]`."""
    kept: Tensor | None
    """Dropout's factor for each score: 0, or `1 / keep`."""

    def rows(self, tensor: Tensor) -> Tensor:
        """This tile's part of a tensor that has a row for each query, laid out as the scores are."""
        return tensor[self.queries].float().reshape(*self.scores.shape[:3], -1)

    def store(self, tensor: Tensor, rows: Tensor) -> None:
        part = tensor[self.queries]
        part.copy_(rows.view(part.shape))


def _cut(tensor: Tensor, *index: slice) -> Tensor:
    """`tensor[index]`, where a dimension of 1 is broadcast."""
    return tensor[tuple(slice(None) if size == 1 else at for size, at in zip(tensor.shape, index, strict=False))]


def _gather(cache: Tensor, pages: Tensor, tokens: int) -> Tensor:
    blocks = pages[:, : -(-tokens // cache.shape[2])]
    gathered = cache.transpose(1, 2).index_select(0, blocks.flatten()).unflatten(0, blocks.shape)
    return gathered.flatten(1, 2)[:, :tokens].transpose(1, 2)


def _parts(p: Problem) -> Iterator[tuple[Problem, _Origin, _Index, _Index]]:
    """Each run of sequences that are alike, as a problem of just their tokens, and where its queries and keys lie."""
    every, stop, scores = slice(None), 0, 0
    for segment, run in groupby(p.segments):
        sequences = slice(stop, stop := stop + len(list(run)))
        origin = _Origin(sequences.start, scores)
        scores += (stop - sequences.start) * p.query.shape[1] * segment.queries * segment.keys
        if segment.queries and segment.keys and segment.low <= segment.high:
            queries = sequences, every, slice(segment.first_query, segment.first_query + segment.queries)
            keys = sequences, every, slice(segment.first_key, segment.first_key + segment.keys)
            query, (key, value, *rope) = (
                p.query[queries],
                (
                    t[keys] if p.pages is None else _gather(t, p.pages[sequences], segment.keys)
                    for t in (p.key, p.value, p.key_rope)
                    if t is not None
                ),
            )
            if p.query_rope is not None:
                query, key = torch.cat([query, p.query_rope[queries]], -1), torch.cat([key, *rope], -1)
            mask, bias = (None if t is None else _cut(t, sequences) for t in (p.mask, p.bias))
            part = p._replace(query=query, key=key, value=value, segments=[segment], mask=mask, bias=bias)
            yield part._replace(pages=None, query_rope=None, key_rope=None), origin, queries, keys


def _keep_band(scores: Tensor, low: int, high: int) -> None:
    """Hide all but `low <= column - row <= high`, and touch only the columns that this cuts through."""
    rows, columns = scores.shape[-2:]
    if (start := max(high + 1, 0)) < columns:
        outside = scores.new_ones(rows, columns - start, dtype=torch.bool).triu_(high + 1 - start)
        scores[..., start:].masked_fill_(outside, -torch.inf)
    if (stop := min(low + rows - 1, columns)) > 0:
        scores[..., :stop].masked_fill_(scores.new_ones(rows, stop, dtype=torch.bool).tril_(low - 1), -torch.inf)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _kept(p: Problem, origin: _Origin, *index: slice) -> Tensor:
    """Dropout's factors for these sequences, heads, queries and keys. Both passes find the same, by their places."""
    starts, device = torch.zeros((), dtype=torch.int64, device=p.query.device), p.query.device
    for own, size in zip(index, p.query.shape[:3], strict=False):
        starts = starts[..., None] * size + torch.arange(own.start, own.stop, device=device)
    starts, count = starts * p.key.shape[2] + (origin.score + index[3].start), index[3].stop - index[3].start
    kept = dropout.drawn(starts, count, p.seed, p.keep) if p.bits is None else dropout.stored(starts, count, p.bits)
    return kept.view(torch.uint8).float().div_(p.keep)


def _tiles(p: Problem, origin: _Origin) -> Iterator[_Tile]:
    """The tiles of a problem that has one segment. Queries that see no key may be in none."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = p.query.shape, p.key.shape
    group, low, high = heads // key_heads, p.segments[0].low, p.segments[0].high
    reach = min(keys, high - low + _ROWS)
    fit = max((_CPU_SCORES if p.query.is_cpu else _GPU_SCORES) // (group * min(queries, _ROWS) * reach), 1)
    for batches, shared in product(_slices(batch, max(fit // key_heads, 1)), _slices(key_heads, fit)):
        own, key = slice(shared.start * group, shared.stop * group), p.key[batches, shared].float()
        for rows in _slices(queries, _ROWS):
            columns = slice(max(rows.start + low, 0), min(rows.stop + high, keys))
            if columns.start >= columns.stop:
                continue
            query = p.query[batches, own, rows].float() * p.scale
            scores = query.reshape(*key.shape[:2], -1, key.shape[3]) @ key[:, :, columns].mT
            by_head, shift = scores.view(*query.shape[:3], -1), rows.start - columns.start
            if p.bias is not None:
                by_head.add_(_cut(p.bias, batches, own, rows, columns), alpha=p.bias_factor)
            for term, index in product(p.terms, range(len(by_head))):
                by_head[index] += term(origin.sequence + batches.start + index, own, rows, columns)
            _keep_band(by_head, low + shift, high + shift)
            if p.mask is not None:
                by_head.masked_fill_(_cut(p.mask, batches, own, rows, columns).bool(), -torch.inf)
            kept = _kept(p, origin, batches, own, rows, columns).view(scores.shape) if p.keep < 1 else None
            yield _Tile((batches, own, rows), (batches, shared, columns), scores, kept)


def forward(p: Problem, out: Tensor, softmax: Softmax) -> None:
    """Fill `out`, which holds zeros, and take the scores into `softmax`, which holds what precedes them: a sink."""
    for part, origin, queries, _ in _parts(p):
        value, largest, total = part.value.float(), softmax.largest[queries], softmax.total[queries]
        for tile in _tiles(part, origin):
            before = tile.rows(largest)
            peak = torch.maximum(tile.scores.amax(-1, keepdim=True), before)
            weights = tile.scores.sub_(peak).exp_()
            sums = weights.sum(-1, keepdim=True).addcmul_(tile.rows(total), (before - peak).exp_())
            tile.store(largest, peak)
            tile.store(total, sums)
            if tile.kept is not None:
                weights.mul_(tile.kept)
            tile.store(out[queries], (weights @ value[tile.keys]).div_(sums.clamp_(min=1)))  # 0, or includes exp(0)


def _suits_flash(p: Problem) -> bool:
    """Whether PyTorch's flash attention for the CPU can take a problem.

    It takes one head size, and no band but causal from the top left, short of a whole mask.
    """
    segment, plain = (
        p.segments[0],
        p.bias is None and not p.terms and p.keep == 1 and p.value.shape[3] == p.key.shape[3],
    )
    banded = segment.low > 1 - segment.queries or (segment.high != 0 and segment.high < segment.keys - 1)
    return p.query.is_cpu and plain and (p.mask is not None or not banded) and p.scale > 0  # it may scale its -inf


def _flash_backward(p: Problem, out: Tensor, softmax: Softmax, grad: Tensor) -> tuple[Tensor, ...]:
    # Widened, since its bfloat16 backward pass is 5 times slower on AVX2 (torch 2.13, 1024 tokens).
    # It assumes a contiguous last dimension, and does not check. Widening an overlapping view may reorder its memory.
    wide = (t.float() for t in (grad, p.query, p.key, p.value, out))
    grad, query, key, value, out = (t if t.stride(-1) == 1 else t.contiguous() for t in wide)
    log_total = torch.where(softmax.total == 0, 0, softmax.largest + softmax.total.log())[..., 0]
    segment = p.segments[0]

    def of_rows(rows: slice) -> tuple[Tensor, ...]:
        additive = None
        if p.mask is not None:
            mask = p.mask[..., rows, : segment.keys].bool()
            additive = log_total.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
            _keep_band(additive, segment.low + rows.start, segment.high + rows.start)
        tensors = grad[:, :, rows], query[:, :, rows], key, value, out[:, :, rows], log_total[:, :, rows]
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, segment.high == 0 == rows.start, attn_mask=additive, scale=p.scale
        )

    # It takes a mask only as float32, so a large one is widened for a few queries at a time.
    step = segment.queries
    if p.mask is not None:
        step = max(_WIDE_MASK // max(p.mask.shape[0] * p.mask.shape[1] * segment.keys, 1), _ROWS)
    (first, grad_key, grad_value), others = of_rows(slice(0, min(step, segment.queries))), []
    for own, of_key, of_value in map(of_rows, _slices(segment.queries, step)[1:]):
        others.append(own)
        grad_key += of_key
        grad_value += of_value
    return torch.cat([first, *others], 2) if others else first, grad_key, grad_value


def _tiled_backward(
    p: Problem, out: Tensor, softmax: Softmax, grad: Tensor, grad_bias: Tensor | None, origin: _Origin
) -> tuple[Tensor, ...]:
    key, value = p.key.float(), p.value.float()
    grad_query, grad_key, grad_value = (t.new_zeros(t.shape) for t in (p.query, key, value))
    shares = torch.where(softmax.total > 0, 1 / softmax.total, 0)
    for tile in _tiles(p, origin):
        # The weights are left undivided by their total, which goes into the far smaller `upstream` instead.
        weights, upstream = tile.scores.sub_(tile.rows(softmax.largest)).exp_(), tile.rows(grad) * tile.rows(shares)
        # grad_scores = weights * (kept * (grad @ value^T) - sum(grad * out))
        grad_scores, through_sum = upstream @ value[tile.keys].mT, (upstream * tile.rows(out)).sum(-1, keepdim=True)
        if tile.kept is not None:
            grad_scores.mul_(tile.kept)
        grad_scores.sub_(through_sum).mul_(weights)
        if tile.kept is not None:
            weights.mul_(tile.kept)
        grad_value[tile.keys].add_(weights.mT @ upstream)
        grad_key[tile.keys].add_(grad_scores.mT @ tile.rows(p.query), alpha=p.scale)
        tile.store(grad_query, (grad_scores @ key[tile.keys]).mul_(p.scale))
        if grad_bias is not None:
            part = _cut(grad_bias, *tile.queries, tile.keys[2])
            by_head = grad_scores.view(*p.query[tile.queries].shape[:3], -1)
            part.add_(by_head.sum_to_size(part.shape), alpha=p.bias_factor)
    return grad_query, grad_key, grad_value


def backward(p: Problem, out: Tensor, softmax: Softmax, grad: Tensor, into: InputGradients) -> None:
    """Fill the gradients in `into`, which holds zeros. The cache is not paged."""
    for part, origin, queries, keys in _parts(p):
        given = part, out[queries], Softmax(softmax.largest[queries], softmax.total[queries]), grad[queries]
        if _suits_flash(part):
            found = _flash_backward(*given)
        else:
            found = _tiled_backward(*given, None if into.bias is None else _cut(into.bias, queries[0]), origin)
        into.query[queries], into.key[keys], into.value[keys] = found

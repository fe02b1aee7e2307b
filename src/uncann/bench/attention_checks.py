"""The CPU's flash attention against the whole matrix of scores, in float64."""

import torch
from torch import Tensor

from uncann.ascend.operators.attention.problem import LOWEST, Problem, Segment, Softmax
from uncann.bench import inputs
from uncann.bench.compare import On, assert_close

_HEADS, _KEY_HEADS, _WIDTH, _VALUE_WIDTH = 4, 2, 72, 40
_KEYS, _PAGE = 288, 48  # three of the kernel's chunks, which do not end where pages do


def _exact(p: Problem) -> list[Tensor]:
    """The output, and each row's largest score and sum. Every query must see a key."""
    key, value = (t.double().repeat_interleave(_HEADS // _KEY_HEADS, 1) for t in (p.key, p.value))
    scores = p.scale * (p.query.double() @ key.mT + (0 if p.bias is None else p.bias))
    i, j = torch.arange(p.query.shape[2])[:, None], torch.arange(_KEYS)
    for sequence, segment in zip(scores, p.segments, strict=True):
        sequence.masked_fill_((j - i < segment.low) | (j - i > segment.high) | (j >= segment.keys), -torch.inf)
    if p.mask is not None:
        scores.masked_fill_(p.mask, -torch.inf)
    largest = scores.amax(-1, keepdim=True)
    return [scores.softmax(-1) @ value, largest, (scores - largest).exp().sum(-1, keepdim=True)]


def _found(p: Problem) -> list[Tensor]:
    from uncann.ascend.operators.attention.cpu.flash import (
        forward,
    )  # here, so that a broken Numba fails this check alone

    rows = p.query.shape[:3]
    out, softmax = (
        p.query.new_zeros(*rows, _VALUE_WIDTH),
        Softmax(torch.full((*rows, 1), LOWEST), torch.zeros(*rows, 1)),
    )
    forward(p, out, softmax)
    return [out, *softmax]


def _paged(p: Problem) -> Problem:
    """The same keys and values, in blocks that lie in reverse."""
    key, value = (t.unflatten(2, (-1, _PAGE)).transpose(1, 2).flatten(0, 1).flip(0) for t in (p.key, p.value))
    pages = torch.arange(len(key), dtype=torch.int32).flip(0).view(len(p.segments), -1)
    return p._replace(key=key, value=value, pages=pages)


def _attention(dtype: torch.dtype, on: On) -> None:
    """Check attention.

    One query goes row by row, as in decoding, and many in panels. One sequence is causal, and one has a window.
    """
    key = inputs.normal(2, _KEY_HEADS, _KEYS, _WIDTH, dtype=dtype, seed=1)
    value = inputs.normal(2, _KEY_HEADS, _KEYS, _VALUE_WIDTH, dtype=dtype, seed=2)
    for queries in (1, 141):
        query = inputs.normal(2, _HEADS, queries, _WIDTH, dtype=dtype)
        segments = [
            Segment(0, queries, 0, keys, keys - queries - window, keys - queries)
            for keys, window in ((_KEYS, _KEYS), (_KEYS - 37, 150))
        ]
        plain = Problem(query, key, value, _WIDTH**-0.5, segments)
        mask = inputs.normal(2, 1, queries, _KEYS, dtype=torch.float32, seed=3) > 0.5
        masked = plain._replace(mask=mask, bias=4 * inputs.normal(1, _HEADS, queries, _KEYS, dtype=dtype, seed=4))
        for problem in (plain, masked):
            expected = _exact(problem)
            assert_close(_found(problem), expected)
            assert_close(_found(_paged(problem)), expected)


CHECKS = {"npu_fusion_attention": _attention}

"""Choosing each token's experts, and combining their results, on the CPU."""

import torch
from torch import Tensor

from uncann.ascend.contract.launching import as_rows, empty, launch
from uncann.runtime.cpu.blocks import Block, blockwise, fold, zeros
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, seek
from uncann.runtime.cpu.vector import Vec


@blockwise
def _sum_row(at: Block, values: Ptr, rows: Ptr, weights: Ptr, y: Ptr, first: int, end: int) -> None:
    total = zeros()
    for term in range(first, end):
        total += seek(values, rows[term], 0)[at] * weights[term]
    y[at] = total


@Kernel
def _sum_rows(start: int, stop: int, values: Ptr, rows: Ptr, weights: Ptr, bounds: Ptr, y: Ptr, width: int) -> None:
    for item in range(start, stop):
        _sum_row(width, values, rows, weights, seek(y, item, 0), bounds[item], bounds[item + 1])


def _weighted_sums(values: Tensor, rows: Tensor, weights: Tensor, bounds: Tensor, y: Tensor) -> None:
    """Row i sums `weights[n] * values[rows[n]]` for n from `bounds[i]` to `bounds[i + 1]`."""
    launch(_sum_rows, len(y), as_rows(values), rows.contiguous(), weights.contiguous(), bounds, y, y.shape[1])


def combine(values: Tensor, rows: Tensor, probs: Tensor, y: Tensor) -> None:
    _weighted_sums(values, rows, probs, torch.arange(0, rows.numel() + 1, rows.shape[1], device=rows.device), y)


def spread(grad: Tensor, rows: Tensor, probs: Tensor, grad_values: Tensor) -> None:
    """The gradient of `combine` for its values.

    Sorted by row, the terms make the transpose another weighted sum, in which no two threads write one row.
    """
    targets, order = rows.flatten().sort(stable=True)
    bounds = torch.searchsorted(targets, torch.arange(len(grad_values) + 1, device=rows.device))
    _weighted_sums(grad, order // rows.shape[1], probs.flatten()[order], bounds, grad_values)


@fold
def _products(at: Block, sums: Vec, a: Ptr, b: Ptr) -> Vec:
    return sums + a[at] * b[at]


@Kernel
def _correlate(start: int, stop: int, grad: Ptr, values: Ptr, rows: Ptr, dots: Ptr, k: int, width: int) -> None:
    for token in range(start, stop):
        for term in range(token * k, token * k + k):
            dots[term] = reduce_sum(_products(width, zeros(), seek(grad, token, 0), seek(values, rows[term], 0)))


def correlate(grad: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    dots = empty(rows.shape, torch.float32)
    launch(_correlate, len(grad), as_rows(grad), as_rows(values), rows.contiguous(), dots, rows.shape[1], grad.shape[1])
    return dots


@inline
def _beats(a: float, b: float) -> bool:
    """Whether `a` is the larger. As in PyTorch, NaN is the largest."""
    return not a <= b and b == b


@Kernel
def _select(start: int, stop: int, scores: Ptr, values: Ptr, places: Ptr, width: int, k: int) -> None:
    """An insertion sort that keeps `k`. A later score must beat an earlier one to pass it."""
    for row in range(start, stop):
        given, best, sources = seek(scores, row, 0), seek(values, row, 0), seek(places, row, 0)
        for place in range(width):
            score = given[place]
            if place < k or _beats(score, best[k - 1]):
                slot = min(place, k - 1)
                while slot > 0 and _beats(score, best[slot - 1]):
                    best[slot], sources[slot] = best[slot - 1], sources[slot - 1]
                    slot -= 1
                best[slot], sources[slot] = score, place


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    *leading, width = scores.shape
    values, places = (empty((*leading, k), dtype) for dtype in (torch.float32, torch.int64))
    launch(_select, scores.numel() // width, as_rows(scores), values, places, width, k)
    return values, places

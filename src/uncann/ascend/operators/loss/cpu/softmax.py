"""The passes of cross entropy over the logits, on the CPU."""

import numpy as np
import torch
from torch import Tensor

from uncann.ascend.contract.launching import as_rows, launch
from uncann.runtime.cpu.blocks import LANES, Block, blockwise, fold, zeros
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, prefetch, seek, stack
from uncann.runtime.cpu.vector import Vec, maximum, muladd, ordered_like, where


@inline
def _logits(at: Block, x: Ptr, ones: Ptr) -> Vec:
    """A block of logits.

    Lanes past the end hold -Inf, which changes neither the maximum nor the sum of exponentials.
    """
    values = x[at]
    if at.size < LANES:
        values = where(ones[Block(0, at.size)] > 0.0, values, -np.inf)
    return values


@fold
def _lane_maxima(at: Block, maxima: Vec, x: Ptr, ones: Ptr) -> Vec:
    return maximum(maxima, _logits(at, x, ones))


@fold
def _lane_sums(at: Block, sums: Vec, x: Ptr, ones: Ptr, peak: float) -> Vec:
    prefetch(seek(x, 1, 0), at.start, LANES)
    return sums + exp(_logits(at, x, ones) - peak)


@Kernel
def _measure(start: int, stop: int, x: Ptr, peaks: Ptr, sums: Ptr, width: int) -> None:
    """Each row's maximum, and its sum of exp(x - maximum). A NaN shows in the sum."""
    ones, maxima, whole = stack("float32", LANES), stack("float32", LANES), Block(0, LANES)
    ones[whole] = zeros() + 1.0
    for row in range(start, stop):
        logits = seek(x, row, 0)
        maxima[whole] = _lane_maxima(width, zeros() - np.inf, logits, ones)
        peak = maxima[0]
        for lane in range(1, LANES):
            peak = maxima[lane] if maxima[lane] > peak else peak
        peaks[row] = peak
        sums[row] = reduce_sum(_lane_sums(width, zeros(), logits, ones, peak))


@fold
def _shift_row(at: Block, spread: Vec, x: Ptr, shares: Ptr, y: Ptr, peak: float, log_sum: float) -> Vec:
    # In two steps, since peak + log_sum would lose the small loss of a confident row.
    exact = x[at] - peak - log_sum
    y[at] = exact
    return muladd(exact, ordered_like(shares[at], exact), spread)


@Kernel
def _shift(start: int, stop: int, x: Ptr, shares: Ptr, peaks: Ptr, logs: Ptr, y: Ptr, spread: Ptr, width: int) -> None:
    for row in range(start, stop):
        sums = _shift_row(width, zeros(), seek(x, row, 0), shares, seek(y, row, 0), peaks[row], logs[row])
        spread[row] = reduce_sum(sums)


def log_softmax(x: Tensor, target: Tensor, shares: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, (rows, width) = as_rows(x), x.shape
    peaks, sums, spread = x.new_empty(3, rows, 1, dtype=torch.float32)
    launch(_measure, rows, x, peaks, sums, width)
    logs = sums.log_()
    launch(_shift, rows, x, shares.contiguous(), peaks, logs, y, spread, width)
    return x.gather(1, target) - peaks - logs, spread


@blockwise
def _differentiate(at: Block, log_prob: Ptr, shares: Ptr, dx: Ptr, total: float, grad: float) -> None:
    dx[at] = exp(log_prob[at]) * total - shares[at] * grad


@Kernel
def _backward(start: int, stop: int, log_prob: Ptr, total: Ptr, grad: Ptr, shares: Ptr, dx: Ptr, width: int) -> None:
    for row in range(start, stop):
        _differentiate(width, seek(log_prob, row, 0), shares, seek(dx, row, 0), total[row], grad[row])


def softmax_less_shares(log_prob: Tensor, total: Tensor, grad: Tensor, shares: Tensor, dx: Tensor) -> None:
    vectors = (tensor.contiguous() for tensor in (total, grad, shares))
    launch(_backward, len(dx), as_rows(log_prob), *vectors, dx, dx.shape[1])

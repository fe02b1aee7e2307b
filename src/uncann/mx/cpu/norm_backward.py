"""The gradient of `rms_norm` and `add_rms_norm` on the CPU.

gamma's gradient sums over all rows. Runs of rows go round-robin to a fixed number of partial sums, and a thread
takes whole partial sums, so the order of the additions depends on the shape alone: not on threads, nor on strides.
"""

import torch
from torch import Tensor

from uncann.mx.cpu.norm import load_sum
from uncann.mx.cpu.row_sum import row_sum
from uncann.runtime.cpu.blocks import LANES, Block, Weights, blockwise, load_weights
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, seek
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.vector import Vec
from uncann.runtime.definition import Run

_RUN = 8
_MAX_PARTIALS = 32


@row_sum
def _correlation(at: Block, x: Ptr, residual: Ptr | None, rstd: float, gamma: Weights, grad_y: Ptr) -> Vec:
    normed = load_sum(x, residual, at) * rstd
    return grad_y[at] * load_weights(gamma, 0, at, normed) * normed


@blockwise
def _differentiate(
    at: Block,
    x: Ptr,
    residual: Ptr | None,
    rstd: float,
    gamma: Weights,
    grad_y: Ptr,
    mean: float,
    grad_total: Ptr | None,
    grad_x: Ptr,
    grad_gamma: Ptr,
) -> None:
    prefetch(seek(x, 1, 0), at.start, LANES)
    prefetch(seek(residual, 1, 0), at.start, LANES)
    prefetch(seek(grad_y, 1, 0), at.start, LANES)
    normed, g = load_sum(x, residual, at) * rstd, grad_y[at]
    # grad_s = (g * gamma - normed * mean(g * gamma * normed)) * rstd
    grad_s = (g * load_weights(gamma, 0, at, normed) - normed * mean) * rstd
    if grad_total is not None:
        grad_s += grad_total[at]
    grad_x[at] = grad_s
    grad_gamma[at] += g * normed


@Kernel
def _backward(
    start: int,
    stop: int,
    x: Ptr,
    residual: Ptr | None,
    gamma: Weights,
    rstds: Ptr,
    grad_y: Ptr,
    grad_total: Ptr | None,
    grad_x: Ptr,
    partials: Ptr,
    count: int,
    first: int,
    rows: int,
    width: int,
    inverse_width: float,
) -> None:
    """The gradient of x, and partial sums of that of gamma.

    An item is one of `count` partial sums. The tensors hold `rows` rows of the whole job, from row `first` on.
    """
    cycle = count * _RUN
    for partial in range(start, stop):
        for run in range(partial * _RUN - first % cycle, rows, cycle):
            for row in range(max(run, 0), min(run + _RUN, rows)):
                operands = (
                    seek(x, row, 0),
                    seek(residual, row, 0),
                    seek(rstds, row, 0)[0],
                    gamma,
                    seek(grad_y, row, 0),
                )
                mean = _correlation(width, *operands) * inverse_width
                sums = cached(seek(partials, partial, 0))
                _differentiate(width, *operands, mean, seek(grad_total, row, 0), seek(grad_x, row, 0), sums)


def rms_norm_backward(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    rstd: Tensor,
    grad_y: Tensor,
    grad_total: Tensor | None,
    grad_x: Tensor,
    grad_gamma: Tensor,
) -> Run:
    width = x.shape[-1]
    count = min(_MAX_PARTIALS, -(-x.numel() // (width * _RUN)))

    def prepare(first: int, x: Tensor, *others: Tensor | None) -> Run:
        return _backward.prepare(count, x, *others, count, first, x.numel() // width, width, 1 / width)

    operands = [
        *(Operand(x), Operand(residual), Operand(gamma, steps=None), Operand(rstd, steps={x.ndim - 1: width})),
        *(Operand(grad_y), Operand(grad_total), Operand(grad_x, written=True)),
        Operand(torch.empty(count, width, dtype=torch.float32, device="meta"), steps=None),
    ]
    kernel = in_slabs(prepare, x.shape, operands)

    def run(*tensors: Tensor) -> None:
        partials = torch.zeros(count, width, dtype=torch.float32, device="cpu")
        kernel(*tensors[:-1], partials)
        tensors[-1].copy_(partials.sum(0))

    return run

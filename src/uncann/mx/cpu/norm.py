"""The four RMSNorm operators on the CPU: one kernel, with or without a residual and a quantiser.

A row is read from memory once, for its sum of squares, and again from the cache to be normalised. The second pass does
all the stores, and prefetches the next row, so that memory is busy while the arithmetic runs.
"""

from typing import Any

import numpy as np
from torch import Tensor

from uncann.mx.cpu.codec import Codec, make_codec, mx_operands
from uncann.mx.cpu.row_sum import row_sum
from uncann.mx.cpu.tile import TILE, quantize_tile
from uncann.runtime.cpu.blocks import LANES, Block, Weights, blockwise, load_weights
from uncann.runtime.cpu.elementary import sqrt
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, prefetch, seek, stack
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.vector import Vec
from uncann.runtime.definition import Run


@inline
def load_sum(x: Ptr, residual: Ptr | None, at: Block) -> Vec:
    """s = x + residual, unrounded"""
    if residual is None:
        return x[at]
    return x[at] + residual[at]


@row_sum
def _sum_of_squares(at: Block, x: Ptr, residual: Ptr | None) -> Vec:
    s = load_sum(x, residual, at)
    return s * s


@blockwise
def _normalise(
    at: Block,
    x: Ptr,
    residual: Ptr | None,
    rstd: float,
    gamma: Weights,
    beta: Weights | None,
    column: int,
    y: Ptr,
    total: Ptr | None,
    upcoming: tuple[Ptr, Ptr | None],
) -> None:
    prefetch(upcoming[0], at.start, LANES)
    prefetch(upcoming[1], at.start, LANES)
    s = load_sum(x, residual, at)
    if total is not None:
        total[at] = s
    # y = (s * rstd) * gamma + beta
    v = s * rstd * load_weights(gamma, column, at, s)
    if beta is not None:
        v += load_weights(beta, column, at, s)
    y[at] = v


@Kernel
def _norm(
    start: int,
    stop: int,
    x: Ptr,
    residual: Ptr | None,
    gamma: Weights,
    beta: Weights | None,
    y: Ptr | None,
    codes: Ptr | None,
    scales: Ptr | None,
    total: Ptr | None,
    rstds: Ptr,
    width: int,
    inverse_width: float,
    eps: float,
    codec: Codec | None,
) -> None:
    """Takes either `y`, or `codes`, `scales` and `codec`."""
    tile = stack(x, TILE)
    for row in range(start, stop):
        # rstd = 1 / sqrt(sum(s^2) * (1 / N) + eps). Through float64 it is correctly rounded, as the vendor's is.
        variance = _sum_of_squares(width, seek(x, row, 0), seek(residual, row, 0)) * inverse_width + eps
        rstd = np.float32(1 / sqrt(np.float64(variance)))
        seek(rstds, row, 0)[0] = rstd
        for column in range(0, width, TILE):
            size = min(TILE, width - column)
            operands = (seek(x, row, column), seek(residual, row, column), rstd, gamma, beta, column)
            next_x, next_residual = seek(x, row + 1, column), seek(residual, row + 1, column)
            if y is not None:
                _normalise(size, *operands, seek(y, row, column), seek(total, row, column), (next_x, next_residual))
            if codec is not None:
                _normalise(size, *operands, tile, seek(total, row, column), (next_residual, None))
                quantize_tile(tile, size, codes, scales, row, column, codec, next_x)


def _prepare(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta: Tensor | None,
    y: list[Operand],
    total: Tensor | None,
    rstd: Tensor,
    eps: float,
    codec: Codec | None,
) -> Run:
    width = x.shape[-1]

    def prepare(_: int, x: Tensor, *others: Tensor | None) -> Run:
        return _norm.prepare(x.numel() // width, x, *others, width, 1 / width, float(eps), codec)

    inputs = [Operand(x), Operand(residual), Operand(gamma, steps=None), Operand(beta, steps=None)]
    return in_slabs(prepare, x.shape, [*inputs, *y, Operand(total, True), Operand(rstd, True, {x.ndim - 1: width})])


def add_rms_norm(
    x: Tensor, residual: Tensor | None, gamma: Tensor, y: Tensor, total: Tensor | None, rstd: Tensor, eps: float
) -> Run:
    return _prepare(x, residual, gamma, None, [Operand(y, True), Operand(None), Operand(None)], total, rstd, eps, None)


def rms_norm(x: Tensor, gamma: Tensor, y: Tensor, rstd: Tensor, eps: float) -> Run:
    return add_rms_norm(x, None, gamma, y, None, rstd, eps)


def add_rms_norm_mx_quant(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    total: Tensor | None,
    rstd: Tensor,
    eps: float,
    *options: str,
) -> Run:
    codec = make_codec(*options)
    y = [Operand(None), *mx_operands(codes, scales, codec, -1, written=True)]
    return _prepare(x, residual, gamma, beta, y, total, rstd, eps, codec)


def rms_norm_mx_quant(x: Tensor, gamma: Tensor, beta: Tensor | None, codes: Tensor, scales: Tensor, *rest: Any) -> Run:
    return add_rms_norm_mx_quant(x, None, gamma, beta, codes, scales, None, *rest)

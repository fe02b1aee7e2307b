"""The four RMSNorm operators on the CPU: one kernel, with or without a residual and a quantiser.

A row is read from memory once, for its sum of squares, and again from the cache to be normalised. The second pass does
all the stores, and prefetches the next row, so that memory is busy while the arithmetic runs.
"""

from typing import Any

import numpy as np
from torch import Tensor

from uncann.mx.cpu.codec import Codec, make_codec
from uncann.mx.cpu.row_sum import row_sum
from uncann.mx.cpu.tile import quantize_tile
from uncann.mx.norm_forms import norm_forms
from uncann.runtime.cpu.blocks import SPAN, Block, Span, Weights, load_weights, spanwise
from uncann.runtime.cpu.elementary import sqrt
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, prefetch, seek, stack
from uncann.runtime.cpu.slabs import Operand, in_slabs
from uncann.runtime.cpu.tiles import TILE
from uncann.runtime.cpu.vector import Vec
from uncann.runtime.definition import Run


@inline
def load_sum(x: Ptr, residual: Ptr | None, at: Block | Span) -> Vec:
    """s = x + residual, unrounded"""
    if residual is None:
        return x[at]
    return x[at] + residual[at]


@row_sum
def _sum_of_squares(at: Block, x: Ptr, residual: Ptr | None) -> Vec:
    s = load_sum(x, residual, at)
    return s * s


@spanwise
def _normalise(
    at: Span,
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
    prefetch(upcoming[0], at.start, SPAN)
    prefetch(upcoming[1], at.start, SPAN)
    s = load_sum(x, residual, at)
    if total is not None:
        total[at] = s
    # y = (s * rstd) * gamma + beta
    v = s * rstd * load_weights(gamma, column, at, s)
    if beta is not None:
        v += load_weights(beta, column, at, s)
    y[at] = v


@Kernel
def norm_rows(
    start: int,
    stop: int,
    x: Ptr,
    residual: Ptr | None,
    gamma: Weights,
    beta: Weights | None,
    y: Ptr | None,
    total: Ptr | None,
    codes: Ptr | None,
    scales: Ptr | None,
    rstds: Ptr,
    width: int,
    inverse_width: float,
    eps: float,
    codec: Codec | None,
) -> None:
    """Normalise rows. The kernel takes either `y`, or `codes`, `scales` and `codec`."""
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
    *,
    x: Tensor,
    residual: Tensor | None = None,
    gamma: Tensor,
    beta: Tensor | None = None,
    y: Tensor | None = None,
    total: Tensor | None = None,
    codes: Tensor | None = None,
    scales: Tensor | None = None,
    rstd: Tensor,
    eps: float,
    **quantizer: Any,
) -> Run:
    width, codec = x.shape[-1], make_codec(**quantizer) if quantizer else None

    def prepare(_: int, x: Tensor, *others: Tensor | None) -> Run:
        return norm_rows.prepare(x.numel() // width, x, *others, width, 1 / width, float(eps), codec)

    inputs = [Operand(x), Operand(residual), Operand(gamma, steps=None), Operand(beta, steps=None)]
    whole_rows = {x.ndim - 1: width}
    outputs = [Operand(tensor, True, whole_rows) for tensor in (y, total, codes, scales, rstd)]
    return in_slabs(prepare, x.shape, inputs + outputs)


rms_norm, add_rms_norm, rms_norm_mx_quant, add_rms_norm_mx_quant = norm_forms(_prepare)

"""The gradient of the plain norms in Triton. With g = grad_y * gamma and normed = s * rstd:

    grad_x     = (g - normed * mean(g * normed)) * rstd + grad_residual
    grad_gamma = sum over the rows of grad_y * normed

A program takes a run of rows and keeps its part of grad_gamma in registers, so nothing is added atomically and the bits
repeat. It loads its next rows while it works on one. Rows too long for one program get their means from a kernel of
their own first.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.norm import load_sum
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.launch import Tiling, matrix, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    add_across_warps,
    add_halves,
    columns_from,
    load,
    load_flat,
    locate,
    program,
    row_sums,
    rows_from,
    span,
    store,
)

_LONGEST = 8192  # 16 columns for each thread of 16 warps, and four values for each column
_WARPS = 16  # what a multiprocessor holds, at up to 128 registers a thread


class _Depth(NamedTuple):
    """A candidate: the loop's stages, as far as shared memory allows. The runs are fixed, as they order a sum."""

    stages: int


_SETTINGS = Settings("norm backward", _Depth(3), _Depth(4), _Depth(1))


@triton.jit
def _correlate(
    x: Matrix,
    residual: Matrix,
    gamma: Ptr,
    rstds: Matrix,
    grad_y: Matrix,
    dots: Ptr,
    width: Scalar,
    COLUMNS: tl.constexpr,
) -> None:
    row = rows_from(program(), 1)
    rstd, sums, start = tl.load(rstds[0] + row * rstds[1]), tl.zeros((1, COLUMNS), tl.float32), tl.full((), 0, tl.int64)
    while start < width:
        column = columns_from(start, COLUMNS)
        g = load(grad_y, row, column, column < width) * load_flat(gamma, column, column < width)
        sums = tl.fma(g, load_sum(x, residual, row, column, column < width) * rstd, sums)
        start += COLUMNS
    tl.store(dots + row, row_sums(sums))


@triton.jit
def _backward(
    x: Matrix,
    residual: Matrix,
    gamma: Ptr,
    rstds: Matrix,
    grad_y: Matrix,
    dots: Ptr,
    grad_residual: Matrix,
    grad_x: Matrix,
    partials: Ptr,
    rows: Scalar,
    width: Scalar,
    inverse_width: Scalar,
    runs: Scalar,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run, start = locate(width, COLUMNS)
    column = columns_from(start, COLUMNS)
    weights, grad_gamma = load_flat(gamma, column, column < width), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in span(run * ROWS, rows, runs * ROWS, num_stages=STAGES):
        row = rows_from(first, ROWS)
        mask = (row < rows) & (column < width)
        rstd = tl.load(rstds[0] + row * rstds[1], row < rows, other=0.0)
        normed, upstream = load_sum(x, residual, row, column, mask) * rstd, load(grad_y, row, column, mask)
        grad_gamma = tl.fma(upstream, normed, grad_gamma)
        g = upstream * weights
        dot = add_across_warps(add_halves(g * normed, COLUMNS // 2)) if dots is None else tl.load(dots + row)
        total = (g - normed * (dot * tl.cast(inverse_width, tl.float32))) * rstd
        if grad_residual is not None:
            total += load(grad_residual, row, column, mask)
        store(grad_x, row, column, mask, total)
    tl.store(partials + rows_from(run * ROWS, ROWS) * width + column, grad_gamma, column < width)


def _add_up(partials: Tensor, grad_gamma: Tensor) -> None:
    grad_gamma.copy_(partials.sum(0))


def rms_norm_backward(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    rstd: Tensor,
    grad_y: Tensor,
    grad_residual: Tensor | None,
    grad_x: Tensor,
    grad_gamma: Tensor,
) -> Run:
    schedule = Schedule(x)
    inputs = schedule.reads(*map(staging.rows, (x, residual, gamma, rstd, grad_y, grad_residual)))
    x, residual, gamma, rstd, grad_y, grad_residual = inputs
    grad_x, grad_gamma = schedule.writes(staging.rows(grad_x), staging.rows(grad_gamma))
    rows, width = x.shape[:-1].numel(), x.shape[-1]

    columns = max(power_of_two(width), 32) if width <= _LONGEST else 2048
    tiling = Tiling(max(2048 // columns, 1), columns, max(columns // 512, 4))
    resident, across = _WARPS // tiling.warps, tiling.tiles(1, width)
    programs = resident * schedule.gpu.multiprocessors if schedule.gpu.architecture else 4
    runs = min(-(-rows // tiling.rows), max(programs // across, 1))
    element_bytes = sum(tensor.itemsize for tensor in (x, residual, grad_y, grad_residual) if tensor is not None)
    wanted = schedule.choose(_SETTINGS, rows, width, f"{element_bytes} bytes").stages
    stages = schedule.gpu.stages(wanted, resident * tiling.rows * (columns * element_bytes + rstd.itemsize))

    dots = schedule.scratch(rows) if across > 1 else None
    partials = schedule.scratch(runs * tiling.rows, width)
    operands = {"x": matrix(x), "residual": matrix(residual), "gamma": gamma, "rstds": matrix(rstd)}
    operands |= {"grad_y": matrix(grad_y), "dots": dots, "width": width}
    if dots is not None:
        schedule.launch(_correlate, rows, tiling, **operands)
    schedule.launch(
        _backward,
        runs * across,
        tiling,
        **operands,
        grad_residual=matrix(grad_residual),
        grad_x=matrix(grad_x),
        partials=partials,
        rows=rows,
        inverse_width=1 / width,
        runs=runs,
        STAGES=stages,
    )
    schedule.then(_add_up, partials=partials, grad_gamma=grad_gamma)
    return schedule.finish()

"""The four RMSNorm operators in Triton: one kernel, with or without a residual and a quantiser.

A row of up to 16384 is read once and stays in registers. A longer one is read twice, in a loop. The squares are summed
in the vendor's order, so every result has the CPU's bits.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.codec import make_codec, quantize_rows
from uncann.mx.norm_forms import norm_forms
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile
from uncann.runtime.gpu.launch import Tiling, as_float32, matrix, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import (
    Matrix,
    Scalar,
    add_across_warps,
    add_halves,
    add_neighbours,
    columns_from,
    load,
    load_flat,
    program,
    rows_from,
    store,
)

_LONGEST = 16384  # 32 values for each thread of 16 warps, which may have 128 registers


class _Share(NamedTuple):
    """A candidate: the least that a program takes, and what each thread then holds of a row that is longer."""

    elements: int
    per_thread: int


SETTINGS = Settings("norm", _Share(2048, 32), _Share(1024, 16), _Share(4096, 64))
# With no residual, quantising takes nearly all the instructions that the memory's pace allows. Every thread works out
# its row's rstd, so fewer threads take fewer.
_QUANTISING = Settings("norm, quantising alone", _Share(4096, 64), _Share(2048, 32), _Share(1024, 16))


def norm_tiling(share: _Share, rows: int, width: int, architecture: int) -> Tiling:
    """The columns are the vendor's padded length, if that fits. Short rows share a program."""
    if width > _LONGEST:
        return Tiling(1, 4096, 8)
    columns = max(power_of_two(width), 128)
    if not architecture:
        return Tiling(min(65536 // columns, power_of_two(rows)), columns, 4)
    return Tiling(max(share.elements // columns, 1), columns, min(max(columns // (32 * share.per_thread), 4), 16))


@triton.jit
def load_sum(x: Matrix, residual: Matrix, row: Tile, column: Tile, mask: Tile) -> Tile:
    """s = x + residual, unrounded"""
    s = load(x, row, column, mask)
    if residual is not None:
        s += load(residual, row, column, mask)
    return s


@triton.jit
def _sum_of_squares(s: Tile) -> Tile:
    sums = add_halves(s * s, s.shape[1] // 2)
    if s.shape[1] == 16384:
        sums = add_halves(add_neighbours(sums, 128), 64)
    return add_across_warps(sums)


@triton.jit
def _sum_of_squares_in_chunks(
    x: Matrix, residual: Matrix, row: Tile, width: Scalar, half: Scalar, COLUMNS: tl.constexpr
) -> Tile:
    """The vendor's tree of sums, for a long row padded to `2 * half`.

    `pending` has each level's sum that awaits a neighbour.
    """
    levels, pending, total = columns_from(0, 32), tl.zeros((1, 32), tl.float32), tl.zeros((1, 1), tl.float32)
    chunk = tl.full((), 0, tl.int64)
    while chunk * COLUMNS < half:
        column = columns_from(chunk * COLUMNS, COLUMNS)
        first = load_sum(x, residual, row, column, column < width)
        second = load_sum(x, residual, row, column + half, column + half < width)
        total = add_across_warps(first * first + second * second)
        level = 0
        while (chunk >> level) & 1 == 1:
            total += tl.sum(tl.where(levels == level, pending, 0.0), 1, keep_dims=True)
            level += 1
        pending = tl.where(levels == level, total, pending)
        chunk += 1
    return total


@triton.jit
def _rstd(squares: Tile, rstds: Matrix, row: Tile, inside: Tile, inverse_width: Scalar, eps: Scalar) -> Tile:
    # rstd = 1 / sqrt(sum(s^2) * (1 / N) + eps). Through float64 it is correctly rounded, as the vendor's is.
    variance = squares * tl.cast(inverse_width, tl.float32) + tl.cast(eps, tl.float32)
    rstd = (1.0 / tl.sqrt(variance.to(tl.float64))).to(tl.float32)
    if rstds is not None:
        tl.store(rstds[0] + row * rstds[1], rstd, inside)
    return rstd


@triton.jit
def _normalise(
    s: Tile,
    rstd: Tile,
    weights: tl.tuple,
    y: Matrix,
    total: Matrix,
    codes: Matrix,
    scales: Matrix,
    row: Tile,
    inside: Tile,
    start: Scalar,
    width: Scalar,
    mode: Scalar,
    dtype: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    column = columns_from(start, s.shape[1])
    if total is not None:
        store(total, row, column, inside & (column < width), s)
    # y = (s * rstd) * gamma + beta. Past the end that is 0, unless rstd has spoilt every block of the row anyway.
    v = s * rstd * load_flat(weights[0], column, column < width)
    if len(weights) == 2:
        v += load_flat(weights[1], column, column < width)
    if y is not None:
        store(y, row, column, inside & (column < width), v)
    else:
        quantize_rows(v, codes, scales, row, inside, start, width, mode, dtype, CODEC)


@triton.jit
def normalise_rows(
    s: Tile,
    weights: tl.tuple,
    y: Matrix,
    codes: Matrix,
    scales: Matrix,
    rstds: Matrix,
    row: Tile,
    inside: Tile,
    width: Scalar,
    inverse_width: Scalar,
    eps: Scalar,
    mode: Scalar,
    dtype: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    """The norm of whole rows, for another kernel to inline. `s` has `norm_tiling`'s columns, and zeros past `width`."""
    rstd = _rstd(_sum_of_squares(s), rstds, row, inside, inverse_width, eps)
    _normalise(s, rstd, weights, y, None, codes, scales, row, inside, 0, width, mode, dtype, CODEC)


@triton.jit(do_not_specialize=["mode"])
def _norm(
    x: Matrix,
    residual: Matrix,
    weights: tl.tuple,
    y: Matrix,
    total: Matrix,
    codes: Matrix,
    scales: Matrix,
    rstds: Matrix,
    rows: Scalar,
    width: Scalar,
    half: Scalar,
    inverse_width: Scalar,
    eps: Scalar,
    mode: Scalar,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalise rows into either `y`, or `codes` and `scales`.

    `weights` is gamma and perhaps beta. Only long rows have a `half`.
    """
    dtype: tl.constexpr = x[0].dtype.element_ty
    row = rows_from(program() * ROWS, ROWS)
    inside = row < rows
    if half is None:
        column = columns_from(0, COLUMNS)
        s = load_sum(x, residual, row, column, inside & (column < width))
        rstd = _rstd(_sum_of_squares(s), rstds, row, inside, inverse_width, eps)
        _normalise(s, rstd, weights, y, total, codes, scales, row, inside, 0, width, mode, dtype, CODEC)
    else:
        squares = _sum_of_squares_in_chunks(x, residual, row, width, half, COLUMNS)
        rstd = _rstd(squares, rstds, row, inside, inverse_width, eps)
        start = tl.full((), 0, tl.int64)
        while start < width:
            column = columns_from(start, COLUMNS)
            s = load_sum(x, residual, row, column, column < width)
            _normalise(s, rstd, weights, y, total, codes, scales, row, inside, start, width, mode, dtype, CODEC)
            start += COLUMNS


def add_norm(
    schedule: Schedule,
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
    quantizer: Mapping[str, Any],
) -> None:
    """Add the norm's launch. `quantizer` has the arguments of `make_codec`, or is empty if there are no `codes`."""
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    mode, codec = make_codec(**quantizer) if quantizer else (0, None)
    variant = (x.dtype, "alone" if residual is None else "added", quantizer.get("fmt", "floats"))
    settings = _QUANTISING if quantizer and residual is None else SETTINGS
    tiling = norm_tiling(schedule.choose(settings, rows, width, *variant), rows, width, schedule.gpu.architecture)
    schedule.launch(
        _norm,
        -(-rows // tiling.rows),
        tiling,
        x=matrix(x),
        residual=matrix(residual),
        weights=(gamma,) if beta is None else (gamma, beta),
        y=matrix(y),
        total=matrix(total),
        codes=matrix(codes),
        scales=matrix(scales),
        rstds=matrix(rstd),
        rows=rows,
        width=width,
        half=power_of_two(width) // 2 if width > tiling.columns else None,
        inverse_width=1 / width,
        eps=as_float32(eps),
        mode=mode,
        CODEC=codec,
    )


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
    schedule = Schedule(x)
    x, residual, gamma, beta = schedule.reads(*map(staging.rows, (x, residual, gamma, beta)))
    y, total, codes, scales, rstd = schedule.writes(*map(staging.rows, (y, total, codes, scales, rstd)))
    outputs = {"y": y, "total": total, "codes": codes, "scales": scales, "rstd": rstd}
    add_norm(schedule, x=x, residual=residual, gamma=gamma, beta=beta, **outputs, eps=eps, quantizer=quantizer)
    return schedule.finish()


rms_norm, add_rms_norm, rms_norm_mx_quant, add_rms_norm_mx_quant = norm_forms(_prepare)

"""m = phi @ v and the sum of v's squares, on the matrix units.

The sum is cut into *parts*, each of some columns of all the streams, so that even one token keeps many multiprocessors
busy. The parts and their steps depend on the width alone, and so a token's bits do not depend on the batch.

phi is split into its bfloat16 pieces once for each call, by a launch of its own, and laid out in the order of the
steps: `[parts, steps, pieces, M, columns]`, with zeros past the width.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.operands import Streams
from uncann.runtime.gpu.floats import Tile, bits_of, float_of, widen
from uncann.runtime.gpu.launch import Tiling, matrix, power_of_two
from uncann.runtime.gpu.products import pieces_of, product
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    add_neighbours,
    columns_from,
    load_raw,
    program,
    rows_from,
    span,
    unzip,
)

_PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class Cut(NamedTuple):
    """How the product is cut up. This fixes the order of the sums, so none of it is a setting."""

    streams: int
    logits: int
    group: int
    """The logits that are found at once."""
    pieces: int
    part: int
    """A part's columns."""
    columns: int
    """A step's columns, of one stream. The matrix units, which truncate, sum no more than these."""
    steps: int
    """A part's steps."""


def cut_for(schedule: Schedule, x: Tensor, phi: Tensor) -> Cut:
    """Cut the product so that a step takes a cache line from each token. `sweep` explains the size of a part."""
    n, (part, columns) = x.shape[-2], (128, 64) if schedule.gpu.architecture else (512, 512)
    group = min(max(power_of_two(len(phi)), 16), 32)
    return Cut(n, len(phi), group, _PIECES[phi.dtype], part, columns, n * part // columns)


@triton.jit
def _place(step: Scalar, CUT: tl.constexpr) -> tuple[Scalar, Scalar]:
    """A step's stream, and its first column within the part."""
    ACROSS: tl.constexpr = CUT.part // CUT.columns
    return step // ACROSS, step % ACROSS * CUT.columns


@triton.jit
def _split(
    phi: Matrix,
    pieces: Ptr,
    counters: Ptr,
    counted: Scalar,
    width: Scalar,
    CUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Split one step's tile of phi. The programs also clear so many `counters`, if any, which spares that a launch."""
    i, start = _place(program() % CUT.steps, CUT)
    logit, column = (
        rows_from(tl.full((), 0, tl.int64), ROWS),
        columns_from(program() // CUT.steps * CUT.part + start, COLUMNS),
    )
    split = pieces_of(load_raw(phi, logit, i * width + column, (logit < CUT.logits) & (column < width)))
    for piece in tl.static_range(len(split)):
        row = (program() * CUT.pieces + piece) * CUT.logits + logit
        tl.store(pieces + row * COLUMNS + columns_from(0, COLUMNS), split[piece], logit < CUT.logits)
    if counters is not None:
        for first in span(program() * 128, counted, tl.num_programs(0).to(tl.int64) * 128):
            index = first + tl.arange(0, 128)
            tl.store(counters + index, 0, index < counted)


def add_split(schedule: Schedule, *, phi: Tensor, cut: Cut, counters: Tensor | None) -> Tensor:
    """Add the launch that splits phi and clears `counters`. Returns the pieces."""
    width = phi.shape[1] // cut.streams
    pieces = schedule.scratch(
        -(-width // cut.part), cut.steps, cut.pieces, cut.logits, cut.columns, dtype=torch.bfloat16
    )
    schedule.launch(
        _split,
        len(pieces) * cut.steps,
        Tiling(power_of_two(cut.logits), cut.columns, 4),
        phi=matrix(phi),
        pieces=pieces,
        counters=counters,
        counted=0 if counters is None else len(counters),
        width=width,
        CUT=cut,
    )
    return pieces


@triton.jit
def project_part(
    x: Streams, pieces: Ptr, sums: Ptr, token: Tile, part: Scalar, tokens: Scalar, width: Scalar, CUT: tl.constexpr
) -> None:
    """Write these tokens' rows of `sums[part]`, which is `[tokens, M + 1]`: its share of m, then of the squares."""
    ROWS: tl.constexpr = token.shape[0]
    COLUMNS: tl.constexpr = CUT.columns
    GROUP: tl.constexpr = CUT.group
    M: tl.constexpr = CUT.logits
    PIECES: tl.constexpr = CUT.pieces
    SIZE: tl.constexpr = M * COLUMNS
    inside, own = token < tokens, sums + (part * tokens + token) * (M + 1)
    # Only scalars change from step to step, and the masks compare in 32 bits.
    column, left = columns_from(0, COLUMNS), tl.minimum(width - part * CUT.part, CUT.part).to(tl.int32)
    x_at = x[0] + token * x[1] + part * CUT.part + column
    for first in range(0, M, GROUP):
        logit = columns_from(first, GROUP)
        phi_at = pieces + part * (CUT.steps * PIECES * SIZE) + (logit * COLUMNS + rows_from(0, COLUMNS))
        m, squares = tl.zeros((ROWS, GROUP), tl.float32), tl.zeros((ROWS, COLUMNS // 2), tl.float32)
        for step in range(CUT.steps):
            i, start = _place(step, CUT)
            v = tl.load(x_at + (tl.cast(i, tl.int64) * x[2] + start), inside & (column < left - start), other=0.0)
            weights = ()
            for piece in tl.static_range(PIECES):
                weights += (tl.load(phi_at + piece * SIZE, logit < M, other=0.0),)  # type: ignore[assignment]
            m += product(pieces_of(v), weights)
            even, odd = unzip(tl.reshape(bits_of(widen(v)), ROWS, COLUMNS // 2, 2))  # neighbours share a sum
            even, odd = float_of(even), float_of(odd)
            squares = tl.fma(odd, odd, tl.fma(even, even, squares))
            phi_at += PIECES * SIZE
        tl.store(own + logit, m, inside & (logit < M))
        tl.store(own + M, add_neighbours(squares, 1), inside)


@triton.jit
def add_parts(
    sums: Ptr, token: Tile, inside: Tile, index: Tile, tokens: Scalar, parts: Scalar, M: tl.constexpr
) -> Tile:
    """Add up these entries of the tokens' rows of `sums`, in the order of the parts."""
    at, total = sums + token * (M + 1) + index, tl.zeros((token.shape[0], index.shape[1]), tl.float32)
    for _ in span(0, parts, 1, loop_unroll_factor=16):
        total += tl.load(at, inside & (index <= M), other=0.0)
        at += tl.cast(tokens, tl.int64) * (M + 1)
    return total

"""m = phi @ v and the sum of v's squares, on the matrix units.

A program takes 64 tokens and a *part* of one stream's columns, so that even one token keeps several multiprocessors
busy. The parts depend on the width alone, and so a token's bits do not depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.operands import Streams, as_streams, stream
from uncann.runtime.gpu.floats import widen
from uncann.runtime.gpu.launch import Tiling, architecture, launch, matrix, power_of_two
from uncann.runtime.gpu.products import pieces_of, product
from uncann.runtime.gpu.tiles import Matrix, Ptr, Scalar, add_neighbours, columns_from, count_tiles, load_raw, rows_from

_PART = 2048  # its sums are 100 bytes a token, written and read again: 5% of the 4 KiB that they come from
_LOGITS = 32


def projection_tiling(architecture: int) -> Tiling:
    """64 tokens are the rows of one Hopper matrix instruction. Each stage is 16 KiB of shared memory for bfloat16."""
    return Tiling(64, 64, 4, stages=3) if architecture else Tiling(64, 512, 4)


@triton.jit
def _project(
    x: Streams,
    phi: Matrix,
    sums: Ptr,
    tokens: Scalar,
    width: Scalar,
    N: tl.constexpr,
    M: tl.constexpr,
    LOGITS: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs that read the same tokens are neighbours."""
    GROUPS: tl.constexpr = (M + LOGITS - 1) // LOGITS
    per_stream = tl.cast(count_tiles(width, STEPS * COLUMNS), tl.int32)
    group, rest = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    part, band = rest % (N * per_stream), (rest // (N * per_stream)).to(tl.int64)
    i, start = (part // per_stream).to(tl.int64), (part % per_stream).to(tl.int64) * (STEPS * COLUMNS)
    token, logit = rows_from(band * ROWS, ROWS), columns_from(group.to(tl.int64) * LOGITS, LOGITS)
    source, weights = stream(x, i), (phi[0] + i * width, phi[1])

    m, squares = tl.zeros((ROWS, LOGITS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        column, down = columns_from(start + step * COLUMNS, COLUMNS), rows_from(start + step * COLUMNS, COLUMNS)
        v = load_raw(source, token, column, (token < tokens) & (column < width))
        m += product(pieces_of(v), pieces_of(load_raw(weights, logit, down, (logit < M) & (down < width))))
        squares = tl.fma(widen(v), widen(v), squares)

    own = sums + (token * N * per_stream + part) * (M + 1)
    tl.store(own + logit, m, (token < tokens) & (logit < M))
    # One group writes the squares. Triton 3.9's interpreter cannot take a comparison of scalars into a mask.
    tl.store(own + M, add_neighbours(squares, 1), token < tl.where(group == 0, tokens, 0))


def project(x: Tensor, phi: Tensor) -> Tensor:
    """`[tokens, parts, M + 1]`: each part's share of m, and then of the squares."""
    tokens, (n, width), logits = x.shape[:-2].numel(), x.shape[-2:], len(phi)
    tiling = projection_tiling(architecture(x))
    steps = -(-min(power_of_two(width), _PART) // tiling.columns)
    parts, at_once = n * -(-width // (steps * tiling.columns)), min(max(power_of_two(logits), 16), _LOGITS)
    sums = x.new_empty((tokens, parts, logits + 1), dtype=torch.float32)
    programs = tiling.tiles(tokens, 1) * parts * -(-logits // at_once)
    launch(_project, programs, tiling, as_streams(x), matrix(phi), sums, tokens, width, n, logits, at_once, steps)
    return sums

"""The gradients of x and phi, on the matrix units:

    grad_x   = w @ phi + outer(mix, grad_h_in) - shrink * v
    grad_phi = w^T @ v

A token's `w` comes in three pieces, and its `mix` has `shrink` behind it. A program takes some columns of one stream
over a run of tokens. It keeps their part of phi and of grad_phi on the chip, so nothing is added atomically and the
bits repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.operands import Streams, as_streams, stream
from uncann.mhc.gpu.post import Pipeline
from uncann.runtime.gpu.floats import widen
from uncann.runtime.gpu.launch import Tiling, matrix, power_of_two
from uncann.runtime.gpu.products import pieces_of, product
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    columns_from,
    load,
    load_flat,
    load_raw,
    locate,
    rows_from,
    store,
)

_RUN = 1024  # tokens. Each run costs a copy of grad_phi, which is as large as 48 tokens of bfloat16.

_SETTINGS = Settings("mhc_projection_backward", Pipeline(2), Pipeline(3), Pipeline(1))


def _tiling(logits: int, architecture: int, stages: int) -> Tiling:
    """The tile for so many `logits`, which are padded to a power of two.

    Only Hopper feeds its matrix units from shared memory alone. Elsewhere the pieces take registers, or tensor memory
    and its staging, and so half the tokens must do.
    """
    if not architecture:
        return Tiling(64, 512, 4)
    if architecture == 90:
        return Tiling(64, 64, 4 if logits <= 32 else 8, stages if logits <= 64 else 1)
    return Tiling(32, 64 if logits <= 64 else 32, 8, min(stages, 2))


@triton.jit
def _backward(
    x: Streams,
    phi: Matrix,
    w: Ptr,
    mix: Ptr,
    grad_h_in: Matrix,
    carried: Streams,
    grad_x: Streams,
    partials: Ptr,
    tokens: Scalar,
    width: Scalar,
    N: tl.constexpr,
    M: tl.constexpr,
    LOGITS: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write grad_x plus `carried`, and the run's grad_phi to `partials`, `[runs, M, n * width]`. Either may be None."""
    band, start = locate(width, COLUMNS)
    run, i, column = band // N, band % N, columns_from(start, COLUMNS)
    across, down = columns_from(0, LOGITS), rows_from(tl.full((), 0, tl.int64), LOGITS)
    weights = pieces_of(load_raw(phi, down, i * width + column, (down < M) & (column < width)))
    grad_phi = tl.zeros((COLUMNS, LOGITS), tl.float32)  # transposed: the matrix units want 64 rows
    for step in range(STEPS):
        token = rows_from((run * STEPS + step) * ROWS, ROWS)
        inside, w_at, mix_at = token < tokens, w + token * 3 * LOGITS + across, mix + token * (N + 1)
        mask = inside & (column < width)
        pieces = [tl.load(w_at + piece * LOGITS, inside, other=0.0) for piece in (0, 1, 2)]
        v, upstream = load_raw(stream(x, i), token, column, mask), load(grad_h_in, token, column, mask)
        total = tl.fma(upstream, load_flat(mix_at, i, inside), product(pieces, weights))
        total = tl.fma(widen(v), -load_flat(mix_at, N, inside), total)
        if carried is not None:
            total += load(stream(carried, i), token, column, mask)
        store(stream(grad_x, i), token, column, mask, total)
        if partials is not None:
            grad_phi += product(pieces_of(tl.trans(v)), pieces)
    if partials is not None:
        at = partials + ((run * M + down) * N + i) * width + column
        tl.store(at, tl.trans(grad_phi), (down < M) & (column < width))


def new_terms(schedule: Schedule, x: Tensor, logits: int) -> tuple[Tensor, Tensor]:
    """Make room for `w`, padded with zeros to a size that the matrix units take, and for `mix`."""
    tokens, n = x.shape[:-2].numel(), x.shape[-2]
    w = schedule.scratch(tokens, 3, max(power_of_two(logits), 16), dtype=torch.bfloat16, zeros=True)
    return w, schedule.scratch(tokens, n + 1)


def _add_runs(partials: Tensor, grad_phi: Tensor) -> None:
    grad_phi.copy_(partials.sum(0))


def add_projection_backward(
    schedule: Schedule,
    *,
    x: Tensor,
    phi: Tensor,
    w: Tensor,
    mix: Tensor,
    grad_h_in: Tensor,
    carried: Tensor | None,
    grad_x: Tensor,
    grad_phi: Tensor | None,
) -> None:
    tokens, (n, width), padded = len(w), x.shape[-2:], w.shape[-1]
    tiling = _tiling(
        padded, schedule.gpu.architecture, schedule.choose(_SETTINGS, tokens, width, x.dtype, len(phi)).stages
    )
    steps = -(-min(power_of_two(tokens), _RUN if schedule.gpu.architecture else 128) // tiling.rows)
    runs = -(-tokens // (steps * tiling.rows))
    partials = None if grad_phi is None else schedule.scratch(runs, *phi.shape)
    schedule.launch(
        _backward,
        runs * n * tiling.tiles(1, width),
        tiling,
        x=as_streams(x),
        phi=matrix(phi),
        w=w,
        mix=mix,
        grad_h_in=matrix(grad_h_in),
        carried=as_streams(carried),
        grad_x=as_streams(grad_x),
        partials=partials,
        tokens=tokens,
        width=width,
        N=n,
        M=len(phi),
        LOGITS=padded,
        STEPS=steps,
    )
    if grad_phi is not None:
        schedule.then(_add_runs, partials=partials, grad_phi=grad_phi)

"""Sinkhorn's iteration and its gradient in Triton.

Coefficients are tiles of `[tokens, P, P]` for a matrix and `[tokens, 1, P]` for gates, where P is n rounded up to a
power of two. The padding is zero throughout. Steps that the backward pass needs go to a *history*, a program's own
scratch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from uncann.runtime.definition import Run
from uncann.runtime.forms import form_of
from uncann.runtime.gpu.floats import Tile, exp, narrow, reciprocal
from uncann.runtime.gpu.launch import Tiling, as_float32, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import Ptr, Scalar, load_flat, program
from uncann.runtime.staging import contiguous

_HISTORY_BYTES = 64 << 20


class _Entries(NamedTuple):
    """A candidate: how many entries of the matrices a program takes. That does not change the order of a sum."""

    entries: int


# The steps depend on each other, so only many programs can hide them: each is one warp, with a few entries a thread.
_SETTINGS = Settings("sinkhorn", _Entries(64), _Entries(32), _Entries(128))


def coefficient_tiling(schedule: Schedule, tokens: int, n: int) -> Tiling:
    side = power_of_two(n)
    if not schedule.gpu.architecture:
        return Tiling(min(power_of_two(tokens), 256), side, 1)
    return Tiling(max(schedule.choose(_SETTINGS, tokens, n * n).entries // side**2, 1), side, 1)


def new_histories(schedule: Schedule, tokens: int, tiling: Tiling, iters: int) -> Tensor:
    """Make a history for each program. There are as many as have work, within a limit on memory."""
    size = 2 * iters * tiling.rows * tiling.columns * (tiling.columns + 1)
    return schedule.scratch(min(tiling.tiles(tokens, 1), max(_HISTORY_BYTES // (4 * size), 1)), size)


@triton.jit
def tokens_from(first: Scalar, ROWS: tl.constexpr) -> Tile:
    return first + tl.arange(0, ROWS)[:, None, None]


@triton.jit
def gate_entries(N: tl.constexpr, P: tl.constexpr) -> tuple[Tile, Tile]:
    """The index of each entry of a tile of gates, and whether it is real and not padding."""
    j = tl.arange(0, P)[None, None, :]
    return j, j < N


@triton.jit
def matrix_entries(N: tl.constexpr, P: tl.constexpr) -> tuple[Tile, Tile]:
    i, j = tl.arange(0, P)[None, :, None], tl.arange(0, P)[None, None, :]
    return i * N + j, (i < N) & (j < N)


@triton.jit
def sum_along(v: Tile, AXIS: tl.constexpr) -> Tile:
    """Sum over axis 1 or 2 in a fixed order, and keep that axis."""
    for _ in tl.static_range(3):
        if v.shape[AXIS] > 1:
            if AXIS == 1:
                v = tl.sum(tl.reshape(v, v.shape[0], v.shape[1] // 2, 2, v.shape[2]), 2)
            else:
                v = tl.sum(tl.reshape(v, v.shape[0], v.shape[1], v.shape[2] // 2, 2), 3)
    return v


@triton.jit
def _softmax(z: Tile, real: Tile) -> tuple[Tile, Tile]:
    """The softmax of each row, and the sums that it divided by."""
    e = tl.where(real, exp(z - tl.max(tl.where(real, z, float("-inf")), 2, keep_dims=True)), 0.0)
    sums = sum_along(e, 2)
    return tl.where(real, e * reciprocal(sums), 0.0), sums


@triton.jit
def _normalise(matrix: Tile, real: Tile, eps: Scalar, AXIS: tl.constexpr) -> tuple[Tile, Tile]:
    """One step along an axis. Returns N / S, and S = sum(N) + eps."""
    sums = sum_along(matrix, AXIS) + eps
    return tl.where(real, matrix * reciprocal(sums), 0.0), sums


@triton.jit
def _step_at(steps: tl.tuple, k: Scalar, N: tl.constexpr, P: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """Pointers to N[k] and S[k], each with its mask. `steps` has `[k, tokens, n, n]` and `[k, tokens, n]` arrays."""
    norms, sums, token, tokens = steps
    entry, real = matrix_entries(N, P)
    line = tl.arange(0, P)[None, None, :] if AXIS == 1 else tl.arange(0, P)[None, :, None]
    place, inside = tl.cast(k, tl.int64) * tokens + token, token < tokens
    return norms + place * N * N + entry, inside & real, sums + place * N + line, inside & (line < N)


@triton.jit
def _record(steps: tl.tuple, k: Scalar, matrix: Tile, sums: Tile, N: tl.constexpr, AXIS: tl.constexpr) -> None:
    if steps is not None:
        norms_at, norms_mask, sums_at, sums_mask = _step_at(steps, k, N, matrix.shape[1], AXIS)
        tl.store(norms_at, matrix, norms_mask)
        tl.store(sums_at, sums, sums_mask)


@triton.jit
def iterate(z: Tile, steps: tl.tuple, iters: Scalar, eps: Scalar, N: tl.constexpr) -> Tile:
    """Run Sinkhorn's iteration on the logits `z`, and return its result. Every step goes to `steps`, unless None."""
    _, real = matrix_entries(N, z.shape[1])
    matrix, rows = _softmax(z, real)
    matrix = tl.where(real, matrix + eps, 0.0)
    _record(steps, 0, matrix, rows + eps, N, 2)
    matrix, columns = _normalise(matrix, real, eps, 1)
    _record(steps, 1, matrix, columns, N, 1)
    k = 2
    while k < 2 * iters:
        matrix, rows = _normalise(matrix, real, eps, 2)
        _record(steps, k, matrix, rows, N, 2)
        matrix, columns = _normalise(matrix, real, eps, 1)
        _record(steps, k + 1, matrix, columns, N, 1)
        k += 2
    return matrix


@triton.jit
def _normalise_backward(g: Tile, steps: tl.tuple, k: Scalar, N: tl.constexpr, AXIS: tl.constexpr) -> Tile:
    """G = (G - sum(G * N[k])) / S[k]"""
    norms_at, real, sums_at, sums_mask = _step_at(steps, k, N, g.shape[1], AXIS)
    dot = sum_along(g * tl.load(norms_at, real, other=0.0), AXIS)
    return tl.where(real, (g - dot) * reciprocal(tl.load(sums_at, sums_mask, other=1.0)), 0.0)


@triton.jit
def differentiate(z: Tile, g: Tile, histories: Ptr, iters: Scalar, eps: Scalar, N: tl.constexpr) -> Tile:
    """The gradient of the logits `z`, from `g`, that of the result."""
    ROWS: tl.constexpr = z.shape[0]
    P: tl.constexpr = z.shape[1]
    history = histories + program() * (2 * ROWS * P * (P + 1)) * iters
    steps = (history, history + 2 * ROWS * P * P * iters, tokens_from(0, ROWS), ROWS)
    tl.debug_barrier()  # one thread may read what another writes, here and in the program's last group
    iterate(z, steps, iters, eps, N)
    tl.debug_barrier()
    k = tl.cast(2 * iters - 1, tl.int32)
    while k > 1:
        g = _normalise_backward(_normalise_backward(g, steps, k, N, 1), steps, k - 1, N, 2)
        k -= 2
    g = _normalise_backward(g, steps, 1, N, 1)
    # dz = P * (G - sum_j(G * P)), with P the softmax
    p, _ = _softmax(z, matrix_entries(N, P)[1])
    return p * (g - sum_along(g * p, 2))


@triton.jit(do_not_specialize=["iters"])
def _sinkhorn(
    logits: Ptr,
    grad: Ptr,
    out: Ptr,
    histories: Ptr,
    tokens: Scalar,
    iters: Scalar,
    eps: Scalar,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sinkhorn's forward pass, or with `grad` and `histories` its backward pass."""
    entry, real = matrix_entries(N, COLUMNS)
    first, epsilon = program() * ROWS, tl.cast(eps, tl.float32)
    while first < tokens:
        token = tokens_from(first, ROWS)
        index, mask = token * N * N + entry, (token < tokens) & real
        z = load_flat(logits, index, mask)
        if grad is None:
            result = iterate(z, None, iters, epsilon, N)
        else:
            result = differentiate(z, load_flat(grad, index, mask), histories, iters, epsilon, N)
        tl.store(out + index, narrow(result, out.dtype.element_ty), mask)
        first += tl.num_programs(0).to(tl.int64) * ROWS


def _prepare(*, logits: Tensor, grad: Tensor | None = None, out: Tensor, iters: int, eps: float) -> Run:
    schedule = Schedule(logits)
    logits, grad = schedule.reads(contiguous(logits), contiguous(grad))
    (out,) = schedule.writes(contiguous(out))
    tokens, n = logits.shape[:-2].numel(), logits.shape[-1]
    tiling = coefficient_tiling(schedule, tokens, n)
    histories = None if grad is None else new_histories(schedule, tokens, tiling, int(iters))
    schedule.launch(
        _sinkhorn,
        tiling.tiles(tokens, 1) if histories is None else len(histories),
        tiling,
        logits=logits,
        grad=grad,
        out=out,
        histories=histories,
        tokens=tokens,
        iters=int(iters),
        eps=as_float32(eps),
        N=n,
    )
    return schedule.finish()


sinkhorn = form_of(_prepare, "logits", "out", "iters eps")
sinkhorn_backward = form_of(_prepare, "logits grad", "out", "iters eps")

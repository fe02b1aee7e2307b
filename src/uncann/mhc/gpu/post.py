"""`mhc_post` and its gradient in Triton. Each is one pass, bound by memory."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.operands import AS_USUAL, Streams, as_streams, load_streams, stream
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile, widen
from uncann.runtime.gpu.launch import Streaming, Tiling, matrix, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import (
    Matrix,
    Ptr,
    Scalar,
    add_neighbours,
    columns_from,
    load,
    load_flat,
    locate,
    program,
    rows_from,
    span,
    store,
)
from uncann.runtime.staging import dense, rows, streams

LANES = tl.constexpr(32)


class Pipeline(NamedTuple):
    """A candidate for a loop along a token's streams. The tile is no setting, since it orders the sums."""

    stages: int


PIPELINES = Pipeline(3), Pipeline(1), Pipeline(2), Pipeline(4)

# 1024 elements give each thread one load from each of the n + 1 rows.
_FORWARD = Settings("mhc_post", Streaming(1024), Streaming(2048), Streaming(2048, warps=8), Streaming(512, warps=2))
_BACKWARD = Settings("mhc_post_backward", *PIPELINES)


def token_tiling(schedule: Schedule, settings: Settings[Pipeline], x: Tensor) -> Tiling:
    """The tiling for sums along a token's streams: one warp a token, so that no sum crosses warps."""
    tokens, (n, width) = x.shape[:-2].numel(), x.shape[-2:]
    together = 1 if schedule.gpu.architecture else min(power_of_two(tokens), 256)
    return Tiling(together, 256 if n <= 4 else 128, 1, schedule.choose(settings, tokens, width, x.dtype, n).stages)


@triton.jit
def zero_sums(COUNT: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Start so many dot products, in each of which every thread of a warp keeps a partial sum."""
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((ROWS, LANES), tl.float32),)  # type: ignore[assignment]
    return sums


@triton.jit
def add_products(sums: Tile, a: Tile, b: Tile) -> Tile:
    return sums + add_neighbours(a * b, LANES)


@triton.jit
def post_tile(
    x: Streams,
    h_res: Ptr,
    h_out: Matrix,
    h_post: Ptr,
    out: Streams,
    token: Tile,
    inside: Tile,
    column: Tile,
    width: Scalar,
    N: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """Write a tile of each new stream. EVICTION is the caches' policy for what is read."""
    mask = inside & (column < width)
    sources = load_streams(x, token, column, mask, N, EVICTION)  # all are read before any is written: out may be x
    update = widen(tl.load(h_out[0] + token * h_out[1] + column, mask, other=0.0, eviction_policy=EVICTION))
    for j in tl.static_range(N):
        # out[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i], from left to right, with each product rounded
        total = update * load_flat(h_post, token * N + j, inside)
        if h_res is None:
            total += sources[j]
        else:
            for i in tl.static_range(N):
                total += sources[i] * load_flat(h_res, (token * N + i) * N + j, inside)
        store(stream(out, j), token, column, mask, total)


@triton.jit
def _post(
    x: Streams,
    h_res: Ptr,
    h_out: Matrix,
    h_post: Ptr,
    out: Streams,
    tokens: Scalar,
    width: Scalar,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band, start = locate(width, COLUMNS)
    token = rows_from(band * ROWS, ROWS)
    post_tile(x, h_res, h_out, h_post, out, token, token < tokens, columns_from(start, COLUMNS), width, N, AS_USUAL)


@triton.jit
def _load_weights(weights: Ptr, token: Tile, inside: Tile, COUNT: tl.constexpr) -> tl.tuple:
    loaded = ()
    for index in tl.static_range(COUNT):
        loaded += (load_flat(weights, token * COUNT + index, inside),)  # type: ignore[assignment]
    return loaded


@triton.jit
def _weigh(g: tl.tuple, weights: tl.tuple, FIRST: tl.constexpr) -> Tile:
    total = g[0] * weights[FIRST]
    for j in tl.static_range(1, len(g)):
        total = tl.fma(g[j], weights[FIRST + j], total)
    return total


@triton.jit
def _backward(
    x: Streams,
    h_res: Ptr,
    h_out: Matrix,
    h_post: Ptr,
    grad: Streams,
    grad_x: Streams,
    grad_h_res: Ptr,
    grad_h_out: Matrix,
    grad_h_post: Ptr,
    tokens: Scalar,
    width: Scalar,
    N: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = rows_from(program() * ROWS, ROWS)
    inside, sums = token < tokens, zero_sums(N * N + N, ROWS)
    gates = _load_weights(h_post, token, inside, N)
    mixing = () if h_res is None else _load_weights(h_res, token, inside, N * N)
    for start in span(0, tl.cast(width, tl.int64), COLUMNS, num_stages=STAGES):
        column = columns_from(start, COLUMNS)
        mask = inside & (column < width)
        g = load_streams(grad, token, column, mask, N)
        sources = load_streams(x, token, column, mask, N) + (load(h_out, token, column, mask),)  # noqa: RUF005
        # grad_h_res[i, j] = x[i] . g[j]; grad_h_post[j] = h_out . g[j]
        added = ()
        for index in tl.static_range(N * N + N):
            added += (add_products(sums[index], sources[index // N], g[index % N]),)  # type: ignore[assignment]
        sums = added
        # grad_x[i] = sum_j h_res[i, j] * g[j]; grad_h_out = sum_j h_post[j] * g[j]
        for i in tl.static_range(N):
            store(stream(grad_x, i), token, column, mask, g[i] if h_res is None else _weigh(g, mixing, i * N))
        store(grad_h_out, token, column, mask, _weigh(g, gates, 0))
    for index in tl.static_range(N * N):
        tl.store(grad_h_res + token * N * N + index, add_neighbours(sums[index], 1), inside)
    for j in tl.static_range(N):
        tl.store(grad_h_post + token * N + j, add_neighbours(sums[N * N + j], 1), inside)


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, out: Tensor) -> Run:
    schedule = Schedule(x)
    x, h_res, h_out, h_post = schedule.reads(streams(x), dense(h_res), rows(h_out), dense(h_post))
    (out,) = schedule.writes(streams(out))
    tokens, (n, width) = x.shape[:-2].numel(), x.shape[-2:]
    tiling = schedule.flat_tiling(_FORWARD, tokens, width, x.dtype, n)
    schedule.launch(
        _post,
        tiling.tiles(tokens, width),
        tiling,
        x=as_streams(x),
        h_res=h_res,
        h_out=matrix(h_out),
        h_post=h_post,
        out=as_streams(out),
        tokens=tokens,
        width=width,
        N=n,
    )
    return schedule.finish()


def mhc_post_backward(
    x: Tensor,
    h_res: Tensor | None,
    h_out: Tensor,
    h_post: Tensor,
    grad: Tensor,
    grad_x: Tensor,
    grad_h_res: Tensor,
    grad_h_out: Tensor,
    grad_h_post: Tensor,
) -> Run:
    schedule = Schedule(x)
    x, h_res, h_out, h_post, grad = schedule.reads(streams(x), dense(h_res), rows(h_out), dense(h_post), streams(grad))
    grad_x, grad_h_res = schedule.writes(streams(grad_x), dense(grad_h_res))
    grad_h_out, grad_h_post = schedule.writes(rows(grad_h_out), dense(grad_h_post))
    tokens, (n, width) = x.shape[:-2].numel(), x.shape[-2:]
    tiling = token_tiling(schedule, _BACKWARD, x)
    schedule.launch(
        _backward,
        tiling.tiles(tokens, 1),
        tiling,
        x=as_streams(x),
        h_res=h_res,
        h_out=matrix(h_out),
        h_post=h_post,
        grad=as_streams(grad),
        grad_x=as_streams(grad_x),
        grad_h_res=grad_h_res,
        grad_h_out=matrix(grad_h_out),
        grad_h_post=grad_h_post,
        tokens=tokens,
        width=width,
        N=n,
        STAGES=tiling.stages,
    )
    return schedule.finish()

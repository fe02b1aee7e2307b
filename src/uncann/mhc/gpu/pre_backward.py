"""The gradient of pre + Sinkhorn in Triton, from x and the saved m and r.

One kernel correlates the streams with h_in's gradient. The next runs the Sinkhorn steps again, and works back to the
gradient of m. `projection_backward` does the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.coefficients import logits_of, to_logits
from uncann.mhc.gpu.operands import Streams, as_streams, load_streams
from uncann.mhc.gpu.post import PIPELINES, add_products, token_tiling, zero_sums
from uncann.mhc.gpu.projection_backward import add_projection_backward, new_terms
from uncann.mhc.gpu.sinkhorn import coefficient_tiling, differentiate, new_histories, sum_along, tokens_from
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import Tile, sigmoid, widen
from uncann.runtime.gpu.launch import as_float32, matrix
from uncann.runtime.gpu.products import pieces_of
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
    program,
    rows_from,
    span,
)
from uncann.runtime.staging import Need, contiguous, dense, rows, streams

_CORRELATING = Settings("mhc_correlate", *PIPELINES)


@triton.jit
def _correlate(
    x: Streams,
    grad_h_in: Matrix,
    grad_mix: Ptr,
    tokens: Scalar,
    width: Scalar,
    N: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad_mix = x @ grad_h_in"""
    token = rows_from(program() * ROWS, ROWS)
    inside, sums = token < tokens, zero_sums(N, ROWS)
    for start in span(0, tl.cast(width, tl.int64), COLUMNS, num_stages=STAGES):
        column = columns_from(start, COLUMNS)
        mask = inside & (column < width)
        sources, g = load_streams(x, token, column, mask, N), load(grad_h_in, token, column, mask)
        added = ()
        for i in tl.static_range(N):
            added += (add_products(sums[i], sources[i], g),)  # type: ignore[assignment]
        sums = added
    for i in tl.static_range(N):
        tl.store(grad_mix + token * N + i, add_neighbours(sums[i], 1), inside)


@triton.jit
def _load_or_zero(source: Ptr, index: Tile, mask: Tile) -> Tile:
    return tl.zeros(index.shape, tl.float32) if source is None else load_flat(source, index, mask)


@triton.jit(do_not_specialize=["iters"])
def _gates_backward(
    alpha: Ptr,
    bias: Ptr,
    pre_mix: Ptr,
    saved_m: Ptr,
    saved_r: Ptr,
    grad_h_post: Ptr,
    grad_h_res: Ptr,
    grad_h_pre: Ptr,
    grad_mix: Ptr,
    w: Ptr,
    mix: Ptr,
    shares: Ptr,
    histories: Ptr,
    tokens: Scalar,
    inverse_length: Scalar,
    iters: Scalar,
    hc_eps: Scalar,
    N: tl.constexpr,
    M: tl.constexpr,
    LOGITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Work back from the coefficients to `w` and `mix`, the terms of `projection_backward`.

    A token's row of `shares` gets its part of the gradients of bias, and then of alpha.
    """
    KINDS: tl.constexpr = 1 if M == N else 3
    first, eps = program() * ROWS, tl.cast(hc_eps, tl.float32)
    while first < tokens:
        token = tokens_from(first, ROWS)
        inside, mix_at, share_at = token < tokens, mix + token * (N + 1), shares + token * (M + KINDS)
        r, dot = load_flat(saved_r, token, inside), tl.zeros((ROWS, 1, 1), tl.float32)
        for KIND in tl.static_range(KINDS):
            entry, logit, real = logits_of(KIND, N, COLUMNS)
            mask = inside & real
            m = load_flat(saved_m, token * M + logit, mask)
            z = to_logits(m, r, alpha, bias, logit, real, KIND)
            if KIND == 2:
                dz = differentiate(z, _load_or_zero(grad_h_res, token * N * N + entry, mask), histories, iters, eps, N)
            else:
                gate, opening = token * N + entry, sigmoid(z)
                if KIND == 1:
                    dz = 2.0 * _load_or_zero(grad_h_post, gate, mask)
                elif pre_mix is None:
                    dz = _load_or_zero(grad_h_pre, gate, mask) + load_flat(grad_mix, gate, mask)
                    tl.store(mix_at + entry, opening + eps, mask)
                else:
                    dz = _load_or_zero(grad_h_pre, gate, mask)
                    tl.store(mix_at + entry, load_flat(pre_mix, gate, mask), mask)
                dz *= opening * sigmoid(-z)  # 1 - opening would cancel
            # With u = dz * a: w = r * u, and shrink = r^3 * dot(u, m) / (n * D)
            scale, by_alpha = widen(tl.load(alpha + KIND)), sum_along(sum_along(dz * (m * r), 2), 1)
            tl.store(share_at + logit, dz, mask)
            tl.store(share_at + M + KIND, by_alpha, inside)
            pieces = pieces_of(dz * (r * scale))
            for piece in tl.static_range(3):
                tl.store(w + (token * 3 + piece) * LOGITS + logit, pieces[piece], mask)
            dot += by_alpha * scale
        tl.store(mix_at + N, dot * r * r * tl.cast(inverse_length, tl.float32), inside)
        first += tl.num_programs(0) * ROWS


def _add_shares(shares: Tensor, grad_alpha: Tensor, grad_bias: Tensor) -> None:
    totals = shares.sum(0, dtype=torch.float64)
    grad_bias.copy_(totals[: len(grad_bias)])
    grad_alpha.copy_(totals[len(grad_bias) :])


def mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None,
    m: Tensor,
    r: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor | None,
    grad_h_res: Tensor | None,
    grad_h_pre: Tensor | None,
    carried: Tensor | None,
    grad_x: Tensor,
    grad_phi: Tensor,
    grad_alpha: Tensor,
    grad_bias: Tensor,
    grad_mix: Tensor,
    iters: int,
    hc_eps: float,
    with_phi: bool,
) -> Run:
    schedule = Schedule(x)
    x, phi, alpha, bias = schedule.reads(streams(x), rows(phi), contiguous(alpha), contiguous(bias))
    pre_mix, m, r, grad_h_in = schedule.reads(dense(pre_mix), dense(m), dense(r), rows(grad_h_in))
    grad_h_post, grad_h_res, grad_h_pre = schedule.reads(dense(grad_h_post), dense(grad_h_res), dense(grad_h_pre))
    (carried,) = schedule.reads(streams(carried))
    grad_x, grad_phi = schedule.writes(streams(grad_x), Need(grad_phi))
    grad_alpha, grad_bias, grad_mix = schedule.writes(Need(grad_alpha), Need(grad_bias), dense(grad_mix))
    tokens, (n, width), logits = x.shape[:-2].numel(), x.shape[-2:], len(phi)

    tiling = token_tiling(schedule, _CORRELATING, x)
    schedule.launch(
        _correlate,
        tiling.tiles(tokens, 1),
        tiling,
        x=as_streams(x),
        grad_h_in=matrix(grad_h_in),
        grad_mix=grad_mix,
        tokens=tokens,
        width=width,
        N=n,
        STAGES=tiling.stages,
    )

    tiling = coefficient_tiling(schedule, tokens, n)
    histories, (w, mix) = new_histories(schedule, tokens, tiling, int(iters)), new_terms(schedule, x, logits)
    shares = schedule.scratch(tokens, logits + len(alpha))
    schedule.launch(
        _gates_backward,
        len(histories),
        tiling,
        alpha=alpha,
        bias=bias,
        pre_mix=pre_mix,
        saved_m=m,
        saved_r=r,
        grad_h_post=grad_h_post,
        grad_h_res=grad_h_res,
        grad_h_pre=grad_h_pre,
        grad_mix=grad_mix,
        w=w,
        mix=mix,
        shares=shares,
        histories=histories,
        tokens=tokens,
        inverse_length=1 / (n * width),
        iters=int(iters),
        hc_eps=as_float32(hc_eps),
        N=n,
        M=logits,
        LOGITS=w.shape[-1],
    )
    schedule.then(_add_shares, shares=shares, grad_alpha=grad_alpha, grad_bias=grad_bias)
    add_projection_backward(
        schedule,
        x=x,
        phi=phi,
        w=w,
        mix=mix,
        grad_h_in=grad_h_in,
        carried=carried,
        grad_x=grad_x,
        grad_phi=grad_phi if with_phi else None,
    )
    return schedule.finish()

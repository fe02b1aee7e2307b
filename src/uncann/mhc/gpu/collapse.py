"""From a token's partial sums to its gates h_pre, and the collapse of its streams by them. `sweep` inlines both."""

from typing import NamedTuple

import triton
import triton.language as tl

from uncann.mhc.gpu.coefficients import to_logits
from uncann.mhc.gpu.operands import LAST_USE, Streams, load_streams
from uncann.mhc.gpu.projection import add_parts
from uncann.runtime.gpu.floats import Tile, narrow, reciprocal, sigmoid
from uncann.runtime.gpu.tiles import Matrix, Ptr, Scalar, load_flat


class Gating(NamedTuple):
    """What turns the partial sums into m, r and h_pre, and where those go."""

    alpha: Ptr
    bias: Ptr
    m: Ptr
    r: Ptr
    h_pre: Ptr
    inverse_length: Scalar
    """1 / (n * D)"""
    hc_eps: Scalar
    norm_eps: Scalar


@triton.jit
def gate_tile(
    sums: Ptr, g: Gating, token: Tile, inside: Tile, index: Tile, tokens: Scalar, parts: Scalar, CUT: tl.constexpr
) -> None:
    """Write these tokens' m, r and h_pre. `index` runs over the logits, and then the sum of squares."""
    totals, pre = add_parts(sums, token, inside, index, tokens, parts, CUT.logits), index < CUT.streams
    # r = 1 / sqrt(mean(v * v) + norm_eps)
    mean = tl.sum(tl.where(index == CUT.logits, totals, 0.0), 1, keep_dims=True) * tl.cast(g.inverse_length, tl.float32)
    r = reciprocal(tl.sqrt_rn(mean + tl.cast(g.norm_eps, tl.float32)))
    h_pre = sigmoid(to_logits(totals, r, g.alpha, g.bias, index, pre, 0)) + tl.cast(g.hc_eps, tl.float32)
    tl.store(g.h_pre + token * CUT.streams + index, h_pre, inside & pre)
    tl.store(g.m + token * CUT.logits + index, totals, inside & (index < CUT.logits))
    tl.store(g.r + token, r, inside)


@triton.jit
def collapse_tile(
    x: Streams, mix: Ptr, h_in: Matrix, token: Tile, inside: Tile, column: Tile, width: Scalar, N: tl.constexpr
) -> Tile:
    """Return a tile of h_in in the streams' dtype, and write it unless `h_in` is None. Past `width` it is zero."""
    mask = inside & (column < width)
    sources = load_streams(x, token, column, mask, N, LAST_USE)
    # h_in = sum_i mix[i] * x[i], in ascending order, with each product rounded
    total = sources[0] * load_flat(mix, token * N, inside)
    for i in tl.static_range(1, N):
        total += sources[i] * load_flat(mix, token * N + i, inside)
    rounded = narrow(total, x[0].dtype.element_ty)
    if h_in is not None:
        tl.store(h_in[0] + token * h_in[1] + column, rounded, mask, eviction_policy=LAST_USE)
    return rounded

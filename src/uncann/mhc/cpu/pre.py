"""Pre + Sinkhorn on the CPU, in all its forms: one kernel, which skips what no output asks for.

A group of tokens is read from memory once, for the projection, and again from the cache to be collapsed.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.mhc.cpu.operands import (
    MAX_LOGITS,
    Streams,
    as_streams,
    at_token,
    or_absent,
    staged_by_name,
    stream,
    stream_count,
)
from uncann.mhc.cpu.planes import GROUP, gather, plane, scatter
from uncann.mhc.cpu.projection import TILE_TOKENS, project
from uncann.mhc.cpu.sinkhorn import MAX_SLICE, history_size, iterate, sinkhorn_flops
from uncann.mhc.pre_forms import pre_forms
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import Span, spanwise
from uncann.runtime.cpu.elementary import sigmoid, sqrt
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.job import Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, present, seek
from uncann.runtime.cpu.vector import Vec
from uncann.runtime.definition import Run
from uncann.runtime.staging import dense, rows, streams


class Parameters(NamedTuple):
    phi: Ptr
    alpha: Ptr
    bias: Ptr


class Coefficients(NamedTuple):
    """The outputs of a few floats a token. They are contiguous, and any of them may be absent."""

    h_post: Ptr
    h_res: Ptr
    h_pre: Ptr
    m: Ptr
    r: Ptr
    sums: Ptr
    norms: Ptr


class PreSettings(NamedTuple):
    tokens: int
    group: int
    """The tokens of one item, at most `GROUP`."""
    width: int
    logits: int
    """The rows of phi. The head has only n."""
    iters: int
    hc_eps: float
    norm_eps: float


def settings_for(x: Tensor, phi: Tensor, iters: int, hc_eps: float, norm_eps: float) -> PreSettings:
    tokens = x.shape[:-2].numel()
    each = -(-tokens // torch.get_num_threads())  # a few tokens are shared out. The results do not depend on it.
    group = 1 if each == 1 else min(GROUP, each + -each % TILE_TOKENS)
    return PreSettings(tokens, group, x.shape[-1], phi.shape[0], iters, float(hc_eps), float(norm_eps))


def pre_flops(n: int, settings: PreSettings) -> int:
    return settings.tokens * (2 * settings.logits * n * settings.width + sinkhorn_flops(n, settings.iters))


@inline
def kind_of(logit: int, n: int) -> int:
    """The logit's entry of alpha: 0 for pre, 1 for post and 2 for the residual matrix."""
    return (logit >= n) + (logit >= 2 * n)


@inline
def to_logits(z: Vecs, m: Vecs, r: Vec, alpha: Ptr, bias: Ptr, count: int, n: int) -> None:
    for logit in range(count):
        z[logit] = m[logit] * r * alpha[kind_of(logit, n)] + bias[logit]


@inline
def find_coefficients(
    z: Vecs,
    x: Streams,
    first: int,
    count: int,
    n: int,
    weights: Parameters,
    out: Coefficients,
    scratch: Ptr,
    s: PreSettings,
) -> None:
    """Write the coefficients of `count` tokens from `first` on, and leave h_pre in the first planes of `z`."""
    keep_out_of_line()
    r = vectors(plane(0.0), 1)
    # r = 1 / sqrt(mean(v * v) + norm_eps)
    r[0] = 1.0 / sqrt(
        project(z, at_token(x, first, 0), count, n, s.width, weights.phi, s.logits) / (n * s.width) + s.norm_eps
    )
    scatter(z, s.logits, out.m, first, count)
    scatter(r, 1, out.r, first, count)
    to_logits(z, z, r[0], weights.alpha, weights.bias, s.logits, n)
    for gate in range(min(s.logits, 2 * n)):
        opening = sigmoid(z[gate])
        z[gate] = opening + s.hc_eps if gate < n else 2.0 * opening
    scatter(z, n, out.h_pre, first, count)
    scatter(z + n, n, out.h_post, first, count)
    if present(out.h_res):
        tracing = present(out.norms)
        history = as_vectors(scratch, plane(0.0)) if tracing else vectors(plane(0.0), MAX_SLICE)
        stride = n * n + n if tracing else 0
        scatter(iterate(z + 2 * n, history, stride, n, s.iters, s.hc_eps), n * n, out.h_res, first, count)
        for k in range(2 * s.iters if tracing else 0):
            scatter(history + k * stride, n * n, out.norms, k * s.tokens + first, count)
            scatter(history + (k * stride + n * n), n, out.sums, k * s.tokens + first, count)


@spanwise
def collapse(at: Span, x: Streams, n: int, mix: Vecs, token: int, h_in: Ptr) -> None:
    # h_in = sum_i mix[i] * x[i], in ascending order, with each product rounded
    total = x.first[at] * mix[0, token]
    for i in range(1, n):
        total += stream(x, i)[at] * mix[i, token]
    h_in[at] = total


@Kernel
def _pre(
    start: int,
    stop: int,
    x: Streams,
    weights: Parameters,
    pre_mix: Ptr,
    h_in: Ptr,
    out: Coefficients,
    scratch: Ptr,
    n: int,
    s: PreSettings,
) -> None:
    z = vectors(plane(0.0), MAX_LOGITS)
    for first in range(start * s.group, stop * s.group, s.group):
        count = min(s.group, s.tokens - first)
        find_coefficients(z, x, first, count, n, weights, out, scratch, s)
        if present(pre_mix):
            gather(z, n, pre_mix, first, count)
        for token in range(count):
            collapse(s.width, at_token(x, first + token, 0), n, z, token, seek(h_in, first + token, 0))


def _prepare(
    *,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    h_in: Tensor,
    iters: int = 0,
    hc_eps: float,
    norm_eps: float,
    h_post: Tensor | None = None,
    h_res: Tensor | None = None,
    h_pre: Tensor | None = None,
    m: Tensor | None = None,
    r: Tensor | None = None,
    step_sums: Tensor | None = None,
    step_norms: Tensor | None = None,
) -> Run:
    n, settings = x.shape[-2], settings_for(x, phi, iters, hc_eps, norm_eps)
    scratch = Scratch(0) if step_norms is None else history_size(n, settings.iters)

    def prepare(t: SimpleNamespace) -> Run:
        return _pre.prepare(
            -(-settings.tokens // settings.group),
            as_streams(t.x),
            Parameters(t.phi, t.alpha, t.bias),
            or_absent(t.pre_mix),
            t.h_in,
            Coefficients(*map(or_absent, (t.h_post, t.h_res, t.h_pre, t.m, t.r, t.sums, t.norms))),
            scratch,
            stream_count(n),
            settings,
            traffic=x.nbytes + phi.nbytes + h_in.nbytes,
            flops=pre_flops(n, settings),
        )

    inputs = dict(x=streams(x), phi=rows(phi), alpha=dense(alpha), bias=dense(bias), pre_mix=dense(pre_mix))
    outputs = dict(h_in=rows(h_in), h_post=dense(h_post), h_res=dense(h_res), h_pre=dense(h_pre))
    outputs |= dict(m=dense(m), r=dense(r), sums=dense(step_sums), norms=dense(step_norms))
    return staged_by_name(prepare, inputs, outputs)


(
    mhc_pre_sinkhorn,
    mhc_pre_sinkhorn_mixed,
    mhc_pre_sinkhorn_training,
    mhc_pre_sinkhorn_trace,
    mhc_head,
    mhc_head_training,
) = pre_forms(_prepare)

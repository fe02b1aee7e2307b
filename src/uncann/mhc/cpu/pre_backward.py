"""The gradient of pre + Sinkhorn on the CPU, from x and the saved m and r.

A first kernel goes token by token: it runs the Sinkhorn steps again, and works back to the gradient of m. A second,
`projection_backward`, goes column by column, so that no two threads add to the same entry of phi's gradient.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.mhc.cpu.operands import (
    MAX_LOGITS,
    MAX_STREAMS,
    Streams,
    as_streams,
    at_token,
    or_absent,
    staged_by_name,
    stream,
    stream_count,
)
from uncann.mhc.cpu.planes import GROUP, gather, plane, scatter
from uncann.mhc.cpu.pre import PreSettings, kind_of, to_logits
from uncann.mhc.cpu.projection_backward import TILE_ROWS, partition_for, projection_backward
from uncann.mhc.cpu.sinkhorn import differentiate, history_size, sinkhorn_flops
from uncann.runtime.cpu import pages
from uncann.runtime.cpu.arrays import Vecs, vectors
from uncann.runtime.cpu.blocks import Block, blockwise, register
from uncann.runtime.cpu.elementary import sigmoid
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, present, seek
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.vector import muladd
from uncann.runtime.definition import Run
from uncann.runtime.staging import Need, dense, rows, streams

_MAX_TERMS = MAX_LOGITS + MAX_STREAMS + 1


class Upstream(NamedTuple):
    """The gradients of the outputs. All but the first may be absent."""

    h_in: Ptr
    h_post: Ptr
    h_res: Ptr
    h_pre: Ptr


@blockwise
def _correlate(at: Block, x: Streams, grad_h_in: Ptr, sums: Vecs, n: int) -> None:
    g = grad_h_in[at]
    for i in range(n):
        sums[i] = accumulate_products(sums[i], stream(x, i)[at], g)


@Kernel
def _gates_backward(
    start: int,
    stop: int,
    x: Streams,
    alpha: Ptr,
    bias: Ptr,
    pre_mix: Ptr,
    saved_m: Ptr,
    saved_r: Ptr,
    grad: Upstream,
    grad_mix: Ptr,
    terms: Ptr,
    partials: Ptr,
    scratch: Ptr,
    n: int,
    s: PreSettings,
) -> None:
    """Work back from the coefficients to the `terms` of `projection_backward`. An item is a group of tokens.

    A group's row of `partials` gets its part of the gradients of bias, and then of alpha.
    """
    m, z, dz = vectors(plane(0.0), MAX_LOGITS), vectors(plane(0.0), MAX_LOGITS), vectors(plane(0.0), _MAX_TERMS)
    r, correlations, sums = vectors(plane(0.0), 1), vectors(plane(0.0), MAX_STREAMS), vectors(register(), MAX_STREAMS)
    mix, grad_alpha = dz + s.logits, vectors(plane(0.0), 3)
    for group in range(start, stop):
        first = group * GROUP
        count = min(GROUP, s.tokens - first)
        # grad_mix = x @ grad_h_in
        for i in range(n):
            correlations[i] = plane(0.0)
        for token in range(count):
            for i in range(n):
                sums[i] = register()
            _correlate(s.width, at_token(x, first + token, 0), seek(grad.h_in, first + token, 0), sums, n)
            for i in range(n):
                correlations[i, token] = reduce_sum(sums[i])
        scatter(correlations, n, grad_mix, first, count)

        gather(m, s.logits, saved_m, first, count)
        gather(r, 1, saved_r, first, count)
        to_logits(z, m, r[0], alpha, bias, s.logits, n)
        gather(dz, n, grad.h_pre, first, count)
        if s.logits > n:
            gather(dz + n, n, grad.h_post, first, count)
            gather(dz + 2 * n, n * n, grad.h_res, first, count)
            differentiate(z + 2 * n, dz + 2 * n, scratch, n, s.iters, s.hc_eps)
        gather(mix, n, pre_mix, first, count)
        for gate in range(min(s.logits, 2 * n)):
            opening, closing = sigmoid(z[gate]), sigmoid(0.0 - z[gate])  # 1 - opening would cancel
            if gate >= n:
                dz[gate] *= 2.0
            elif not present(pre_mix):
                dz[gate] += correlations[gate]
                mix[gate] = opening + s.hc_eps
            dz[gate] *= opening * closing

        for lane in range(count, GROUP):  # spare lanes ran on the bias alone, which need not have stayed finite
            for logit in range(s.logits):
                dz[logit, lane] = 0.0
        # With u = dz * a: w = r * u, and shrink = r^3 * dot(u, m) / (n * D)
        own, dot = seek(partials, group, 0), plane(0.0)
        for kind in range(3):
            grad_alpha[kind] = plane(0.0)
        for logit in range(s.logits):
            kind, normed = kind_of(logit, n), m[logit] * r[0]
            own[logit] = reduce_sum(dz[logit])
            grad_alpha[kind] = muladd(dz[logit], normed, grad_alpha[kind])
            dz[logit] *= r[0] * alpha[kind]
            dot = muladd(dz[logit], normed, dot)
        for kind in range(3):
            own[s.logits + kind] = reduce_sum(grad_alpha[kind])
        mix[n] = dot * r[0] / (n * s.width)
        scatter(dz, s.logits + n + 1, terms, first, count)
        if first + count == s.tokens:  # tiles read on into these rows, and leftover bits would be slow subnormals
            for index in range((TILE_ROWS + 1) * (s.logits + n + 1)):
                seek(terms, s.tokens, 0)[index] = 0.0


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
    inputs = dict(x=streams(x), phi=dense(phi), alpha=dense(alpha), bias=dense(bias), pre_mix=dense(pre_mix))
    inputs |= dict(m=dense(m), r=dense(r), grad_h_in=rows(grad_h_in), grad_h_post=dense(grad_h_post))
    inputs |= dict(grad_h_res=dense(grad_h_res), grad_h_pre=dense(grad_h_pre), carried=streams(carried))
    outputs = dict(grad_x=streams(grad_x), grad_phi=dense(grad_phi), grad_alpha=Need(grad_alpha))
    outputs |= dict(grad_bias=Need(grad_bias), grad_mix=dense(grad_mix))
    return staged_by_name(lambda t: _prepare(t, iters, float(hc_eps), with_phi), inputs, outputs)


def _prepare(t: SimpleNamespace, iters: int, hc_eps: float, with_phi: bool) -> Run:
    x, phi = t.x, t.phi
    tokens, (n, width), logits = x.shape[:-2].numel(), x.shape[-2:], len(phi)
    groups, stride, partition = -(-tokens // GROUP), logits + n + 1, partition_for(tokens, n, width, logits)
    shapes = [(tokens + TILE_ROWS + 1, stride), (groups, logits + 3), (partition.runs, *phi.shape)]
    terms, partials, phi_partials = (torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes)
    new_terms, new_partials, new_phi_partials = (pages.allocator(shape, torch.float32) for shape in shapes)

    gates = _gates_backward.prepare(
        groups,
        *(as_streams(x), t.alpha, t.bias, or_absent(t.pre_mix), t.m, t.r),
        Upstream(t.grad_h_in, or_absent(t.grad_h_post), or_absent(t.grad_h_res), or_absent(t.grad_h_pre)),
        *(t.grad_mix, terms, partials, history_size(n, iters), stream_count(n)),
        PreSettings(tokens, GROUP, width, logits, iters, hc_eps, 0.0),
        traffic=x.nbytes + t.grad_h_in.nbytes,
        flops=2 * tokens * sinkhorn_flops(n, iters),
    )
    products = projection_backward.prepare(
        partition.runs * n * partition.panels,
        *(as_streams(x), phi, terms, t.grad_h_in, as_streams(t.carried, x.dtype), as_streams(t.grad_x)),
        *(or_absent(phi_partials if with_phi else None), partition.scratch, stride, n, partition),
        traffic=2 * (x.nbytes + phi.nbytes) + t.grad_h_in.nbytes,
        flops=4 * logits * x.numel(),
    )
    names, summed = [name for name, tensor in vars(t).items() if tensor is not None], with_phi and partition.runs > 1
    upstream = ("grad_h_in", "grad_h_post", "grad_h_res", "grad_h_pre")
    for_gates = ("x", "alpha", "bias", "pre_mix", "m", "r", *upstream, "grad_mix", "terms", "partials")
    for_products = ("x", "phi", "terms", "grad_h_in", "carried", "grad_x", "phi_partials")

    @torch.no_grad()
    def run(*tensors: Tensor) -> None:
        given = dict(zip(names, tensors, strict=True), terms=new_terms(), partials=new_partials())
        if with_phi:
            given["phi_partials"] = new_phi_partials() if summed else given["grad_phi"]
        gates(*[given[name] for name in for_gates if name in given])
        products(*[given[name] for name in for_products if name in given])
        if summed:
            torch.sum(given["phi_partials"], 0, out=given["grad_phi"])
        totals = given["partials"].sum(0, dtype=torch.float64)
        given["grad_bias"].copy_(totals[:logits])
        given["grad_alpha"].copy_(totals[logits : logits + len(given["grad_alpha"])])

    return run

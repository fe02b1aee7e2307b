"""`mhc_post` and its gradient on the CPU. Each is one pass, bound by memory."""

from types import SimpleNamespace

from torch import Tensor

from uncann.mhc.cpu.operands import (
    MAX_MATRIX,
    MAX_STREAMS,
    Streams,
    as_streams,
    at_token,
    or_absent,
    staged_by_name,
    stream,
    stream_count,
)
from uncann.runtime.cpu.arrays import Vecs, vectors
from uncann.runtime.cpu.blocks import SPAN, Block, Span, blockwise, register, spanwise
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, prefetch, present, seek
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.vector import muladd, ordered_like
from uncann.runtime.definition import Run
from uncann.runtime.staging import dense, rows, staged, streams

_MAX_SUMS = MAX_MATRIX + MAX_STREAMS
_AHEAD = 256  # elements. Five rows a power of two apart are more than the hardware prefetches well.


@spanwise
def _mix(at: Span, x: Streams, h_res: Ptr, h_out: Ptr, h_post: Ptr, out: Streams, n: int) -> None:
    sources = vectors(x.first[at], MAX_STREAMS)  # all are read before any is written: out may be x
    for i in range(n):
        prefetch(stream(x, i), at.start + _AHEAD, SPAN)
        sources[i] = stream(x, i)[at]
    prefetch(h_out, at.start + _AHEAD, SPAN)
    update = ordered_like(h_out[at], sources[0])
    for j in range(n):
        # out[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i], from left to right, with each product rounded
        total = update * h_post[j]
        for i in range(n):
            total += sources[i] * h_res[i * n + j]
        stream(out, j)[at] = total


@blockwise
def _add(at: Block, x: Streams, h_out: Ptr, h_post: Ptr, out: Streams, n: int) -> None:
    update = h_out[at]
    for j in range(n):
        stream(out, j)[at] = update * h_post[j] + stream(x, j)[at]


@Kernel
def post_tokens(
    start: int, stop: int, x: Streams, h_res: Ptr, h_out: Ptr, h_post: Ptr, out: Streams, n: int, width: int
) -> None:
    for token in range(start, stop):
        rest = (seek(h_out, token, 0), seek(h_post, 0, token * n), at_token(out, token, 0), n)
        if present(h_res):
            _mix(width, at_token(x, token, 0), seek(h_res, 0, token * n * n), *rest)
        else:
            _add(width, at_token(x, token, 0), *rest)


@blockwise
def _differentiate(
    at: Block,
    x: Streams,
    h_res: Ptr,
    mixes: bool,
    h_out: Ptr,
    h_post: Ptr,
    grad: Streams,
    grad_x: Streams,
    grad_h_out: Ptr,
    sums: Vecs,
    n: int,
) -> None:
    g = vectors(grad.first[at], MAX_STREAMS)
    for j in range(n):
        g[j] = stream(grad, j)[at]
    # grad_x[i] = sum_j h_res[i, j] * g[j]; grad_h_res[i, j] = x[i] . g[j]
    for i in range(n):
        source, total = stream(x, i)[at], g[i]
        for j in range(n):
            sums[i * n + j] = accumulate_products(sums[i * n + j], source, g[j])
        if mixes:
            total = g[0] * h_res[i * n]
            for j in range(1, n):
                total = muladd(g[j], h_res[i * n + j], total)
        stream(grad_x, i)[at] = total
    # grad_h_out = sum_j h_post[j] * g[j]; grad_h_post[j] = h_out . g[j]
    update, total = ordered_like(h_out[at], g[0]), g[0] * h_post[0]
    for j in range(n):
        sums[n * n + j] = accumulate_products(sums[n * n + j], update, g[j])
    for j in range(1, n):
        total = muladd(g[j], h_post[j], total)
    grad_h_out[at] = total


@Kernel
def _backward(
    start: int,
    stop: int,
    x: Streams,
    h_res: Ptr,
    h_out: Ptr,
    h_post: Ptr,
    grad: Streams,
    grad_x: Streams,
    grad_h_res: Ptr,
    grad_h_out: Ptr,
    grad_h_post: Ptr,
    n: int,
    width: int,
) -> None:
    sums = vectors(register(), _MAX_SUMS)
    for token in range(start, stop):
        for index in range(n * n + n):
            sums[index] = register()
        mixing = (seek(h_res, 0, token * n * n), present(h_res), seek(h_out, token, 0), seek(h_post, 0, token * n))
        gradients = (at_token(grad, token, 0), at_token(grad_x, token, 0), seek(grad_h_out, token, 0))
        _differentiate(width, at_token(x, token, 0), *mixing, *gradients, sums, n)
        for index in range(n * n):
            grad_h_res[token * n * n + index] = reduce_sum(sums[index])
        for j in range(n):
            grad_h_post[token * n + j] = reduce_sum(sums[n * n + j])


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, out: Tensor) -> Run:
    def prepare(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, out: Tensor) -> Run:
        tensors = (as_streams(x), or_absent(h_res), h_out, h_post, as_streams(out))
        sizes, traffic = (stream_count(x.shape[-2]), x.shape[-1]), 2 * x.nbytes + h_out.nbytes
        return post_tokens.prepare(x.shape[:-2].numel(), *tensors, *sizes, traffic=traffic)

    return staged(prepare, [streams(x), dense(h_res), rows(h_out), dense(h_post)], [streams(out)])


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
    def prepare(t: SimpleNamespace) -> Run:
        return _backward.prepare(
            x.shape[:-2].numel(),
            *(as_streams(t.x), or_absent(t.h_res), t.h_out, t.h_post, as_streams(t.grad)),
            *(as_streams(t.grad_x), t.grad_h_res, t.grad_h_out, t.grad_h_post),
            *(stream_count(x.shape[-2]), x.shape[-1]),
            traffic=3 * x.nbytes + 2 * h_out.nbytes,
        )

    inputs = dict(x=streams(x), h_res=dense(h_res), h_out=rows(h_out), h_post=dense(h_post), grad=streams(grad))
    outputs = dict(grad_x=streams(grad_x), grad_h_res=dense(grad_h_res))
    outputs |= dict(grad_h_out=rows(grad_h_out), grad_h_post=dense(grad_h_post))
    return staged_by_name(prepare, inputs, outputs)

"""The Sinkhorn iteration and its derivative on planes, and `sinkhorn`'s kernels.

Step k leaves a *slice*: the n * n planes of N[k], and then the n of S[k]. A history holds the slices `stride` planes
apart. With a stride of zero each overwrites the last, which is all that a forward pass needs.
"""

from torch import Tensor

from uncann.mhc.cpu.operands import MAX_MATRIX, MAX_STREAMS, stream_count
from uncann.mhc.cpu.planes import GROUP, gather, plane, scatter
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.job import Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr
from uncann.runtime.cpu.vector import maximum, muladd
from uncann.runtime.definition import Run
from uncann.runtime.staging import dense, staged

MAX_SLICE = MAX_MATRIX + MAX_STREAMS


def history_size(n: int, iters: int) -> Scratch:
    return Scratch(2 * iters * (n * n + n) * GROUP)


def sinkhorn_flops(n: int, iters: int) -> int:
    """The arithmetic operations for one token, counting a division as eight."""
    return 2 * iters * (2 * n * n + 8 * n)


@inline
def _softmax_rows(z: Vecs, target: Vecs, n: int, eps: float) -> None:
    """Take step 0, the softmax of each row. It leaves P, the softmax without eps, in place of the logits."""
    for i in range(n):
        row = z + i * n
        largest, total = row[0], plane(0.0)
        for j in range(1, n):
            largest = maximum(largest, row[j])
        for j in range(n):
            row[j] = exp(row[j] - largest)
            total += row[j]
        for j in range(n):
            row[j] /= total
            target[i * n + j] = row[j] + eps
        target[n * n + i] = total + eps


@inline
def _normalise(source: Vecs, target: Vecs, n: int, between: int, along: int, eps: float) -> None:
    """S = sum(N) + eps and N /= S, for n lines `between` apart, whose entries are `along` apart."""
    for line in range(n):
        total = source[line * between]
        for entry in range(1, n):
            total += source[line * between + entry * along]
        target[n * n + line] = total + eps
        inverse = 1.0 / (total + eps)
        for entry in range(n):
            target[line * between + entry * along] = source[line * between + entry * along] * inverse


@inline
def iterate(z: Vecs, history: Vecs, stride: int, n: int, iters: int, eps: float) -> Vecs:
    """Run every step on the logits `z`, which become their softmax P. Returns the last slice."""
    keep_out_of_line()
    _softmax_rows(z, history, n, eps)
    for iteration in range(iters):
        if iteration:
            _normalise(history, history + stride, n, n, 1, eps)
            history = history + stride
        _normalise(history, history + stride, n, 1, n, eps)
        history = history + stride
    return history


@inline
def _normalise_backward(g: Vecs, step: Vecs, n: int, between: int, along: int) -> None:
    """G = (G - sum(G * N)) / S"""
    for line in range(n):
        dot, inverse = plane(0.0), 1.0 / step[n * n + line]
        for entry in range(n):
            dot = muladd(g[line * between + entry * along], step[line * between + entry * along], dot)
        for entry in range(n):
            g[line * between + entry * along] = (g[line * between + entry * along] - dot) * inverse


@inline
def differentiate(z: Vecs, g: Vecs, scratch: Ptr, n: int, iters: int, eps: float) -> None:
    """Turn `g` from the result's gradient into that of the logits `z`, which are lost. Needs a `history_size`."""
    keep_out_of_line()
    stride = n * n + n
    step = iterate(z, as_vectors(scratch, plane(0.0)), stride, n, iters, eps)
    for iteration in range(iters):
        if iteration:
            _normalise_backward(g, step, n, n, 1)
            step = step + -stride
        _normalise_backward(g, step, n, 1, n)
        step = step + -stride
    # dz = P * (G - sum_j(G * P))
    for row in range(0, n * n, n):
        dot = plane(0.0)
        for j in range(n):
            dot = muladd(g[row + j], z[row + j], dot)
        for j in range(n):
            g[row + j] = z[row + j] * (g[row + j] - dot)


@Kernel
def _forward(start: int, stop: int, logits: Ptr, out: Ptr, tokens: int, n: int, iters: int, eps: float) -> None:
    z, room = vectors(plane(0.0), MAX_MATRIX), vectors(plane(0.0), MAX_SLICE)
    for first in range(start * GROUP, stop * GROUP, GROUP):
        count = min(GROUP, tokens - first)
        gather(z, n * n, logits, first, count)
        scatter(iterate(z, room, 0, n, iters, eps), n * n, out, first, count)


@Kernel
def _backward(
    start: int, stop: int, logits: Ptr, grad: Ptr, out: Ptr, scratch: Ptr, tokens: int, n: int, iters: int, eps: float
) -> None:
    z, g = vectors(plane(0.0), MAX_MATRIX), vectors(plane(0.0), MAX_MATRIX)
    for first in range(start * GROUP, stop * GROUP, GROUP):
        count = min(GROUP, tokens - first)
        gather(z, n * n, logits, first, count)
        gather(g, n * n, grad, first, count)
        differentiate(z, g, scratch, n, iters, eps)
        scatter(g, n * n, out, first, count)


def _prepare(kernel: Kernel, inputs: list[Tensor], out: Tensor, iters: int, eps: float, *scratch: Scratch) -> Run:
    n, tokens = out.shape[-1], out.shape[:-2].numel()
    options, flops = (tokens, stream_count(n), iters, float(eps)), len(inputs) * tokens * sinkhorn_flops(n, iters)
    return staged(
        lambda *tensors: kernel.prepare(-(-tokens // GROUP), *tensors, *scratch, *options, flops=flops),
        [dense(tensor) for tensor in inputs],
        [dense(out)],
    )


def sinkhorn(logits: Tensor, out: Tensor, iters: int, eps: float) -> Run:
    return _prepare(_forward, [logits], out, iters, eps)


def sinkhorn_backward(logits: Tensor, grad: Tensor, out: Tensor, iters: int, eps: float) -> Run:
    return _prepare(_backward, [logits, grad], out, iters, eps, history_size(out.shape[-1], iters))

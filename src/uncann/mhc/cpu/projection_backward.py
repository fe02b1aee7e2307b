"""The gradients of x and phi, which are two products the size of the projection:

    grad_x   = w @ phi + outer(mix, grad_h_in) - shrink * v
    grad_phi = w^T @ v

Each token's *terms* are its w, mix and shrink. An item is a *panel* of columns, over a run of tokens. It packs its part
of phi, and keeps its part of grad_phi in the cache as the tokens go by, a *batch* at a time. So the order of the
additions depends on the shape alone.

Scratch is laid out as `[block][row]`, in the lane order that x loads in. The products never look across lanes.
"""

from typing import NamedTuple

import numpy as np

from uncann.mhc.cpu.operands import Streams, stream
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import LANES, Block, blockwise, zeros
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line
from uncann.runtime.cpu.job import Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, prefetch, present, seek
from uncann.runtime.cpu.target import REGISTER_LANES
from uncann.runtime.cpu.vector import Vec, muladd, splat

# Six rows of two registers: twelve accumulators, with eight loads for twelve multiply-adds.
TILE_ROWS = 6
_TILE_LANES = 2 * REGISTER_LANES
_TILES_PER_BLOCK = LANES // _TILE_LANES

# With four streams, scratch is 2 * (24 + 24) rows of 2 KiB: 192 KiB, well inside the second cache level.
_PANEL = 512
_BATCH = 4 * TILE_ROWS
_ITEMS = 32  # enough for most machines' threads. Each further run of tokens costs a copy of grad_phi.
_LEAST_RUN = 4 * _BATCH


class Tiling(NamedTuple):
    tokens: int
    run: int
    """The tokens of one item."""
    runs: int
    panels: int
    """In each stream."""
    width: int
    logits: int
    padded: int
    """`logits`, rounded up to whole tiles."""

    @property
    def scratch(self) -> Scratch:
        return Scratch(2 * (self.padded + _BATCH) * _PANEL)


def tiling_for(tokens: int, n: int, width: int, logits: int) -> Tiling:
    panels = -(-width // _PANEL)
    run = max(_LEAST_RUN, -(-tokens // -(-_ITEMS // (n * panels))))
    return Tiling(tokens, run, -(-tokens // run), panels, width, logits, logits + -logits % TILE_ROWS)


@inline
def _strip() -> Vec:
    return splat(0.0, np.float32, _TILE_LANES)


@inline
def _multiply(c: Ptr, count: int, a: Ptr, between: int, along: int, b: Ptr, depth: int) -> None:
    """c[row] += sum_k a[row * between + k * along] * b[k], on blocks, for `count` rows rounded up to whole tiles."""
    keep_out_of_line()
    sums = vectors(_strip(), TILE_ROWS)
    for first in range(0, count, TILE_ROWS):
        for tile in range(_TILES_PER_BLOCK):
            for row in range(TILE_ROWS):
                sums[row] = _strip()
            factors, sources, k = seek(a, 0, first * between), as_vectors(b, _strip()) + tile, 0
            while k < depth:
                v = sources[0]
                for row in range(TILE_ROWS):
                    sums[row] = muladd(v, factors[row * between], sums[row])
                keep_order()
                factors, sources, k = seek(factors, 0, along), sources + _TILES_PER_BLOCK, k + 1
            targets = as_vectors(c, _strip()) + (first * _TILES_PER_BLOCK + tile)
            for row in range(TILE_ROWS):
                targets[row * _TILES_PER_BLOCK] += sums[row]


@blockwise
def _pack(at: Block, source: Ptr, packed: Vecs, stride: int) -> None:
    packed[(at.start >> 5) * stride] = source[at]


@blockwise
def _unpack(at: Block, packed: Vecs, stride: int, target: Ptr) -> None:
    target[at] = packed[(at.start >> 5) * stride]


@blockwise
def _begin(
    at: Block,
    x: Ptr,
    grad_h_in: Ptr,
    mix: float,
    shrink: float,
    carried: Ptr,
    carries: bool,
    values: Vecs,
    totals: Vecs,
) -> None:
    v = x[at]
    total = muladd(v, -shrink, grad_h_in[at] * mix)
    if carries:
        total += carried[at]
    values[(at.start >> 5) * _BATCH], totals[(at.start >> 5) * _BATCH] = v, total


@Kernel
def projection_backward(
    start: int,
    stop: int,
    x: Streams,
    phi: Ptr,
    terms: Ptr,
    grad_h_in: Ptr,
    carried: Streams,
    grad_x: Streams,
    partials: Ptr,
    scratch: Ptr,
    stride: int,
    n: int,
    t: Tiling,
) -> None:
    """`carried` is added to grad_x. `partials` is `[runs, logits, n * width]`. Either may be absent.

    `terms` has rows of `stride`, which are read on into whole tiles in both directions.
    """
    packed_phi = scratch
    grad_phi = seek(packed_phi, 0, t.padded * _PANEL)
    values = seek(grad_phi, 0, t.padded * _PANEL)
    totals = seek(values, 0, _BATCH * _PANEL)
    model = x.first[Block(0, 1)]
    for item in range(start, stop):
        run, i, column = item // (n * t.panels), item // t.panels % n, item % t.panels * _PANEL
        size = min(_PANEL, t.width - column)
        blocks = (size + LANES - 1) >> 5
        source, target = seek(stream(x, i), 0, column), seek(stream(grad_x, i), 0, column)
        upstream, extra = seek(grad_h_in, 0, column), seek(stream(carried, i), 0, column)
        for row in range(t.logits):
            _pack(size, seek(phi, row, i * t.width + column), as_vectors(packed_phi, model) + row, t.padded)
        for index in range(blocks * t.padded):
            as_vectors(grad_phi, model)[index] = zeros()

        end = min((run + 1) * t.run, t.tokens)
        for first in range(run * t.run, end, _BATCH):
            count, w = min(_BATCH, end - first), seek(terms, first, 0)
            for row in range(count):
                token, own = first + row, seek(w, row, t.logits)
                inputs = (seek(source, token, 0), seek(upstream, token, 0), own[i], own[n], seek(extra, token, 0))
                _begin(
                    size,
                    *inputs,
                    present(carried.first),
                    as_vectors(values, model) + row,
                    as_vectors(totals, model) + row,
                )
            for block in range(blocks):
                batch, logits = block * _BATCH * LANES, block * t.padded * LANES
                for row in range(block * _BATCH // blocks, (block + 1) * _BATCH // blocks):
                    prefetch(seek(source, first + _BATCH + row, 0), 0, _PANEL)
                    prefetch(seek(upstream, first + _BATCH + row, 0), 0, _PANEL)
                _multiply(seek(totals, 0, batch), count, w, stride, 1, seek(packed_phi, 0, logits), t.logits)
                if present(partials):
                    _multiply(seek(grad_phi, 0, logits), t.logits, w, 1, stride, seek(values, 0, batch), count)
            for row in range(count):
                _unpack(size, as_vectors(totals, model) + row, _BATCH, seek(target, first + row, 0))

        for row in range(t.logits if present(partials) else 0):
            partial = cached(seek(partials, run * t.logits + row, i * t.width + column))
            _unpack(size, as_vectors(grad_phi, model) + row, t.padded, partial)

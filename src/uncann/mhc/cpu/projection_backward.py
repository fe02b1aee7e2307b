"""The gradients of x and phi, which are two products the size of the projection:

    grad_x   = w @ phi + outer(mix, grad_h_in) - shrink * v
    grad_phi = w^T @ v

Each token's *terms* are its w, mix and shrink. An item is a *panel* of columns, over a run of tokens. It packs its part
of phi, and keeps its part of grad_phi in the cache as the tokens go by, a *batch* at a time. So the order of the
additions depends on the shape alone.

A batch goes through the panel a span at a time, which keeps its widened x and its totals in the first cache level.
Scratch is laid out as `[span][row]`, in the lane order that x loads in. The products never look across lanes.
"""

from typing import NamedTuple

import numpy as np

from uncann.mhc.cpu.operands import Streams, stream
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import SPAN, Span, span_at, spanwise
from uncann.runtime.cpu.inlining import inline, keep_order, keep_out_of_line, unrolled
from uncann.runtime.cpu.job import Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, fetching, prefetch, present, seek, stack
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.cpu.vector import Vec, muladd, splat

# The accumulators of six rows take three quarters of the registers.
TILE_ROWS = 6
_TILE_LANES = REGISTERS // 8 * REGISTER_LANES
_TILES_PER_SPAN = SPAN // _TILE_LANES

# With four streams, scratch is 2 * 24 rows of 2 KiB, well inside the second cache level.
_PANEL = 512
_BATCH = 4 * TILE_ROWS
_BATCH_VALUES = _BATCH * SPAN
_ITEMS = 32  # enough for most machines' threads. Each further run of tokens costs a copy of grad_phi.
_LEAST_RUN = 4 * _BATCH


class Partition(NamedTuple):
    """How the tokens and the columns are divided into items."""

    tokens: int
    run: int
    """The tokens of one item."""
    runs: int
    panels: int
    """The number of panels in each stream."""
    width: int
    logits: int
    padded: int
    """`logits`, rounded up to whole tiles."""

    @property
    def scratch(self) -> Scratch:
        return Scratch(2 * self.padded * _PANEL)


def partition_for(tokens: int, n: int, width: int, logits: int) -> Partition:
    panels = -(-width // _PANEL)
    run = max(_LEAST_RUN, -(-tokens // -(-_ITEMS // (n * panels))))
    return Partition(tokens, run, -(-tokens // run), panels, width, logits, logits + -logits % TILE_ROWS)


@inline
def _strip() -> Vec:
    return splat(0.0, np.float32, _TILE_LANES)


@unrolled(TILE_ROWS)
def _step(row: int, sums: Vecs, v: Vec, factors: Ptr, between: int) -> None:
    sums[row] = muladd(v, factors[row * between], sums[row])
    keep_order()


@inline
def _multiply(c: Ptr, a: Ptr, between: int, along: int, b: Ptr, depth: int) -> None:
    """c[row] += sum_k a[row * between + k * along] * b[k], on spans, for the rows of a tile."""
    keep_out_of_line()
    sums = vectors(_strip(), TILE_ROWS)
    for tile in range(_TILES_PER_SPAN):
        for row in range(TILE_ROWS):
            sums[row] = _strip()
        factors, sources, k = a, as_vectors(b, _strip()) + tile, 0
        while k < depth:
            _step(sums, sources[0], factors, between)
            factors, sources, k = seek(factors, 0, along), sources + _TILES_PER_SPAN, k + 1
        targets = as_vectors(c, _strip()) + tile
        for row in range(TILE_ROWS):
            targets[row * _TILES_PER_SPAN] += sums[row]


@spanwise
def _pack(at: Span, source: Ptr, packed: Vecs, stride: int) -> None:
    prefetch(seek(source, 1, 0), at.start, SPAN)
    packed[at.start // SPAN * stride] = source[at]


@spanwise
def _unpack(at: Span, packed: Vecs, stride: int, target: Ptr) -> None:
    target[at] = packed[at.start // SPAN * stride]


@inline
def _prefetch_tile(p: Ptr, first: int, column: int) -> None:
    for row in range(first, first + TILE_ROWS):
        prefetch(seek(p, row, column), 0, SPAN)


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
    t: Partition,
) -> None:
    """Write grad_x plus `carried`, and each run's grad_phi to `partials`, which is `[runs, logits, n * width]`.

    Either may be absent. `terms` has rows of `stride`, which are read on into whole tiles in both directions.
    """
    packed_phi, grad_phi = scratch, seek(scratch, 0, t.padded * _PANEL)
    values, totals = stack("float32", _BATCH_VALUES), stack("float32", _BATCH_VALUES)
    template, nothing = x.first[Span(0, 1)], splat(0.0, np.float32, SPAN)
    for item in range(start, stop):
        run, i, column = item // (n * t.panels), item // t.panels % n, item % t.panels * _PANEL
        size = min(_PANEL, t.width - column)
        source, target = seek(stream(x, i), 0, column), seek(stream(grad_x, i), 0, column)
        upstream, extra = seek(grad_h_in, 0, column), seek(stream(carried, i), 0, column)
        for row in range(t.logits):
            _pack(size, seek(phi, row, i * t.width + column), as_vectors(packed_phi, template) + row, t.padded)
        for index in range((size + SPAN - 1) // SPAN * t.padded):
            as_vectors(grad_phi, template)[index] = nothing

        end = min((run + 1) * t.run, t.tokens)
        for first in range(run * t.run, end, _BATCH):
            count, w = min(_BATCH, end - first), seek(terms, first, 0)
            for offset in range(0, size, SPAN):
                at = span_at(offset, size)
                next_first, next_offset = (first, offset + SPAN) if offset + SPAN < size else (first + _BATCH, 0)
                results = fetching(target, next_first - first, next_offset - offset)
                for tile in range(0, count, TILE_ROWS):
                    rows, sums = min(TILE_ROWS, count - tile), as_vectors(totals, template)
                    for row in range(rows):
                        token, own = first + tile + row, seek(w, tile + row, t.logits)
                        as_vectors(values, template)[tile + row] = v = seek(source, token, 0)[at]
                        sums[row] = muladd(v, -own[n], seek(upstream, token, 0)[at] * own[i])
                        if present(carried.first):
                            sums[row] += seek(extra, token, 0)[at]
                    for row in range(rows, TILE_ROWS):
                        sums[row] = nothing
                    _prefetch_tile(source, next_first + tile, next_offset)
                    _multiply(totals, seek(w, tile, 0), stride, 1, seek(packed_phi, 0, offset * t.padded), t.logits)
                    for row in range(rows):
                        seek(results, first + tile + row, 0)[at] = sums[row]
                for tile in range(0, t.logits if present(partials) else 0, TILE_ROWS):
                    _prefetch_tile(upstream, next_first + tile, next_offset)
                    gradients = seek(grad_phi, 0, offset * t.padded + tile * SPAN)
                    _multiply(gradients, seek(w, 0, tile), 1, stride, values, count)

        for row in range(t.logits if present(partials) else 0):
            partial = fetching(cached(seek(partials, run * t.logits + row, i * t.width + column)), 1, 0)
            _unpack(size, as_vectors(grad_phi, template) + row, t.padded, partial)

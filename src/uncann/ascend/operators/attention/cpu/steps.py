"""One step of online softmax: some rows of queries take in a chunk of keys.

    peak'   = max(peak, scores)
    weights = exp(scores - peak')
    rescale = exp(peak - peak')
    total'  = rescale * total + sum(weights)
    out'    = rescale * out + weights @ values

Everything here is float32 scratch. Keys and values are `[width / LANES, CHUNK, LANES]`, which makes every stride a
constant. Many rows go as *panels*, `[width, PANEL]`, with a query in each lane: both products then broadcast from keys
and values as they lie, and the softmax never crosses lanes. A few rows go one by one, with the width in the lanes.
"""

from typing import NamedTuple

import numpy as np

from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import LANES, Block, zeros
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, load, seek, stack, store
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.shuffles import transpose
from uncann.runtime.cpu.target import REGISTER_LANES, REGISTERS
from uncann.runtime.cpu.vector import Vec, maximum, muladd, splat, where

PANEL = 2 * REGISTER_LANES
CHUNK = 128
SCORES = CHUNK * PANEL
_TILE = REGISTERS // 4  # its sums take half of the registers, and it divides the usual head sizes
_SQUARE = REGISTER_LANES * REGISTER_LANES


class Chunk(NamedTuple):
    """A chunk's keys and values in scratch. The widths are whole blocks."""

    keys: Ptr
    values: Ptr
    width: int
    value_width: int


class Rows(NamedTuple):
    """The scaled queries of a panel or of one row, and their state."""

    queries: Ptr
    outs: Ptr
    peaks: Ptr
    totals: Ptr


@inline
def transpose_into(to: Ptr, to_stride: int, source: Ptr, stride: int, rows: int, columns: int) -> None:
    """Copy a matrix with its rows as columns, in whole squares of a register's width."""
    keep_out_of_line()
    for row in range(0, rows, REGISTER_LANES):
        for column in range(0, columns, REGISTER_LANES):
            square = seek(source, 0, row * stride + column)
            transpose(seek(to, 0, column * to_stride + row), to_stride, square, stride)


@inline
def _lanes(value: float) -> Vec:
    return splat(value, np.float32, PANEL)


@inline
def _multiply_keys(scores: Vecs, queries: Vecs, keys: Ptr, width: int) -> None:
    """The scores of `_TILE` keys."""
    keep_out_of_line()
    sums = vectors(_lanes(0.0), _TILE)
    for key in range(_TILE):
        sums[key] = _lanes(0.0)
    for block in range(0, width, LANES):
        for column in range(LANES):
            v, factors = queries[block + column], seek(keys, 0, block * CHUNK + column)
            for key in range(_TILE):
                sums[key] = muladd(v, factors[key * LANES], sums[key])
    for key in range(_TILE):
        scores[key] = sums[key]


@inline
def _multiply_values(outs: Vecs, rescale: Vecs, weights: Vecs, values: Ptr, first: int, stop: int) -> None:
    """Rescale `_TILE` columns of the output, and add the weighted values."""
    keep_out_of_line()
    sums = vectors(_lanes(0.0), _TILE)
    for column in range(_TILE):
        sums[column] = _lanes(0.0)
    while first < stop:
        v, factors = weights[first], seek(values, 0, first * LANES)
        for column in range(_TILE):
            sums[column] = muladd(v, factors[column], sums[column])
        first += 1
    for column in range(_TILE):
        outs[column] = muladd(outs[column], rescale[0], sums[column])


@inline
def attend_panel(rows: Rows, chunk: Chunk, first: int, stop: int, bias: Ptr, biased: bool, band: Ptr) -> None:
    """One step for a panel of queries, over keys `first` to `stop` of the chunk.

    `band` holds each lane's first key, and then each lane's last.

    `bias` is `[CHUNK, PANEL]`, and hides a key where it is -inf.
    """
    keep_out_of_line()
    template = _lanes(0.0)
    scores, rescale, queries = vectors(template, CHUNK), vectors(template, 1), as_vectors(rows.queries, template)
    for key in range(first & -_TILE, stop, _TILE):
        _multiply_keys(scores + key, queries, seek(chunk.keys, 0, key * LANES), chunk.width)
    if biased:
        for key in range(first, stop):
            term = as_vectors(bias, template)[key]
            scores[key] = where(term == -np.inf, term, scores[key] + term)
    # The lanes' bands only move forward, so all of them see the keys from the last one's first to the first one's last.
    if band[PANEL - 1] > first or band[PANEL] < stop - 1:
        firsts, lasts = load(band, 0, PANEL, PANEL), load(band, PANEL, PANEL, PANEL)
        for key in range(first, stop):
            scores[key] = where((firsts <= key) & (lasts >= key), scores[key], -np.inf)

    peaks, totals, total = as_vectors(rows.peaks, template), as_vectors(rows.totals, template), template
    peak = peaks[0]
    for key in range(first, stop):
        peak = maximum(peak, scores[key])
    for key in range(first, stop):
        scores[key] = exp(scores[key] - peak)
        total += scores[key]
    rescale[0] = exp(peaks[0] - peak)
    peaks[0], totals[0] = peak, muladd(totals[0], rescale[0], total)
    for column in range(0, chunk.value_width, _TILE):
        values = seek(chunk.values, 0, (column & -LANES) * CHUNK + column % LANES)
        _multiply_values(as_vectors(rows.outs, template) + column, rescale, scores, values, first, stop)


@inline
def _dot_products(scores: Ptr, query: Ptr, keys: Ptr, width: int) -> None:
    """A query's scores for a register's width of keys. One transposition stands for all their sums across lanes."""
    partial, by_lane = stack("float32", _SQUARE), stack("float32", _SQUARE)
    nothing = splat(0.0, np.float32, REGISTER_LANES)
    sums = vectors(nothing, _TILE)
    for tile in range(0, REGISTER_LANES, _TILE):
        for key in range(_TILE):
            sums[key] = nothing
        for block in range(0, width, LANES):
            v, factors = query[Block(block, LANES)], seek(keys, 0, block * CHUNK + tile * LANES)
            for key in range(_TILE):
                sums[key] = accumulate_products(sums[key], v, factors[Block(key * LANES, LANES)])
        for key in range(min(_TILE, REGISTER_LANES)):
            as_vectors(partial, nothing)[tile + key] = sums[key]
    transpose(by_lane, REGISTER_LANES, partial, REGISTER_LANES)
    total = nothing
    for lane in range(REGISTER_LANES):
        total += as_vectors(by_lane, nothing)[lane]
    store(scores, 0, REGISTER_LANES, total)


@inline
def attend_row(row: Rows, chunk: Chunk, first: int, stop: int, bias: Ptr, biased: bool) -> None:
    """`attend_panel` for one row, which sees all of these keys but for its `bias`, `[CHUNK]`."""
    keep_out_of_line()
    scores, peak, total = stack("float32", CHUNK), row.peaks[0], zeros()
    for key in range(first & -REGISTER_LANES, stop, REGISTER_LANES):
        _dot_products(seek(scores, 0, key), row.queries, seek(chunk.keys, 0, key * LANES), chunk.width)
    if biased:
        for key in range(first, stop):
            scores[key] = bias[key] if bias[key] == -np.inf else scores[key] + bias[key]
    for key in range(first, stop):
        peak = max(peak, scores[key])
    for key in range(first & -LANES, first):
        scores[key] = -np.inf
    for key in range(stop, (stop + LANES - 1) & -LANES):
        scores[key] = -np.inf
    for key in range(first & -LANES, stop, LANES):
        weights = exp(scores[Block(key, LANES)] - peak)
        scores[Block(key, LANES)] = weights
        total += weights
    rescale = vectors(total, 1)
    rescale[0] = exp(zeros() + (row.peaks[0] - peak))
    row.peaks[0], row.totals[0] = peak, row.totals[0] * rescale[0, 0] + reduce_sum(total)
    for block in range(0, chunk.value_width, LANES):
        # Two sums, since each addition must wait for the one before.
        values, even, odd, key = as_vectors(seek(chunk.values, 0, block * CHUNK), total), zeros(), zeros(), first
        while key + 1 < stop:
            even, odd = muladd(values[key], scores[key], even), muladd(values[key + 1], scores[key + 1], odd)
            key += 2
        if key < stop:
            even = muladd(values[key], scores[key], even)
        row.outs[Block(block, LANES)] = muladd(row.outs[Block(block, LANES)], rescale[0], even + odd)

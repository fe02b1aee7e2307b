"""Attention of one query a head to a cache and the new token, in float32 and rounded once.

The heads that share keys are done together, a `_SPAN` of keys at a time, with a running maximum and sum. So keys and
values are read from memory once, and no room that grows with the context is needed. transformers' cache becomes a new
tensor at each token, which is written in the same pass.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from uncann.models.fitness import is_readable
from uncann.runtime.cpu.arrays import Vecs, as_vectors, vectors
from uncann.runtime.cpu.blocks import LANES, Block, block_at, register, zeros
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.job import Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import Ptr, load, prefetch, seek, stack, store
from uncann.runtime.cpu.products import accumulate_products
from uncann.runtime.cpu.shuffles import largest_lane, sum_rows
from uncann.runtime.cpu.target import REGISTER_LANES
from uncann.runtime.cpu.vector import Vec, muladd, splat

_SPAN = LANES
_CHAINS = 4  # independent sums, to hide a multiply-add's latency


# A chain's addresses are fixed, so those of the cache are in a table, as distances from the new key and the new value.
_LENGTH, _OLD_KEYS, _NEW_KEYS, _OLD_VALUES, _NEW_VALUES = range(5)

_OldAndNew: TypeAlias = tuple[Tensor, Tensor]


class _Sizes(NamedTuple):
    group: int
    """Heads that share keys."""
    width: int
    scale: float


@inline
def _scores(query: Vecs, keys: Vecs, blocks: int) -> Vec:
    """The query's scores for a span's keys, which are `[blocks, _SPAN]`."""
    keep_out_of_line()
    sums, found = vectors(register(), REGISTER_LANES), stack("float32", _SPAN)
    for first in range(0, _SPAN, REGISTER_LANES):
        for key in range(REGISTER_LANES):
            sums[key] = register()
        for block in range(blocks):
            for key in range(REGISTER_LANES):
                sums[key] = accumulate_products(sums[key], query[block], keys[block * _SPAN + first + key])
        store(found, first, REGISTER_LANES, sum_rows(sums))
    return load(found, 0, _SPAN, _SPAN)


@inline
def _weighted_sum(weights: Ptr, values: Vecs) -> Vec:
    sums = vectors(values[0], _CHAINS)
    for chain in range(_CHAINS):
        sums[chain] = values[chain] * weights[chain]
    for first in range(_CHAINS, _SPAN, _CHAINS):
        for chain in range(_CHAINS):
            sums[chain] = muladd(values[first + chain], weights[first + chain], sums[chain])
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


@inline
def _take_span(span: Vecs, old: Ptr, latest: Ptr, new: Ptr, count: int, width: int) -> None:
    """Copy `count` old rows and then the latest, as far as a span goes, and widen them into `[blocks, _SPAN]`."""
    for row in range(_SPAN):
        source = seek(old, row, 0) if row < count else latest
        for column in range(0, width, LANES):
            at, index = block_at(column, width), (column >> 5) * _SPAN + row
            if row > count:
                span[index] = zeros()
                continue
            prefetch(seek(old, row + 2 * _SPAN, 0), column, LANES)
            store(seek(new, row, 0), column, at.size, load(source, column, at.size, LANES))
            span[index] = source[at]


@Kernel
def _attend(
    start: int, stop: int, query: Ptr, key: Ptr, value: Ptr, y: Ptr, table: Ptr, scratch: Ptr, sizes: _Sizes
) -> None:
    """Append the new token to the cache, and attend.

    An item is a sequence's head of keys. A query's state is its blocks, those of its result, and its sums.
    """
    old, blocks, weights = table[_LENGTH], (sizes.width + LANES - 1) >> 5, stack("float32", _SPAN)
    count, old_keys, old_values = old + 1, seek(key, 0, table[_OLD_KEYS]), seek(value, 0, table[_OLD_VALUES])
    new_keys, new_values = seek(key, 0, table[_NEW_KEYS]), seek(value, 0, table[_NEW_VALUES])
    span_keys = as_vectors(scratch, query[Block(0, 0)])
    span_values = span_keys + blocks * _SPAN
    states, size = span_values + blocks * _SPAN, 2 * blocks + 1
    peaks = seek(scratch, 0, (2 * blocks * _SPAN + sizes.group * size) * LANES)
    for item in range(start, stop):
        for head in range(sizes.group):
            state, peaks[head] = states + head * size, -np.inf
            for block in range(blocks):
                state[block] = seek(query, item * sizes.group + head, 0)[block_at(block * LANES, sizes.width)]
                state[blocks + block] = state[2 * blocks] = zeros()
        for first in range(0, count, _SPAN):
            here, there, rest = item * old + first, item * count + first, (old - first, sizes.width)
            _take_span(span_keys, seek(old_keys, here, 0), seek(key, item, 0), seek(new_keys, there, 0), *rest)
            _take_span(span_values, seek(old_values, here, 0), seek(value, item, 0), seek(new_values, there, 0), *rest)
            for head in range(sizes.group):
                state = states + head * size
                store(weights, 0, _SPAN, _scores(state, span_keys, blocks) * sizes.scale)
                for absent in range(count - first, _SPAN):
                    weights[absent] = -np.inf
                scores = load(weights, 0, _SPAN, _SPAN)
                peak = max(peaks[head], largest_lane(scores))
                # What has been summed so far was relative to the old maximum.
                fading, shares = exp(splat(peaks[head] - peak, np.float32, LANES)), exp(scores - peak)
                store(weights, 0, _SPAN, shares)
                peaks[head], state[2 * blocks] = peak, muladd(state[2 * blocks], fading, shares)
                for block in range(blocks):
                    total = _weighted_sum(weights, span_values + block * _SPAN)
                    state[blocks + block] = muladd(state[blocks + block], fading, total)
        for head in range(sizes.group):
            state, row = states + head * size, seek(y, item * sizes.group + head, 0)
            for block in range(blocks):
                row[block_at(block * LANES, sizes.width)] = state[blocks + block] / reduce_sum(state[2 * blocks])


class Attention:
    """A launch that is being recorded. Before each replay, `grow` must tell it of the cache."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, y: Tensor) -> None:
        """Record the launch.

        All tensors are `[sequences, heads, size]`, contiguous and of one dtype. The keys' heads divide the queries'.
        """
        self._shape, self._dtype, self._addresses = key.shape, key.dtype, (key.data_ptr(), value.data_ptr())
        sizes, blocks = _Sizes(query.shape[1] // key.shape[1], key.shape[2], float(scale)), -(-key.shape[2] // LANES)
        scratch = Scratch((2 * blocks * _SPAN + sizes.group * (2 * blocks + 1)) * LANES + sizes.group)
        tensors = (query, key, value, y, torch.zeros(5, dtype=torch.int64, device="cpu"))
        self._table = tensors[-1].numpy()
        # The work is taken for that of some hundred keys.
        _attend.prepare(key.shape[:2].numel(), *tensors, scratch, sizes, flops=1024 * query.numel())(*tensors)

    def _fits(self, cached: Any) -> bool:
        if not is_readable(cached) or cached.dtype != self._dtype or cached.ndim != 4:
            return False
        sequences, heads, _, size = cached.shape
        return (sequences, heads, size) == self._shape and cached.data_ptr() % cached.itemsize == 0

    def grow(self, keys: Any, values: Any) -> tuple[_OldAndNew, _OldAndNew] | None:
        """The keys and the values, each beside what will hold one token more. None if the kernel cannot read them.

        All four must be kept until the replay has ended.
        """
        if not (self._fits(keys) and self._fits(values) and keys.shape == values.shape):
            return None
        sequences, heads, length, size = keys.shape
        grown = [(old, old.new_empty(sequences, heads, length + 1, size)) for old in (keys, values)]
        distances = (t.data_ptr() - origin for pair, origin in zip(grown, self._addresses, strict=True) for t in pair)
        self._table[:] = (length, *(distance // self._dtype.itemsize for distance in distances))
        return grown[0], grown[1]

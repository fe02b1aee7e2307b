"""Flash attention that keeps each row's largest score, which PyTorch's throws away and the vendor returns.

An item is up to `_ROWS` rows of one key head of one sequence. Its rows are its queries times the heads that share the
key head, so that grouped heads widen each key once. Keys outside the band are never read, and a paged cache is read
where it lies. Dtypes are looked at as the kernel runs, so there is one variant to compile.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from uncann.ascend.operators.attention.cpu.steps import (
    CHUNK,
    PANEL,
    SCORES,
    Chunk,
    Rows,
    attend_panel,
    attend_row,
    transpose_into,
)
from uncann.ascend.operators.attention.problem import Problem, Segment, Softmax
from uncann.runtime.cpu.blocks import LANES, Block, Weights, block_at, load_weights, store_weights, zeros
from uncann.runtime.cpu.inlining import inline, keep_out_of_line
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, present, seek, stack
from uncann.runtime.cpu.vector import where
from uncann.runtime.definition import Run

_ROWS = 256
_FEW = PANEL // 4
"""Up to this many rows go one by one. A row alone takes about a tenth of a panel's time (AVX-512, heads of 128)."""
_BAND = 2 * PANEL
_FIXED_DTYPES = (*[None] * 4, torch.float32, torch.float32, torch.int64, torch.uint8, None, torch.int32, None, None)
"""The dtype of each of `_flash`'s tensors, in order, or None for `Weights`, which may have any float dtype."""


class _Strides(NamedTuple):
    """A tensor's first three strides."""

    sequence: int
    head: int
    token: int


class _Layout(NamedTuple):
    """A call's strides and sizes.

    They arrive in a tensor, since they change with every step of decoding and a job takes 1 ms to describe.
    """

    query: _Strides
    key: _Strides
    value: _Strides
    out: _Strides
    softmax: _Strides
    mask: _Strides
    bias: _Strides
    query_rope: _Strides
    key_rope: _Strides
    key_heads: int
    group: int
    width: int
    value_width: int
    rope_width: int
    page: int
    """The tokens in a block of a paged cache, or 0."""
    pages_per_sequence: int
    items_per_head: int


_LAYOUT_NUMBERS, _SEGMENT_NUMBERS = 9 * 3 + 8, 6


class _Masks(NamedTuple):
    """The mask and the bias, with where each of an item's rows starts in them, since finding that takes a division."""

    mask: Ptr
    mask_rows: Ptr
    bias: Weights
    bias_rows: Ptr
    scale: float


class _Item(NamedTuple):
    sequence: int
    key_head: int
    group: int
    first_row: int
    segment: Segment


@inline
def _read_strides(numbers: Ptr, index: int) -> _Strides:
    return _Strides(numbers[3 * index], numbers[3 * index + 1], numbers[3 * index + 2])


@inline
def _read_layout(p: Ptr) -> _Layout:
    query, key, value, out = _read_strides(p, 0), _read_strides(p, 1), _read_strides(p, 2), _read_strides(p, 3)
    softmax, mask, bias = _read_strides(p, 4), _read_strides(p, 5), _read_strides(p, 6)
    query_rope, key_rope, n = _read_strides(p, 7), _read_strides(p, 8), seek(p, 0, 9 * 3)
    return _Layout(
        query,
        key,
        value,
        out,
        softmax,
        mask,
        bias,
        query_rope,
        key_rope,
        n[0],
        n[1],
        n[2],
        n[3],
        n[4],
        n[5],
        n[6],
        n[7],
    )


@inline
def _read_segment(p: Ptr) -> Segment:
    return Segment(first_query=p[0], queries=p[1], first_key=p[2], keys=p[3], low=p[4], high=p[5])


@inline
def _token(item: _Item, row: int) -> int:
    return (item.first_row + row) // item.group


@inline
def _offset(strides: _Strides, item: _Item, row: int, first_token: int) -> int:
    head = item.key_head * item.group + (item.first_row + row) % item.group
    return item.sequence * strides.sequence + head * strides.head + (first_token + _token(item, row)) * strides.token


@inline
def _widen(to: Ptr, step: int, source: Weights, start: int, width: int, factor: float) -> None:
    """A row times `factor`, padded with zeros to whole blocks. Its element `c` starts a block at `to[c * step]`."""
    for column in range(0, width, LANES):
        to[Block(column * step, LANES)] = load_weights(source, start, block_at(column, width), zeros()) * factor


@inline
def _stage_chunk(
    to: Ptr, source: Weights, strides: _Strides, width: int, item: _Item, first: int, count: int, pages: Ptr, page: int
) -> None:
    """Widen `count` keys or values, from `first` on, into scratch.

    `pages` are the sequence's own, if `page` is not 0.
    """
    keep_out_of_line()
    done = 0
    while done < count:
        block, token, run = item.sequence, item.segment.first_key + first + done, count - done
        if page:
            block, token = pages[token // page], token % page
            run = min(run, page - token)
        start = block * strides.sequence + item.key_head * strides.head + token * strides.token
        for key in range(run):
            _widen(seek(to, 0, (done + key) * LANES), CHUNK, source, start + key * strides.token, width, np.float32(1))
        done += run


@inline
def _stage_bias(to: Ptr, masks: _Masks, row: int, first: int, count: int) -> None:
    """What is added to one row's scores for a chunk: `scale * bias`, or -inf where a key is masked."""
    keep_out_of_line()
    flags, start = seek(masks.mask, 0, masks.mask_rows[row] + first), masks.bias_rows[row] + first
    for key in range(0, count, LANES):
        v, at = zeros(), block_at(key, count)
        if present(masks.bias.data):
            v = load_weights(masks.bias, start, at, v) * masks.scale
        if present(masks.mask):
            v = where(flags[at] != 0, -np.inf, v)
        to[Block(key, LANES)] = v


@inline
def _from_row(state: Rows, chunk: Chunk, row: int) -> Rows:
    queries, outs = seek(state.queries, 0, row * chunk.width), seek(state.outs, 0, row * chunk.value_width)
    return Rows(queries, outs, seek(state.peaks, 0, row), seek(state.totals, 0, row))


@inline
def _attend(state: Rows, rows: int, chunk: Chunk, first: int, count: int, masks: _Masks, item: _Item) -> None:
    """Every row takes in what it sees of the chunk, which holds `count` keys from `first` on."""
    by_row, by_key, band = stack("float32", SCORES), stack("float32", SCORES), stack("int32", _BAND)
    biased, step = present(masks.mask) or present(masks.bias.data), 1 if rows <= _FEW else PANEL
    low, high = item.segment.low - first, item.segment.high - first
    for row in range(0, rows, step):
        last = min(row + step, rows) - 1
        start, stop = max(_token(item, row) + low, 0), min(_token(item, last) + high + 1, count)
        if start >= stop:
            continue
        for lane in range(last + 1 - row if biased else 0):
            _stage_bias(seek(by_row, 0, lane * CHUNK), masks, row + lane, first, count)
        if step == 1:
            attend_row(_from_row(state, chunk, row), chunk, start, stop, by_row, biased)
            continue
        if biased:
            transpose_into(by_key, PANEL, by_row, CHUNK, PANEL, count)
        token, head = divmod(item.first_row + row, item.group)
        for lane in range(PANEL):
            band[lane], band[PANEL + lane] = max(token + low, 0), min(token + high, CHUNK)
            token, head = (token + 1, 0) if head + 1 == item.group else (token, head + 1)
        attend_panel(_from_row(state, chunk, row), chunk, start, stop, by_key, biased, band)


@inline
def _whole_blocks(width: int) -> int:
    return (width + LANES - 1) & -LANES


@Kernel
def _flash(
    start: int,
    stop: int,
    query: Weights,
    key: Weights,
    value: Weights,
    out: Weights,
    largest: Ptr,
    total: Ptr,
    numbers: Ptr,
    mask: Ptr,
    bias: Weights,
    pages: Ptr,
    query_rope: Weights,
    key_rope: Weights,
    scratch: Ptr,
    scale: float,
    bias_scale: float,
) -> None:
    """Attend for each item. `numbers` holds the layout, and then each segment."""
    layout = _read_layout(numbers)
    rope_column, value_width = _whole_blocks(layout.width), _whole_blocks(layout.value_width)
    width = rope_column + _whole_blocks(layout.rope_width)
    state = Rows(scratch, seek(scratch, 0, _ROWS * width), stack("float32", _ROWS), stack("float32", _ROWS))
    keys = seek(state.outs, 0, _ROWS * value_width)
    chunk = Chunk(keys, seek(keys, 0, CHUNK * width), width, value_width)
    masks = _Masks(mask, stack("int64", _ROWS), bias, stack("int64", _ROWS), bias_scale)
    by_query = keys  # a panel's rows, before the first chunk and after the last
    for index in range(start, stop):
        sequence, key_head = divmod(index // layout.items_per_head, layout.key_heads)
        segment = _read_segment(seek(numbers, 0, _LAYOUT_NUMBERS + sequence * _SEGMENT_NUMBERS))
        item = _Item(sequence, key_head, layout.group, index % layout.items_per_head * _ROWS, segment)
        rows = min(segment.queries * layout.group - item.first_row, _ROWS)
        if rows <= 0:
            continue

        for panel in range(0, rows, PANEL):
            own = _from_row(state, chunk, panel)
            for lane in range(rows if rows <= _FEW else PANEL):
                row = min(panel + lane, rows - 1)  # lanes past the last row repeat it
                to = seek(own.queries if rows <= _FEW else by_query, 0, lane * width)
                _widen(to, 1, query, _offset(layout.query, item, row, segment.first_query), layout.width, scale)
                place = _offset(layout.query_rope, item, row, segment.first_query)
                _widen(seek(to, 0, rope_column), 1, query_rope, place, layout.rope_width, scale)
                place = _offset(layout.softmax, item, row, segment.first_query)
                own.peaks[lane], own.totals[lane] = largest[place], total[place]
                masks.mask_rows[row] = _offset(layout.mask, item, row, 0)
                masks.bias_rows[row] = _offset(layout.bias, item, row, 0)
                for column in range(0, value_width, LANES):
                    own.outs[Block(lane * value_width + column, LANES)] = zeros()
            if rows > _FEW:
                transpose_into(own.queries, PANEL, by_query, width, PANEL, width)

        own_pages, page = seek(pages, 0, sequence * layout.pages_per_sequence), layout.page
        end = min(_token(item, rows - 1) + segment.high + 1, segment.keys)
        for first in range(max(_token(item, 0) + segment.low, 0), end, CHUNK):
            count = min(end - first, CHUNK)
            _stage_chunk(chunk.keys, key, layout.key, layout.width, item, first, count, own_pages, page)
            if layout.rope_width:
                ropes = seek(chunk.keys, 0, rope_column * CHUNK)
                _stage_chunk(ropes, key_rope, layout.key_rope, layout.rope_width, item, first, count, own_pages, page)
            _stage_chunk(chunk.values, value, layout.value, layout.value_width, item, first, count, own_pages, page)
            _attend(state, rows, chunk, first, count, masks, item)

        for panel in range(0, rows, PANEL):
            own = _from_row(state, chunk, panel)
            if rows > _FEW:
                transpose_into(by_query, value_width, own.outs, PANEL, value_width, PANEL)
            for lane in range(min(rows - panel, PANEL)):
                place = _offset(layout.softmax, item, panel + lane, segment.first_query)
                largest[place], total[place] = own.peaks[lane], own.totals[lane]
                share = np.float32(0) if own.totals[lane] == 0 else np.float32(1) / own.totals[lane]
                sums = seek(own.outs if rows <= _FEW else by_query, 0, lane * value_width)
                place = _offset(layout.out, item, panel + lane, segment.first_query)
                for column in range(0, layout.value_width, LANES):
                    store_weights(out, place, block_at(column, layout.value_width), sums[Block(column, LANES)] * share)


def _strides(tensor: Tensor | None) -> list[int]:
    """A tensor's first three strides, with 0 for a dimension of 1, which is broadcast."""
    return [0 if tensor is None or tensor.shape[dim] == 1 else tensor.stride(dim) for dim in range(3)]


def _with_rows(tensor: Tensor) -> Tensor:
    """The tensor with a contiguous last dimension. What was broadcast is not copied for each index."""
    if tensor.stride(-1) == 1:
        return tensor
    once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride()[:-1])
    return tensor[once].contiguous().expand(tensor.shape)


@functools.lru_cache(256)
def _prepared(
    dtypes: tuple[torch.dtype | None, ...], items: int, widths: int, scales: tuple[float, float], flops: int
) -> Run:
    """The prepared kernel. `dtypes` are those of the kernel's tensors, or None for one that is not given."""
    pointers = [
        Absent(fixed or torch.float32) if dtype is None else torch.empty(1, dtype=fixed or dtype, device="meta")
        for dtype, fixed in zip(dtypes, _FIXED_DTYPES, strict=True)
    ]
    scratch = Scratch((_ROWS + CHUNK) * (widths + 3 * LANES))
    return _flash.prepare(items, *pointers, scratch, *scales, traffic=0, flops=flops)


def forward(p: Problem, out: Tensor, softmax: Softmax) -> None:
    """`tiles.forward` without dropout. The segments and the pages must have been checked."""
    query, key, value = map(_with_rows, (p.query, p.key, p.value))
    optional = [None if t is None else _with_rows(t) for t in (p.mask, p.bias, p.pages, p.query_rope, p.key_rope)]
    mask, bias, pages, *ropes = optional
    (_, heads, _, width), (_, key_heads, tokens, value_width) = query.shape, value.shape
    rope_width = 0 if p.key_rope is None else p.key_rope.shape[3]
    group, widths = heads // key_heads, width + rope_width + value_width
    items_per_head = -(-max(segment.queries for segment in p.segments) * group // _ROWS)
    numbers = [stride for t in (query, key, value, out, softmax.largest, mask, bias, *ropes) for stride in _strides(t)]
    numbers += [key_heads, group, width, value_width, rope_width]
    numbers += [*((0, 0) if pages is None else (tokens, pages.stride(0))), items_per_head]
    for segment in p.segments:
        numbers += segment.first_query, segment.queries, segment.first_key, segment.keys, segment.low, segment.high
    # The work only decides how many threads to wake, so a power of two is near enough.
    flops = 1 << (heads * widths * sum(segment.queries * segment.keys for segment in p.segments)).bit_length()
    tensors = [query, key, value, out, *softmax, torch.tensor(numbers, device="cpu"), *optional]
    dtypes, items = tuple(None if t is None else t.dtype for t in tensors), len(p.segments) * key_heads * items_per_head
    _prepared(dtypes, items, widths, (p.scale, p.bias_factor), flops)(*(t for t in tensors if t is not None))

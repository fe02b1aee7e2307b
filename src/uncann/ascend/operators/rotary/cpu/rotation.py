"""The rotary embeddings on the CPU. The members of a pair are `span` apart: 1 for neighbours, or half of a section."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.contract.launching import as_rows, launch
from uncann.runtime.cpu.blocks import LANES, Block, blockwise
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import concatenate, evens_odds, interleave
from uncann.runtime.cpu.pointer import Ptr, cached, seek
from uncann.runtime.cpu.vector import Vec

_Pair = tuple[Vec, Vec]


class _Grid(NamedTuple):
    """Contiguous rows in three dimensions of any strides, so that neither a transpose nor a broadcast is copied."""

    first: Ptr
    outer: int
    middle: int
    inner: int


def _grid(tensor: Tensor, shape: Sequence[int]) -> _Grid:
    if tensor.shape[-1] != shape[-1] or tensor.stride(-1) != 1:
        tensor = tensor.expand(*tensor.shape[:-1], shape[-1]).contiguous()
    tensor = tensor.expand(1, 1, 1, *shape).flatten(0, -4)
    return _Grid(tensor[0, 0, 0], *tensor.stride()[:3])


@inline
def _row(grid: _Grid, i: int, j: int, k: int, column: int) -> Ptr:
    return seek(grid.first, 0, i * grid.outer + j * grid.middle + k * grid.inner + column)


@inline
def _rotated(x: _Pair, cos: _Pair, sin: _Pair, transposed: int) -> _Pair:
    if transposed:
        return x[0] * cos[0] + x[1] * sin[1], x[1] * cos[1] - x[0] * sin[0]
    return x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1]


@inline
def _apart(p: Ptr, at: Block, span: int) -> _Pair:
    return p[at], seek(p, 0, span)[at]


@blockwise
def _rotate_apart(at: Block, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, span: int, transposed: int) -> None:
    a, b = _rotated(_apart(x, at, span), _apart(cos, at, span), _apart(sin, at, span), transposed)
    y[at], seek(y, 0, span)[at] = a, b


@blockwise
def _rotate_neighbours(at: Block, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, transposed: int) -> None:
    a, b = _rotated(evens_odds(x[at]), evens_odds(cos[at]), evens_odds(sin[at]), transposed)
    y[at] = interleave(a, b)


@blockwise
def _rotate_deinterleaved(at: Block, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, span: int) -> None:
    low = Block(2 * at.start, min(2 * at.size, LANES))
    both = concatenate(x[low], x[Block(low.start + LANES, 2 * at.size - low.size)])
    a, b = _rotated(evens_odds(both), _apart(cos, at, span), _apart(sin, at, span), 0)
    y[at], seek(y, 0, span)[at] = a, b


def _kernel(name: str, rotate_section: Any) -> Kernel:
    """Make the kernel for one kind of pair, so that a model compiles only the one that it uses."""
    rotate_section = inline(rotate_section)

    def body(
        start: int, stop: int, x: _Grid, cos: _Grid, sin: _Grid, y: Ptr, shape: tuple[int, ...], span: int, back: int
    ) -> None:
        middle, inner, width, section = shape
        i, j, k = start // (middle * inner), start // inner % middle, start % inner
        for row in range(start, stop):
            column = 0
            while column < width:
                tables = _row(cos, i, j, k, column), _row(sin, i, j, k, column)
                rotate_section(width, span, back, _row(x, i, j, k, column), *tables, seek(y, row, column))
                column += section
            # Counting, since two divisions would take as long as a row.
            k += 1
            if k == inner:
                j, k = j + 1, 0
                if j == middle:
                    i, j = i + 1, 0

    body.__name__ = name
    return Kernel(body)


_APART = _kernel("apart", lambda width, span, back, *rows: _rotate_apart(span, *rows, span, back))
_NEIGHBOURS = _kernel("neighbours", lambda width, span, back, *rows: _rotate_neighbours(width, *rows, back))
_DEINTERLEAVED = _kernel("deinterleaved", lambda width, span, back, *rows: _rotate_deinterleaved(span, *rows, span))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, span: int, form: str, y: Tensor) -> None:
    if not x.dtype == cos.dtype == sin.dtype:
        cos, sin = cos.float(), sin.float()
    width = x.shape[-1]
    kernel = _DEINTERLEAVED if form == "deinterleaved" else _NEIGHBOURS if span == 1 else _APART
    grids = (_grid(tensor, x.shape) for tensor in (x, cos, sin))
    shape = (*(1, 1, *x.shape)[-3:], width if span == 1 else 2 * span)
    launch(kernel, y.numel() // width, *grids, y, shape, span, int(form == "transposed"), traffic=2 * y.nbytes)


@blockwise
def _add_apart(at: Block, grad: Ptr, x: Ptr, cos: Ptr, sin: Ptr, span: int) -> None:
    (g, h), (a, b) = _apart(grad, at, span), _apart(x, at, span)
    cos[at] += g * a
    sin[at] -= g * b
    seek(cos, 0, span)[at] += h * b
    seek(sin, 0, span)[at] += h * a


@blockwise
def _add_neighbours(at: Block, grad: Ptr, x: Ptr, cos: Ptr, sin: Ptr) -> None:
    g, values = grad[at], x[at]
    a, b = evens_odds(values)
    cos[at] += g * values
    sin[at] += g * interleave(0.0 - b, a)


@Kernel
def _sum_products(
    start: int, stop: int, grad: Ptr, x: Ptr, users: Ptr, cos: Ptr, sin: Ptr, count: int, width: int, span: int
) -> None:
    """Sum the tables' gradients.

    An item is a row of the tables. `users` lists the `count` rows of `x` that it is broadcast to.
    """
    for item in range(start, stop):
        sums = cached(seek(cos, item, 0)), cached(seek(sin, item, 0))
        for user in range(count):
            row = seek(users, item, 0)[user]
            if span == 1:
                _add_neighbours(width, seek(grad, row, 0), seek(x, row, 0), *sums)
            else:
                _add_apart(span, seek(grad, row, 0), seek(x, row, 0), *sums, span)


def table_gradients(grad: Tensor, x: Tensor, shape: Sequence[int], span: int) -> tuple[Tensor, Tensor]:
    if span > 1 and (sections := x.shape[-1] // (2 * span)) > 1:  # each becomes a row of its own
        grad, x = (tensor.unflatten(-1, (sections, -1)) for tensor in (grad, x))
        cos, sin = table_gradients(grad, x, (*shape[:-1], sections, 2 * span), span)
        return cos.flatten(-2), sin.flatten(-2)
    cos, sin = (x.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    width, kept_first = x.shape[-1], sorted(range(x.ndim - 1), key=lambda dim: shape[dim] == 1)
    rows = torch.arange(x.numel() // width, device=x.device).view(x.shape[:-1])
    users = rows.permute(kept_first).reshape(cos.numel() // width, -1).contiguous()
    launch(_sum_products, len(users), as_rows(grad), as_rows(x), users, cos, sin, users.shape[1], width, span)
    return cos, sin

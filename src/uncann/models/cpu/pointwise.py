"""Rotary embedding and SwiGLU for a few tokens. They round wherever transformers does."""

import torch
from torch import Tensor

from uncann.runtime.cpu.blocks import LANES, Block, blockwise
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, seek, stack
from uncann.runtime.cpu.tiles import count_tiles, locate_tile
from uncann.runtime.cpu.vector import Vec


@inline
def _rounded(like: Ptr, v: Vec) -> Vec:
    """`v`, rounded to the dtype that `like` points to."""
    room = stack(like, LANES)
    room[Block(0, LANES)] = v
    return room[Block(0, LANES)]


@blockwise
def _turn(at: Block, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, half: int) -> None:
    """y = x * cos + (-second half, first half) * sin"""
    later = Block(at.start + half, at.size)
    a, b = x[at], x[later]
    y[at] = _rounded(y, a * cos[at]) - _rounded(y, b * sin[at])
    y[later] = _rounded(y, b * cos[later]) + _rounded(y, a * sin[later])


@Kernel
def _rotate(start: int, stop: int, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, heads: int, half: int) -> None:
    """Apply the rotary embedding. An item is a head of a token."""
    for item in range(start, stop):
        _turn(half, seek(x, item, 0), seek(cos, item // heads, 0), seek(sin, item // heads, 0), seek(y, item, 0), half)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of x.

    x is `[tokens, heads, size]` and the tables `[tokens, size]`, all contiguous and of one dtype.
    """
    (tokens, heads, size), y = x.shape, torch.empty_like(x)
    _rotate.prepare(tokens * heads, x, cos, sin, y, heads, size // 2)(x, cos, sin, y)
    return y


@blockwise
def _activate(at: Block, gate: Ptr, up: Ptr, y: Ptr) -> None:
    a = gate[at]
    y[at] = _rounded(y, a / (1.0 + exp(0.0 - a))) * up[at]


@Kernel
def _swiglu(start: int, stop: int, gate: Ptr, up: Ptr, y: Ptr, width: int) -> None:
    for item in range(start, stop):
        row, column, size = locate_tile(item, width)
        _activate(size, seek(gate, row, column), seek(up, row, column), seek(y, row, column))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, of contiguous tensors of one shape and dtype."""
    y, width = torch.empty_like(gate), gate.shape[-1]
    _swiglu.prepare(count_tiles(gate.numel() // width, width), gate, up, y, width)(gate, up, y)
    return y

"""Writing and reading the rows of a paged cache, at a cost that depends on the tokens alone.

*Pages* are a view of a cache as [blocks, block_size, ...], in which `pages[block, row]` is one token. An ND cache is
its own pages, and `nz_pages` and `as_nz_pages` view an NZ one so.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uncann.ascend.aclnn.tensors import NARROW_BITS
from uncann.ascend.contract import Operands, Packed, Spec, like
from uncann.ascend.contract.checks import may_read
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.private import increment_version

STRIP_BYTES = 32
"""What an NZ block holds of one token, before it goes on to the next token."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEW = 64
"""Up to this many slots, Python finds their range sooner than PyTorch."""
_MANY = 1 << 14
"""From this many elements, NumPy writes them sooner: it copies whole rows, and PyTorch each element."""


def nz_pages(cache: Tensor) -> Tensor:
    """The pages of an NZ cache, [blocks, strips, block_size, C], whose strips may lie in any number of axes."""
    return cache.movedim(-2, 1)


def as_nz_pages(cache: Tensor, strip: int | None = None) -> Tensor:
    """The pages of a cache of shape [blocks, block_size, ...] whose blocks, each contiguous, are in NZ all the same.

    `strip` is the width of a strip in elements, where that is not 32 bytes.
    """
    blocks, block_size, *token = cache.shape
    strip = strip or STRIP_BYTES // cache.itemsize
    return nz_pages(cache.view(blocks, math.prod(token) // strip, block_size, strip))


def as_bits(tensor: Tensor) -> Tensor:
    """A tensor's elements as integers, since PyTorch cannot index every dtype."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def updated(given: Operands, role: str) -> Spec | Packed:
    """The spec of the output that updates this input, whose elements in C may be of a type that PyTorch lacks."""
    name, tensor = given.element_type(role), given[role]
    return Packed(tensor.shape, torch.uint8, name) if given.in_c and name in NARROW_BITS else like(tensor)


def in_place(**parameters: str) -> dict[str, Any]:
    """A form's keywords by which each of these roles, and the output `new_<role>`, are that one parameter."""
    return {prefix + role: name for role, name in parameters.items() for prefix in ("", "new_")}


def start_from(old: Tensor, new: Tensor) -> Tensor:
    """Fill `new`, an output that updates the input `old`, with that input's values.

    In place, there is nothing to copy.
    """
    if new.data_ptr() != old.data_ptr():
        as_bits(new).copy_(as_bits(old))
    return new


def _array(tensor: Tensor) -> np.ndarray:
    """An array over a CPU tensor of integers, which must outlive it. `Tensor.numpy` would forbid resizing that."""
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    layout = {"typestr": f"i{tensor.itemsize}", "shape": tuple(tensor.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (tensor.data_ptr(), False), **layout}))


def _unravel(slots: Any, sizes: Sequence[int]) -> tuple[Any, ...]:
    """The index in each dimension of `sizes`, for a slot or a tensor of them."""
    places = []
    for size in sizes[:0:-1]:
        places.append(slots % size)
        slots = slots // size
    return slots, *places[::-1]


def read(pages: Tensor, blocks: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[i] = pages[blocks[i], rows[i]]`, for int64 places that are within the cache."""
    if not out.numel():
        return
    # With one index for a block and a row, whatever their strides, each token is copied whole.
    pitch = math.gcd(*pages.stride()[:2]) or 1
    per_block, per_row = pages.stride(0) // pitch, pages.stride(1) // pitch
    count = (pages.shape[0] - 1) * per_block + (pages.shape[1] - 1) * per_row + 1
    tokens = as_bits(pages).as_strided((count, *pages.shape[2:]), (pitch, *pages.stride()[2:]))
    index, out = blocks * per_block + rows * per_row, as_bits(out)
    if out.is_contiguous() and tokens[0].is_contiguous():
        torch.index_select(tokens.flatten(1), 0, index, out=out.flatten(1))
    else:
        out.copy_(tokens[index].reshape(out.shape))


class Slots:
    """Checked places in a cache. Make all that a call needs before its first write, so that a refusal writes nothing.

    Args:
        name: The caller's name for `slots`.
        slots: `block * block_size + row` for each token, in any shape. A negative one is padding.
        sizes: The number of blocks and their size, or any other dimensions that a slot counts through.
    """

    def __init__(self, name: str, slots: Tensor, *sizes: int) -> None:
        self.count, self._rank, capacity = slots.numel(), len(sizes), math.prod(sizes)
        slots = slots if slots.ndim == 1 else slots.flatten()
        self._tokens: Tensor | None = None
        """The tokens that are written, if not all are."""
        self._any: Tensor | None = None
        self._only: tuple[int, ...] | None = None
        self._is_empty = not self.count
        if self._is_empty:
            return
        if not may_read(slots):  # a skipped token repeats one that is written
            valid = (slots >= 0) & (slots < capacity)
            self._tokens = torch.arange(self.count, device=slots.device).where(valid, valid.byte().argmax())
            self._any, slots = valid.any(), slots[self._tokens].clamp(0, capacity - 1)
        else:
            values = slots.tolist() if self.count <= _FEW else torch.stack(slots.aminmax()).tolist()
            if (most := max(values)) >= capacity:
                raise Refusal(INVALID, f"{name} must be less than the cache's {capacity} slots, got {most}")
            self._is_empty = most < 0
            if self._is_empty:
                return
            if self.count == 1:
                self._only = _unravel(most, sizes)
                return
            if min(values) < 0:
                self._tokens = (slots >= 0).nonzero()[:, 0]
                slots = slots[self._tokens]
        self._places = _unravel(slots, sizes)

    def write(self, pages: Tensor, rows: Tensor) -> None:
        """Write the tokens. `rows` has the dtype of `pages`, and holds a token for each slot, in any shape."""
        if self._is_empty:
            return
        if self._only:
            token = pages[self._only]
            token, rows = (token, rows) if rows.itemsize > 1 else (as_bits(token), as_bits(rows))
            token.copy_(rows.reshape(token.shape))
            return
        rows = rows.reshape(self.count, *pages.shape[self._rank :])
        pages, rows = as_bits(pages), as_bits(rows)
        if self._tokens is not None:
            rows = rows.index_select(0, self._tokens)
        if self._any is not None:
            rows = rows.where(self._any, pages[self._places])
        if rows.is_cpu and rows.numel() >= _MANY:
            _array(pages)[tuple(map(_array, self._places))] = _array(rows)
            increment_version([pages])
        else:
            pages.index_put_(self._places, rows)

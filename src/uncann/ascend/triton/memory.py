"""Loads, stores and atomics on the tensors' own memory, each checked against the tensor that its pointer came from.

A pointer is an int64: the address, which is below 2^47, and above bit 48 the number of the argument. Arithmetic keeps
that number. A pointer that was made from an integer has 0 there, and may reach any npu storage that is alive.
"""

import os
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.device import memory
from uncann.ascend.triton.kinds import Array

_TAG = 48
ADDRESS = np.int64((1 << _TAG) - 1)

_updating = threading.RLock()  # so that an atomic is atomic among the launches of several threads too
os.register_at_fork(after_in_child=_updating._at_fork_reinit)  # type: ignore[attr-defined]


class OutOfBounds(IndexError, RuntimeError):
    """A kernel's access outside a tensor."""


class Region:
    """The bytes from a tensor's first element to its last, or those of a storage."""

    __slots__ = ("address", "name", "nbytes", "owner", "start", "views", "was_written")

    def __init__(self, name: str, owner: Any, address: int, nbytes: int, tag: int = 0) -> None:
        self.name, self.owner, self.address, self.nbytes = name, owner, address, nbytes
        self.start, self.was_written = address + (tag << _TAG), False
        self.views: dict[np.dtype, Array] = {}

    def view(self, dtype: np.dtype) -> Array:
        """The region as an array whose element i starts at byte i.

        So a pointer needs no division, and NumPy checks the upper bound.
        """
        if (found := self.views.get(dtype)) is None:
            count = max(self.nbytes - dtype.itemsize + 1, 0)
            layout = {"data": (self.address or 1, False), "shape": (count,), "strides": (1,), "typestr": dtype.str}
            found = self.views[dtype] = np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
        return found


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    return (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize


class Memory:
    """What one launch may reach."""

    def __init__(self) -> None:
        self.arguments: list[Region] = []
        self._by_address: list[Region] = []
        self._reaches_storages = settings.triton_reaches_storages()

    def pointer_to(self, name: str, tensor: Tensor) -> np.int64:
        address, nbytes = tensor.data_ptr(), _span(tensor)
        if self._reaches_storages:  # an empty view has no address of its own
            address, nbytes = (storage := tensor.untyped_storage()).data_ptr(), storage.nbytes()
        self.arguments.append(region := Region(name, tensor, address, nbytes, len(self.arguments) + 1))
        return np.int64(region.start + self._reaches_storages * tensor.storage_offset() * tensor.itemsize)

    def _region(self, pointer: int) -> Region | None:
        if tag := (pointer + (1 << _TAG - 2)) >> _TAG:  # a pointer somewhat below address 0 still names its argument
            return self.arguments[tag - 1] if 0 < tag <= len(self.arguments) else None
        for region in self._by_address:
            if 0 <= pointer - region.start < region.nbytes:
                return region
        hosts = [memory.holding(pointer) if pointer > 0 else None, *(a.owner.untyped_storage() for a in self.arguments)]
        for host in hosts:
            if host is not None and 0 <= pointer - host.data_ptr() < host.nbytes():
                self._by_address.append(region := Region("", host, host.data_ptr(), host.nbytes()))
                return region
        return None

    def _parts(self, pointers: Array, dtype: np.dtype, verb: str, where: str) -> Iterator[tuple[Region, Array]]:
        """Each region that these pointers reach, with the mask of those that do. It raises for any that reach none."""
        left = np.ones(pointers.shape, bool)
        while left.any():
            region = self._region(low := int(pointers[left].min()))
            if region is None or not 0 <= low - region.start <= region.nbytes - dtype.itemsize:
                raise OutOfBounds(f"{verb} {_outside(region, low, dtype)}, at {where}{_cure(region, low, dtype)}")
            inside = left & (pointers <= region.start + region.nbytes - dtype.itemsize)
            yield region, inside
            left = left & ~inside

    def read(self, pointers: Array, dtype: np.dtype, where: str) -> Array:
        if not pointers.size:
            return np.empty(0, dtype)
        low = int(pointers.min() if pointers.ndim else pointers)
        if (region := self._region(low)) and low >= region.start:
            try:
                return region.view(dtype)[pointers - region.start]
            except IndexError:  # they reach several tensors, or some are out of bounds
                pass
        pointers = np.asarray(pointers)
        values = np.empty(pointers.shape, dtype)
        for region, inside in self._parts(pointers, dtype, "loads from", where):
            values[inside] = region.view(dtype)[pointers[inside] - region.start]
        return values

    def write(self, pointers: Array, values: Array, where: str) -> None:
        """Store values. Nothing is written if any pointer is out of bounds."""
        if not pointers.size:
            return
        low = int(pointers.min() if pointers.ndim else pointers)
        if (region := self._region(low)) and low >= region.start:
            try:
                region.view(values.dtype)[pointers - region.start] = values
                region.was_written = True
                return
            except IndexError:
                pass
        pointers = np.asarray(pointers)
        for region, inside in list(self._parts(pointers, values.dtype, "stores to", where)):
            offsets = pointers[inside] - region.start
            region.view(values.dtype)[offsets] = np.broadcast_to(values, pointers.shape)[inside]
            region.was_written = True

    def update(self, pointers: Array, operands: list[Array], combine: Callable[..., Array], where: str) -> Array:
        """`*pointer = combine(*pointer, *operands)`, in order where pointers repeat. It returns what was there."""
        dtype = operands[0].dtype
        list(self._parts(pointers, dtype, "updates", where))
        order = np.argsort(pointers, kind="stable")
        turns = np.empty(len(order), np.int64)  # how many earlier lanes have the same pointer
        turns[order] = np.arange(len(order)) - np.searchsorted(pointers[order], pointers[order])
        before, by_turn = np.empty(len(order), dtype), np.argsort(turns, kind="stable")
        for lanes in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
            with _updating:
                before[lanes] = old = self.read(pointers[lanes], dtype, where)
                self.write(pointers[lanes], combine(old, *(each[lanes] for each in operands)), where)
        return before


def _outside(region: Region | None, pointer: int, dtype: np.dtype) -> str:
    if region is None or not region.name:
        return f"address {pointer & int(ADDRESS):#x}, which no npu tensor has"
    element, count = (pointer - region.start) // dtype.itemsize, region.nbytes // dtype.itemsize
    whose = "'s storage" if settings.triton_reaches_storages() else ""
    return f"element {element} of {region.name}{whose}, which spans {count} elements"


def _cure(region: Region | None, pointer: int, dtype: np.dtype) -> str:
    if region is None or not region.name:
        return ""
    storage = region.owner.untyped_storage()
    if not 0 <= region.address + pointer - region.start - storage.data_ptr() <= storage.nbytes() - dtype.itemsize:
        return ""
    return ". That is still in its storage: if the kernel means to go there, set UNCANN_TRITON_BOUNDS=storage"

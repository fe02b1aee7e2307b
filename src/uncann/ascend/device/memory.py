"""An npu tensor's memory: a host storage, which an npu storage points at and keeps alive."""

import operator
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from uncann.ascend.device import ledger, native, private

_HOST = torch.device("cpu")

_live: dict[int, UntypedStorage] = {}
_kept: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()


class _Block:
    """What an npu storage owns, where there is no fast path. That has its own, for the storages that it makes."""

    __slots__ = ("host", "index", "nbytes")

    def __init__(self, index: int) -> None:
        self.index, self.nbytes = index, 0

    def hold(self, host: UntypedStorage) -> None:
        self.host = _live[id(self)] = host
        if (nbytes := host.nbytes()) != self.nbytes:
            if self.nbytes:
                ledger.enter(self.index, self.nbytes, freed=True)
            ledger.enter(self.index, nbytes, freed=False)
            self.nbytes = nbytes

    def __del__(self, enter: Any = ledger.enter, live: Any = _live) -> None:  # globals are gone at exit
        live.pop(id(self), None)
        enter(self.index, self.nbytes, freed=True)


def label(host: UntypedStorage, device: torch.device) -> UntypedStorage:
    """An npu storage over a host storage's bytes. Nothing is copied."""
    index, nbytes = device.index, host.nbytes()
    ledger.check_room(index, nbytes)
    storage: Any = private.storage_at(host.data_ptr(), device, nbytes)
    if native.library:
        native.library.attach_storage(storage._cdata, host._cdata)
    else:
        storage._block = block = _Block(index)
        block.hold(host)
    return storage


def label_swapped(host: UntypedStorage, device: torch.device) -> UntypedStorage:
    """Like `label`, for memory that is the host's on the chip too. The ledger does not count it, and it cannot grow."""
    storage: Any = private.storage_at(host.data_ptr(), device, host.nbytes())
    storage._swapped = _kept[host._cdata] = host
    return storage


def _owned(storage: Any) -> UntypedStorage | None:
    """The host storage that an npu storage owns. None if C++ made it around another's pointer, as pickle does."""
    if native.library:
        return (host := native.library.host_of(storage._cdata)) and private.storage_of(host)
    return (block := getattr(storage, "_block", None)) and block.host


def is_owned(storage: Any) -> bool:
    """Whether an npu storage has a host storage that keeps its memory alive."""
    return _owned(storage) is not None


def host_storage(storage: Any) -> UntypedStorage:
    host = _owned(storage)
    return private.storage_at(storage.data_ptr(), _HOST, storage.nbytes()) if host is None else host


def host_view(tensor: Tensor) -> Tensor:
    """An npu tensor's memory, as a CPU tensor. Any other tensor is returned as it is."""
    if not tensor.is_npu:  # type: ignore[attr-defined]
        return tensor
    check_within("an npu tensor", tensor, storage := tensor.untyped_storage())
    return private.tensor_on(host_storage(storage), None, tensor)


def lies_within(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether a tensor's elements are all inside its storage.

    A tensor outlives its memory when its storage is resized, as FSDP does to a weight that it has sharded.
    """
    room = storage.nbytes() // tensor.itemsize - tensor.storage_offset()
    if tensor.is_contiguous():
        return (count := tensor.numel()) <= room or not count
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) < room


def check_within(name: str, tensor: Tensor, storage: UntypedStorage) -> None:
    if not lies_within(tensor, storage):
        got = f"shape {tuple(tensor.shape)} on {storage.nbytes()} bytes"
        raise FreedStorageError(f"{name} must lie within its storage, which was freed or shrunk, got {got}")


class FreedStorageError(RuntimeError, ValueError):
    """A tensor has outlived its memory. PyTorch raises a RuntimeError for that, and uncann's operators a ValueError."""


def holding(address: int) -> UntypedStorage | None:
    """The host storage that this byte is in, for callers that have only a pointer."""
    if native.library and (weak := native.library.host_holding(address)):
        return private.storage_of(weak, release=True)
    hosts = [*list(_live.values()), *_kept.values()]
    return next((host for host in hosts if 0 <= address - host.data_ptr() < host.nbytes()), None)


def keep(address: int) -> UntypedStorage | None:
    """Like `holding`, which then finds the storage for as long as the caller has it, even without any npu tensor."""
    if (host := holding(address)) is not None:
        _kept[host._cdata] = host
    return host


def point(storage: Any, host: UntypedStorage) -> None:
    """Point an npu storage at a host storage, which may be its own after that has moved."""
    if native.library:
        native.library.attach_storage(storage._cdata, host._cdata)
        return
    if not hasattr(storage, "_block"):
        storage._block = _Block(storage.device.index)
    private.repoint(storage, host.data_ptr(), host.nbytes())
    storage._block.hold(host)


def resize(storage: UntypedStorage, nbytes: int) -> None:
    """Resize an npu storage. Every view of it follows."""
    if (nbytes := operator.index(nbytes)) < 0:
        raise ValueError(f"size must be 0 or more, got {nbytes}")
    if (host := _owned(storage)) is None or not host.resizable():
        raise RuntimeError("Trying to resize storage that is not resizable: it is shared, or another's memory")
    ledger.check_room(storage.device.index, max(nbytes - host.nbytes(), 0))
    try:
        host.resize_(nbytes)
    except RuntimeError as error:
        ledger.check_host(storage.device.index, error)
        raise
    point(storage, host)


def share(storage: Any) -> UntypedStorage:
    """An npu storage's host storage, moved to memory that other processes can map. It is a copy if it owns none."""
    if (host := _owned(storage)) is None or not host.nbytes():
        storage._sent = host_storage(storage).clone().share_memory_()  # kept until the other process has mapped it
        return storage._sent
    if not hasattr(storage, "_shared"):
        storage._shared = host.share_memory_()
        point(storage, storage._shared[:])  # which refuses to grow, where the shared one would crash
    return storage._shared


def receive(shared: UntypedStorage, device: torch.device) -> UntypedStorage:
    """An npu storage over memory that another process has passed through `share`."""
    storage = label(shared, device)
    share(storage)
    return storage


def follow(tensor: Tensor, view: Tensor) -> None:
    """Give an npu tensor the layout that an operator left its host view with. The memory may have moved."""
    storage: Any = tensor.untyped_storage()
    host = view.untyped_storage()
    if storage.data_ptr() != host.data_ptr() or storage.nbytes() != host.nbytes():
        if host_storage(storage) is host:
            point(storage, host)
        else:
            storage = label(host, tensor.device)
    elif (tensor.shape == view.shape and tensor.stride() == view.stride()) or not lies_within(view, host):
        return  # the second, if the memory failed to grow
    private.point_at(tensor, storage, view)

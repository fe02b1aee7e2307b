"""An npu tensor's memory: a host storage, which an npu storage points at and keeps alive."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from uncann.ascend.device import private

_HOST = torch.device("cpu")

allocated: Counter[int] = Counter()
"""Bytes, by device index."""
peak: Counter[int] = Counter()


class _Allocation:
    __slots__ = ("host", "index", "nbytes")

    def __init__(self, host: UntypedStorage, index: int) -> None:
        self.host, self.index, self.nbytes = host, index, 0
        self.count()

    def count(self) -> None:
        index, nbytes = self.index, self.host.nbytes()
        allocated[index] += nbytes - self.nbytes
        self.nbytes, peak[index] = nbytes, max(peak[index], allocated[index])

    def __del__(self, allocated: Counter[int] = allocated) -> None:  # the module's names are gone at exit
        allocated[self.index] -= self.nbytes


def label(host: UntypedStorage, device: torch.device) -> UntypedStorage:
    """The same bytes, on an npu device."""
    storage: Any = private.storage_at(host.data_ptr(), device, host.nbytes())
    storage._allocation = _Allocation(host, device.index)
    return storage


def host_storage(storage: Any) -> UntypedStorage:
    try:
        return storage._allocation.host
    except AttributeError:  # made in C++ around another's pointer, as by pickle
        return private.storage_at(storage.data_ptr(), _HOST, storage.nbytes())


def host_view(tensor: Tensor) -> Tensor:
    """An npu tensor's memory, as a CPU tensor. Any other tensor is returned as it is."""
    return private.tensor_on(host_storage(tensor.untyped_storage()), None, tensor) if tensor.is_npu else tensor  # type: ignore[attr-defined]


def follow(tensor: Tensor, view: Tensor) -> None:
    """Give an npu tensor the layout that an operator left its host view with. The memory may have moved."""
    storage: Any = tensor.untyped_storage()
    host = view.untyped_storage()
    if storage.data_ptr() != host.data_ptr() or storage.nbytes() != host.nbytes():
        # Older views keep a stale pointer, but reach their bytes through the same host storage.
        allocation, storage = getattr(storage, "_allocation", None), label(host, tensor.device)
        if allocation is not None and allocation.host is host:
            storage._allocation = allocation
            allocation.count()
    elif tensor.shape == view.shape and tensor.stride() == view.stride():
        return
    private.point_at(tensor, storage, view)

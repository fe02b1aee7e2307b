"""A handle on an npu tensor's memory that is plain data, so that any process of this user can open it, many times.

Trainers hand their weights to inference servers in this way. A `multiprocessing` queue needs none of it.
"""

import os
import struct
import sys
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from uncann.ascend.device import memory, state

_reduce_on_host = reductions.reduce_tensor
_PLACE = struct.Struct("=qqQQ")  # a process, its descriptor, and that file's inode and device


class _Handle(bytes):
    """The bytes that identify shared memory. The object keeps the memory alive in the process that made it."""

    memory: UntypedStorage

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def _handle_of(storage: UntypedStorage) -> _Handle:
    shared: Any = memory.share(storage)
    status = os.fstat(descriptor := shared._get_shared_fd())
    handle = _Handle(_PLACE.pack(os.getpid(), descriptor, status.st_ino, status.st_dev))
    handle.memory = shared
    return handle


def _opened(handle: bytes, nbytes: int) -> UntypedStorage:
    if not isinstance(handle, bytes) or len(handle) != _PLACE.size:
        raise ValueError(f"storage_handle must be one that uncann's reduce_tensor made, got {handle!r}")
    process, number, *identity = _PLACE.unpack(handle)
    path = f"/proc/{process}/fd/{number}"
    try:
        status = os.stat(path)
        if [status.st_ino, status.st_dev] != identity:
            raise FileNotFoundError(path)
        descriptor = os.open(path, os.O_RDWR)
    except OSError as error:
        raise RuntimeError(f"process {process} must keep a tensor alive until it has been rebuilt here") from error
    try:
        if not 0 < nbytes <= status.st_size:
            raise ValueError(f"storage_size_bytes must be from 1 to {status.st_size}, got {nbytes}")
        return UntypedStorage._new_shared_fd_cpu(descriptor, nbytes)  # type: ignore[attr-defined]
    finally:
        os.close(descriptor)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: Any,
    tensor_stride: Any,
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: Any,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: Any,
    ref_counter_offset: Any,
    event_handle: Any,
    event_sync_required: Any,
) -> Tensor:
    """Rebuild a tensor from its handle.

    The arguments are the vendor's, since programs replace the device by its position. The last four are unused.
    """
    tensor = torch.empty(0, dtype=dtype, device=torch.device("npu", state.index_of(storage_device)))
    if storage_offset_bytes:
        raise ValueError(f"storage_offset_bytes must be 0, as reduce_tensor left it, got {storage_offset_bytes}")
    if storage_handle is None:
        tensor = tensor.new_empty(tensor_size)
    else:
        storage = memory.receive(_opened(storage_handle, storage_size_bytes), tensor.device)
        tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    reduced = _reduce_on_host(tensor)  # with PyTorch's checks
    has_descriptors = sys.platform == "linux" and torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    if tensor.device.type != "npu" or not has_descriptors:
        return reduced
    from torch_npu.multiprocessing import reductions as vendors  # where programs put their own function

    storage = tensor.untyped_storage()
    memory.check_within("tensor", tensor, storage)
    layout = type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset(), torch.TypedStorage, tensor.dtype
    place = tensor.device.index, _handle_of(storage) if storage.nbytes() else None, storage.nbytes(), 0
    return vendors.rebuild_npu_tensor, (*layout, *place, tensor.requires_grad, None, 0, None, False)


def install() -> None:
    reductions.reduce_tensor = _reduce_tensor

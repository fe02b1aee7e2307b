"""Moving tensors into one flat buffer, as the fused optimisers do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.device import memory, private


def _in_place(tensors: Sequence[Tensor]) -> Tensor:
    """Move npu tensors into a flat buffer.

    Each tensor keeps a storage of its own, which moves, so that its views follow and it is saved alone. The memory is
    counted under those storages, and not again under the buffer's.
    """
    first, start = tensors[0], 0
    with torch.no_grad():
        flat = torch.cat([memory.host_view(tensor).reshape(-1) for tensor in tensors])
    host = flat.untyped_storage()
    for tensor in filter(Tensor.numel, tensors):
        if tensor.nbytes != tensor.untyped_storage().nbytes():  # the rest of that storage is another's
            tensor.data = torch.empty_like(tensor)
        memory.point(tensor.untyped_storage(), host[start : start + tensor.nbytes])
        start += tensor.nbytes
    storage = private.storage_at(host.data_ptr(), first.device, host.nbytes())
    storage._host = host  # type: ignore[attr-defined]
    return private.tensor_on(storage, first.device.index, flat)


def combine(tensors: Sequence[Tensor]) -> Tensor:
    """Move tensors into one flat buffer, and return it. They are contiguous, and have one dtype and one device."""
    if tensors[0].device.type == "npu":
        return _in_place(tensors)
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view(tensor.shape)
    return flat


def get_storage_size(tensor: Tensor) -> int:
    """The size of a tensor's storage, in elements."""
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def npu_change_data_ptr(dst: Tensor, src: Tensor, index: int) -> int:
    """Point the storage of `dst` into that of `src`, from its element `index`. Nothing is copied."""
    if not (dst.is_npu and dst.device == src.device and dst.dtype == src.dtype):  # type: ignore[attr-defined]
        got = f"{dst.dtype} on {dst.device} and {src.dtype} on {src.device}"
        raise RuntimeError(f"dst and src must have one dtype and one npu device, got {got}")
    size, storage = get_storage_size(dst), src.untyped_storage()
    last = get_storage_size(src) - size
    if not 0 <= index <= last:
        raise RuntimeError(f"index must be from 0 to {last}, for dst to fit in src, got {index}")
    if dst.device.type != "npu":
        dst.data = src.detach().as_strided(dst.shape, dst.stride(), index + dst.storage_offset())
    elif size:
        host = getattr(storage, "_host", None) or memory.host_storage(storage)
        if host.resizable():  # as it grew, it would free the memory under dst
            memory.point(storage, host := host[:])
        memory.point(dst.untyped_storage(), host[index * dst.itemsize : (index + size) * dst.itemsize])
    return 0

"""Moving a tensor's bits: `Tensor.copy_`, without its conversions, broadcasts and silent overlaps."""

from typing import Any

import torch
from torch import Tensor

from uncann.runtime import aliasing

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: Tensor) -> Tensor:
    """A tensor's memory as integers, which every device can move. FP4, for one, cannot be transposed as itself."""
    if tensor.is_conj() or tensor.is_neg():  # what it shows is not what memory holds, and `copy_` knows
        return tensor
    return tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def check_stored(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that has outlived its memory, on which PyTorch's own kernels would crash too."""
    extent = tensor.nbytes if tensor.is_contiguous() else aliasing.extent(tensor)
    if extent and tensor.storage_offset() * tensor.itemsize + extent > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} must lie within its storage, which was freed or shrunk")


def _check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if tensor.is_meta:
        raise ValueError(f"{name} must hold data, got a tensor on the meta device")
    check_stored(name, tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"copy cannot record a gradient, but {name} requires one; use torch.no_grad()")


def _repeats_an_element(tensor: Tensor) -> bool:
    if not aliasing.overlaps_itself(tensor):
        return False
    span = aliasing.extent(tensor) // tensor.itemsize
    if tensor.numel() > span:
        return True
    # Dimensions that interleave, such as strides (2, 3), may or may not collide.
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = (offsets[:, None] + stride * torch.arange(size, device="cpu")).flatten()
    return len(offsets.unique()) < len(offsets)


def check_copy(dst: Any, src: Any, part: str = "") -> None:
    """Check the arguments of a copy. `part` follows the arguments' names in a message."""
    _check_dense(f"dst{part}", dst)
    _check_dense(f"src{part}", src)
    if src.dtype != dst.dtype:
        raise TypeError(f"src{part} must have the dtype of dst{part}, {dst.dtype}, got {src.dtype}")
    if src.shape != dst.shape:
        raise ValueError(f"src{part} must have the shape of dst{part}, {tuple(dst.shape)}, got {tuple(src.shape)}")
    if _repeats_an_element(dst):
        raise ValueError(f"dst{part} must not overlap itself, got shape {tuple(dst.shape)} and strides {dst.stride()}")


def apart_from(src: Tensor, *targets: Tensor) -> Tensor:
    """`src`, or a copy if writing the targets would change it."""
    for target in targets:
        if target.device == src.device and src.numel() and target.numel() and aliasing.share_memory(target, src):
            return as_bits(src).clone().view(src.dtype)
    return src


def move_bits(dst: Tensor, src: Tensor, non_blocking: bool) -> None:
    """Copy the bits. The tensors must have passed `check_copy`, and share no memory."""
    lazy = dst.is_conj() or dst.is_neg() or src.is_conj() or src.is_neg()
    target, source = (dst.detach(), src.detach()) if lazy else (as_bits(dst), as_bits(src))
    target.copy_(source, non_blocking=non_blocking)

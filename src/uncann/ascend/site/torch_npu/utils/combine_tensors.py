"""Flat buffers that hold many tensors."""

from collections.abc import Sequence

from torch import Tensor

from uncann.ascend.device import flat
from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]
__getattr__ = _attribute_hook(__name__)


def npu_combine_tensors(list_of_tensor: Sequence[Tensor], require_copy_value: bool = True) -> Tensor | None:
    """Move the tensors into a new buffer, which is None if they have no elements. Without the copy, it holds zeros."""
    for tensor in list_of_tensor:
        if not isinstance(tensor, Tensor) or not tensor.is_npu:  # type: ignore[attr-defined]
            got = f"one on {tensor.device}" if isinstance(tensor, Tensor) else repr(tensor)
            raise RuntimeError(f"the tensors to combine must be on the npu, got {got}")
        if not tensor.is_contiguous():
            raise RuntimeError(f"the tensors to combine must be contiguous, got strides {tensor.stride()}")
    if len(kinds := {f"{tensor.dtype} on {tensor.device}" for tensor in list_of_tensor}) > 1:
        raise RuntimeError(f"the tensors to combine must have the same dtype and device, got {sorted(kinds)}")
    if not any(tensor.numel() for tensor in list_of_tensor):
        return None
    combined = flat.combine(list_of_tensor)
    return combined if require_copy_value else combined.zero_()


def get_part_combined_tensor(combined_tensor: Tensor | None, index: int, size: int) -> Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    if not 0 <= index <= index + size <= combined_tensor.numel():
        raise RuntimeError(f"index and size must lie within {combined_tensor.numel()} elements, got {index} and {size}")
    return combined_tensor.view(-1)[index : index + size]


def is_combined_tensor_valid(combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]) -> bool:
    """Whether each tensor is still in the buffer."""
    start, nbytes = (0, 0) if combined_tensor is None else (combined_tensor.data_ptr(), combined_tensor.nbytes)
    return all(t is not None and t.is_contiguous() and 0 <= t.data_ptr() - start < nbytes for t in list_of_tensor)

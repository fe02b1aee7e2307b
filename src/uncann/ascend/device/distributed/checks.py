"""What one rank can tell is wrong with its arguments to a collective."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from uncann.ascend.device import memory

_PREMULTIPLIED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ARITHMETIC = (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)
_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


def plain(call: str, tensor: Tensor) -> Tensor:
    """Return the tensor, which must have memory of its own.

    A functional collective's result has that, once it is waited for.
    """
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        raise TypeError(f"{call}: hccl takes plain, dense tensors, got a {type(tensor).__name__} ({tensor.layout})")
    return tensor


def writable(call: str, tensor: Tensor) -> None:
    if tensor.numel() and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{call}: an output must not overlap itself, got one with strides {tensor.stride()}")


def allocated(call: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        memory.check_within(f"{call}: a tensor", tensor, tensor.untyped_storage())


def alike(call: str, tensors: Sequence[Tensor]) -> None:
    for name in ("device", "dtype"):
        if len(found := {str(getattr(tensor, name)) for tensor in tensors}) > 1:
            raise ValueError(f"{call}: the tensors must have one {name}, got {' and '.join(sorted(found))}")


def count(call: str, name: str, items: Sequence[Any], expected: int) -> None:
    if len(items) != expected:
        raise ValueError(f"{call}: {name} must have a length of {expected}, got {len(items)}")


def elements(call: str, name: str, tensor: Tensor, expected: int) -> None:
    if tensor.numel() != expected:
        raise ValueError(f"{call}: {name} must have {expected} elements, got shape {list(tensor.shape)}")


def rank(call: str, name: str, value: int, size: int) -> int:
    if not 0 <= value < size:
        raise ValueError(f"{call}: {name} must be a rank of the group, from 0 to {size - 1}, got {value}")
    return value


def splits(call: str, name: str, sizes: Sequence[int], tensor: Tensor, size: int) -> list[int]:
    """The rows for each rank: equal shares, unless `sizes` has any."""
    if not tensor.ndim or (not sizes and len(tensor) % size):
        raise ValueError(f"{call}: {name} must have rows that {size} ranks can share, got shape {list(tensor.shape)}")
    if sizes and (len(sizes) != size or min(sizes) < 0 or sum(sizes) != len(tensor)):
        raise ValueError(f"{call}: {name}_split_sizes must be {size} counts that add up to {len(tensor)}, got {sizes}")
    return list(sizes) or [len(tensor) // size] * size


def reduction(call: str, op: Any, dtype: torch.dtype) -> Any:
    """Check a `ReduceOp` against the dtype, and return its kind."""
    if dtype == torch.float4_e2m1fn_x2 or dtype.is_complex:
        raise TypeError(f"{call}: hccl cannot reduce {dtype}")
    known: tuple[Any, ...] = _ARITHMETIC + (() if dtype.is_floating_point else _BITWISE)
    if dtype in _PREMULTIPLIED and isinstance(op, ReduceOp):  # a bare kind has no factor
        known += (ReduceOp.PREMUL_SUM,)
    op = getattr(op, "op", op)
    if op not in known:
        raise ValueError(f"{call}: op must be one of {', '.join(op.name for op in known)} for {dtype}, got {op.name}")
    return op

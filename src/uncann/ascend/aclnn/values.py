"""Scalars and arrays behind handles, and what an operator gets for an argument of any kind."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from uncann.ascend.aclnn import memory, tensors
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.aclnn.tensors import Descriptor
from uncann.ascend.status import INVALID, NULL, Refusal

scalars: Handles[tuple[str, bytes]] = Handles("a scalar", "destroyed")
scalar_lists: Handles[tuple[int, ...]] = Handles("a list of scalars", "destroyed")

ARRAYS: dict[str, Handles[tuple[Any, ...]]] = {
    "const aclIntArray*": Handles("an array of ints", "destroyed"),
    "const aclFloatArray*": Handles("an array of floats", "destroyed"),
    "const aclBoolArray*": Handles("an array of bools", "destroyed"),
}
_ITEMS: dict[str, tuple[str, Any]] = {
    "const aclIntArray*": ("ints", int),
    "const aclFloatArray*": ("floats", int | float),
    "const aclBoolArray*": ("bools", bool),
}

HANDLES = (
    "const aclTensor*",
    "aclTensor*",
    "const aclTensorList*",
    "const aclScalar*",
    "const aclScalarList*",
    *ARRAYS,
)
"""The types for which a Python caller may pass the thing itself: a torch tensor, a list, or a float or a bool."""


def create_scalar(value: int, data_type: int) -> int:
    name = tensors.type_name(data_type)
    if not value:
        raise Refusal(NULL, "value must point to a number, got a null pointer")
    memory.check_mapped(INVALID, "value", value, size := -(-tensors.bits(name) // 8))
    return scalars.add((name, ctypes.string_at(value, size)))


def create_array(arrays: Handles[tuple[Any, ...]], values: Sequence[Any] | None) -> int:
    return arrays.add(tensors.check_given(values))


def create_scalar_list(handles: Sequence[int] | None) -> int:
    members = tensors.check_given(handles)
    for place, handle in enumerate(members):
        scalars.get(f"value[{place}]", handle)
    return scalar_lists.add(members)


def destroy_scalar_list(handle: int) -> None:
    """Destroy a list with its scalars, as the vendor does."""
    for member in scalar_lists.get("array", handle, remove=True):
        scalars.live.pop(member, None)


def is_null(value: Any) -> bool:
    return value is None or (type(value) is int and not value)


def _tensor(name: str, value: Any) -> Descriptor:
    if not isinstance(value, torch.Tensor):
        return tensors.tensors.get(name, value)
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise Refusal(
            INVALID, f"{name} must be a dense tensor that holds data, got a {value.layout} one on {value.device}"
        )
    return Descriptor.of(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, float | bool):
        return value
    type_name, data = scalars.get(name, value)
    if type_name in tensors.NARROW_BITS:
        raise Refusal(INVALID, f"{name} must be a scalar of 8 bits or more, got one of {type_name}")
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, type_name)).item()


def resolve(name: str, kind: str, value: Any) -> Any:
    """What an argument stands for: a descriptor, a list or a number.

    A null pointer is None, and a value of any other type stays as it is.
    """
    if kind not in HANDLES:
        return bool(value) if kind == "bool" else value
    if is_null(value):
        return None
    is_list = isinstance(value, list | tuple)
    if kind == "const aclTensorList*":
        members = value if is_list else tensors.tensor_lists.get(name, value)
        return [_tensor(f"{name}[{index}]", member) for index, member in enumerate(members)]
    if kind == "const aclScalarList*":
        members = value if is_list else scalar_lists.get(name, value)
        return [_number(f"{name}[{index}]", member) for index, member in enumerate(members)]
    if kind in ARRAYS:
        words, item_type = _ITEMS[kind]
        if is_list and not all(isinstance(item, item_type) for item in value):
            raise Refusal(INVALID, f"{name} must hold {words}, got {[type(item).__name__ for item in value[:8]]}")
        return list(value if is_list else ARRAYS[kind].get(name, value))
    return _tensor(name, value) if kind == "const aclTensor*" else _number(name, value)

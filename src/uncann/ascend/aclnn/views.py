"""The calls that read or change what a tensor's handle describes."""

from uncann.ascend.aclnn.tensors import create_tensor, tensors
from uncann.ascend.dtypes import GE_NUMBERS


def shape(handle: int) -> list[int]:
    return list(tensors.get("tensor", handle).shape)


def strides(handle: int) -> list[int]:
    return list(tensors.get("tensor", handle).strides)


def offset(handle: int) -> int:
    return tensors.get("tensor", handle).offset


def format_of(handle: int) -> int:
    return tensors.get("tensor", handle).format


def data_type(handle: int) -> int:
    return GE_NUMBERS[tensors.get("tensor", handle).type_name]


def address(handle: int) -> int:
    return tensors.get("tensor", handle).address


def set_address(handle: int, data: int) -> None:
    tensors.get("tensor", handle).address = data


def describe_anew(
    handle: int,
    dims: list[int] | None,
    dtype: int,
    stride: list[int] | None,
    start: int,
    layout: int,
    storage_dims: list[int] | None,
    data: int,
) -> None:
    """Describe a handle's tensor anew. Null sizes, or a null address, stay as they were.

    The handle gets another descriptor, since an executor's plan holds only for the one that it was made with.
    """
    old = tensors.get("tensor", handle)
    made = create_tensor(dims or old.shape, dtype, stride or None, start, layout, storage_dims, data or old.address)
    tensors.live[handle] = tensors.live.pop(made)

"""What the calls accept."""

from typing import Any

import torch
from torch import Tensor

from uncann.obfuscation import limits
from uncann.obfuscation.limits import ArgumentError, Settings
from uncann.runtime.aliasing import extent

DATA_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 27, torch.int8: 2}
"""The dtypes that the calls take, with the vendor's code for each."""
RELEASES = (3, 16)
"""The values of `cmd` that close: the first in the vendor's PyTorch docs, and the second in its C docs."""

_DATA_TYPE_NAMES = "float32, float16, bfloat16 or int8"
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_VENDOR_NAMES = {"model_key": "model_obf_seed_id", "data_key": "data_obf_seed_id", "threads": "thread_num"}


def _coefficient(value: Any) -> float:
    return 1.0 if value is None else limits.share("obf_coefficient", value)


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def check_fd(name: str, fd: Any) -> None:
    if not (_is_dense(fd) and fd.dtype == torch.int32 and fd.shape == (1,)):
        expected = "what obfuscation_initialize returned, an int32 tensor of shape (1,)"
        raise ArgumentError(f"{name} must be {expected}, got {_described(fd)}")


def check_x(x: Any) -> None:
    if not _is_dense(x):
        got = type(x).__name__ if not isinstance(x, Tensor) else "a nested one" if x.is_nested else x.layout
        raise ArgumentError(f"x must be a dense tensor, got {got}")
    if x.dtype not in DATA_TYPES or not x.ndim:
        raise ArgumentError(f"x must be {_DATA_TYPE_NAMES}, of rank 1 or more, got {_described(x)}")


def check_operands(fd: Any, x: Any, param: Any, obf_coefficient: Any = None) -> float:
    """Make every check that needs no connection, and return the coefficient."""
    check_fd("fd", fd)
    check_x(x)
    if not (_is_dense(param) and param.dtype in _INTEGERS and param.numel()):
        raise ArgumentError(f"param must be an integer tensor with at least one element, got {_described(param)}")
    return _coefficient(obf_coefficient)


def check_opening(
    hidden_size: Any,
    tp_rank: Any,
    cmd: Any,
    *,
    data_type: Any = None,
    model_obf_seed_id: Any = None,
    data_obf_seed_id: Any = None,
    thread_num: Any = None,
    obf_coefficient: Any = None,
) -> Settings | None:
    """Check the arguments of `obfuscation_initialize`, and return them as settings, or None if `cmd` closes."""
    if isinstance(cmd, bool | float | Tensor) or cmd not in (1, 2, *RELEASES):
        raise ArgumentError(f"cmd must be 1 or 2 to open, or 3 or 16 to close, got {cmd!r}")
    if cmd in RELEASES:
        return None
    choices = DATA_TYPES if isinstance(data_type, torch.dtype) else DATA_TYPES.values()
    if isinstance(data_type, bool | float | Tensor) or data_type not in choices:
        raise ArgumentError(f"data_type must be {_DATA_TYPE_NAMES}, or their codes 0, 1, 27, 2, got {data_type!r}")
    _coefficient(obf_coefficient)
    optional = [0 if value is None else value for value in (model_obf_seed_id, data_obf_seed_id, thread_num)]
    return Settings(hidden_size, tp_rank, cmd, *optional).checked(**_VENDOR_NAMES)


def check_memory(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that has outlived its memory, which PyTorch would read regardless."""
    end = tensor.storage_offset() * tensor.itemsize + extent(tensor)
    if tensor.numel() and end > tensor.untyped_storage().nbytes():
        raise ArgumentError(f"{name} must lie within its storage, which was freed or shrunk")

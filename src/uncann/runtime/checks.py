"""Argument checks. Each error names the argument, what was expected and what came."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_Result = TypeVar("_Result", bound=NamedTuple)


def either(choices: Iterable[Any]) -> str:
    """The choices in words, as in "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    kind = type(next(iter(choices)))
    if not isinstance(value, kind) or value not in choices:
        error = ValueError if isinstance(value, kind) else TypeError
        raise error(f"{name} must be {either(map(repr, choices))}, got {value!r}")


def check_number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, np.floating, torch.SymFloat)):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must fit a float, got an int of {value.bit_length()} bits")


def check_count(name: str, value: Any, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, got {value}")


def check_axis(name: str, axis: Any, rank: int) -> int:
    """Check an axis of a tensor of this rank, and return it counted from the front."""
    if isinstance(axis, bool) or not isinstance(axis, (int, np.integer, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(axis).__name__}")
    if not -rank <= axis < rank:
        raise ValueError(f"{name} must be from {-rank} to {rank - 1} for a tensor of rank {rank}, got {axis}")
    return int(axis) % rank


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> None:
    """Check that `value` is a dense tensor of one of these dtypes. Without `shape`, any rank but 0 will do."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {either(dtypes)}, got {value.dtype}")
    if shape is None and value.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the other tensors, got {value.device}")


def check_fields(name: str, value: Any, result: type[_Result]) -> _Result:
    """`value` as the named tuple `result`. A plain tuple of the same length will do."""
    if type(value) is result:
        return value
    fields = result._fields
    if not isinstance(value, (tuple, list)) or len(value) != len(fields):
        came = f"{len(value)} items" if isinstance(value, (tuple, list)) else type(value).__name__
        raise TypeError(f"{name} must be an earlier result, a tuple ({', '.join(fields)}), got {came}")
    return result(*value)

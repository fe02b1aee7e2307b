"""What the vendor's operators refuse, from shapes, dtypes and options alone, so that every interface can share it.

A `check_*` function raises a `Refusal`. A `plan_*` function describes the outputs too. Sizes may be symbolic.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch

from uncann.ascend import settings
from uncann.ascend.dtypes import CONSTANTS, dtype_name
from uncann.ascend.status import INVALID, NO_KERNEL, NULL, Refusal, Status
from uncann.runtime.checks import either

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

_Meaning = TypeVar("_Meaning")


class Operand(Protocol):
    """A tensor, or a description of one."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...


def refuse_missing(operator: str, what: str) -> NoReturn:
    """For what the vendor has, and uncann lacks."""
    raise NotImplementedError(f"uncann's {operator} does not support {what}")


def check_unused(operator: str, arguments: object, *names: str) -> None:
    """These attributes of `arguments` are missing from uncann, so each must be None, 0 or an empty list."""
    for name in names:
        if isinstance(value := getattr(arguments, name), torch.Tensor) or value:
            refuse_missing(operator, f"{name}={value}" if isinstance(value, int | float) else name)


def check_950(what: str) -> None:
    if (chip := settings.chip()) != settings.ASCEND_950:
        raise Refusal(NO_KERNEL, f"{what} needs {settings.ASCEND_950}, but the chip is {chip}")


def check_given(**operands: object) -> None:
    for name, operand in operands.items():
        if operand is None:
            raise Refusal(NULL, f"{name} must be a tensor, got None")


def check_rank(status: Status, name: str, operand: Operand, least: int, most: int) -> None:
    if not least <= len(operand.shape) <= most:
        expected = least if least == most else f"{least} to {most}"
        raise Refusal(status, f"{name} must have rank {expected}, got shape {tuple(operand.shape)}")


def check_shape(status: Status, name: str, operand: Operand, shape: Sequence[int]) -> None:
    if len(operand.shape) != len(shape) or tuple(operand.shape) != tuple(shape):
        raise Refusal(status, f"{name} must have shape {tuple(shape)}, got {tuple(operand.shape)}")


def check_dtype(status: Status, name: str, operand: Operand, dtypes: Collection[torch.dtype]) -> None:
    if operand.dtype not in dtypes:
        expected = either(map(str, dict.fromkeys(dtypes)))
        raise Refusal(status, f"{name} must have dtype {expected}, got {operand.dtype}")


def check_option(status: Status, name: str, value: Any, choices: Collection[Any], case: str = "") -> None:
    """`case` says when these are the choices, as in "for FP8"."""
    if value not in choices:
        raise Refusal(status, f"{name} must be {either(map(repr, choices))}{case and ' '}{case}, got {value!r}")


def choose_dtype(name: str, number: int, choices: Mapping[str, _Meaning]) -> _Meaning:
    """What `choices`, whose keys name dtypes, holds for a dtype argument of a torch_npu operator."""
    given = dtype_name(number)
    if given is None or given not in choices:
        expected = either(f"{choice} ({CONSTANTS[choice]})" for choice in choices)
        raise Refusal(INVALID, f"{name} must be {expected}, got {f'{given} ({number})' if given else number}")
    return choices[given]

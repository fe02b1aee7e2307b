"""`npu_format_cast` and `get_npu_format`. Memory here is always plain, so a format is only a label.

As on the chip it belongs to the storage, so views, `Parameter(tensor)` and `parameter.data = tensor` keep it.
"""

from typing import Any

from torch import Tensor

from uncann.ascend.aclnn.enums import FORMATS
from uncann.ascend.operators.adapter import Arguments, Gradient, allocate, define
from uncann.ascend.operators.registry import register
from uncann.ascend.rules import like, refuse_missing
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec
from uncann.runtime.transfer import move_bits

_NAMES = {number: name for name, number in FORMATS.items() if name != "UNDEFINED"}


def _check(operator: str, acl_format: int, customize_dtype: int | None) -> None:
    if acl_format not in _NAMES:
        known = either(f"{number} ({name})" for number, name in _NAMES.items())
        refuse_missing(operator, f"acl_format={acl_format}: it must be {known}")
    if customize_dtype is not None:
        refuse_missing(operator, f"customize_dtype={customize_dtype}")


def _label(tensor: Tensor, acl_format: int) -> Tensor:
    storage: Any = tensor.untyped_storage()
    storage._acl_format = acl_format
    return tensor


def _plan_cast(a: Arguments) -> list[Spec]:
    _check("npu_format_cast", a.acl_format, a.customize_dtype)
    return [like(a.input)]


def _cast(a: Arguments) -> list[Tensor]:
    (result,) = allocate(a.input, a.specs)
    move_bits(result, a.input, non_blocking=False)
    return [_label(result, a.acl_format)]


def _cast_in_place(tensor: Tensor, acl_format: int, customize_dtype: int | None = None) -> Tensor:
    _check("npu_format_cast_", acl_format, customize_dtype)
    return _label(tensor, acl_format)


def _format(tensor: Tensor) -> int:
    return getattr(tensor.untyped_storage(), "_acl_format", FORMATS["ND"])


_NOTE = "Only labels the storage. Missing: `customize_dtype`"
define(
    "npu_format_cast(Tensor input, int acl_format, int? customize_dtype=None) -> Tensor",
    _plan_cast,
    _cast,
    Gradient(lambda a: 1, (), lambda a, _, grads: {"input": grads[0]}, unread=("input",)),
    note=_NOTE,
)
register(
    "npu_format_cast_(Tensor(a!) self, int acl_format, int? customize_dtype=None) -> Tensor(a!)",
    _cast_in_place,
    _cast_in_place,
    differentiable=True,
    note=_NOTE,
)
register("get_npu_format(Tensor self) -> int", _format, _format)

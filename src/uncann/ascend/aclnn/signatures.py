"""Reads the table's prototypes. They are C, except that an array names its length: `const int64_t dims[count]`.

An `int64_t**` or a `uint64_t**` is an array that the function returns, and the parameter after it gets the length.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from uncann.ascend.aclnn.enums import ENUMS

NEW_ARRAYS: dict[str, Any] = {"int64_t**": ctypes.c_int64, "uint64_t**": ctypes.c_uint64}

WRITTEN: dict[str, Any] = {
    **dict.fromkeys(("void**", "aclrtStream*", "aclrtContext*", "aclrtEvent*", "aclOpExecutor**"), ctypes.c_void_p),
    **dict.fromkeys(NEW_ARRAYS, ctypes.c_void_p),
    **dict.fromkeys(("int*", "int32_t*", *(f"{name}*" for name in ENUMS)), ctypes.c_int32),
    "uint32_t*": ctypes.c_uint32,
    "int64_t*": ctypes.c_int64,
    "uint64_t*": ctypes.c_uint64,
    "size_t*": ctypes.c_size_t,
    "float*": ctypes.c_float,
}
"""The types that a function writes through, and what each points to."""


class CParameter(NamedTuple):
    type: str
    name: str
    length: str | None
    """The parameter that gives the length, if this one is an array."""

    def __str__(self) -> str:
        return f"{self.type}{'*' if self.length and self.type not in NEW_ARRAYS else ''} {self.name}"


@dataclass(frozen=True)
class Entry:
    headers: Sequence[str]
    returns: str
    name: str
    parameters: tuple[CParameter, ...]
    function: Callable[..., Any]
    """Takes the `inputs`, and returns the `outputs`, or what the C function returns other than a status."""

    @cached_property
    def _counted(self) -> list[CParameter]:
        """The parameters, less the lengths of arrays."""
        lengths = {parameter.length for parameter in self.parameters}
        return [parameter for parameter in self.parameters if parameter.name not in lengths]

    @cached_property
    def outputs(self) -> list[CParameter]:
        return [parameter for parameter in self._counted if parameter.type in WRITTEN]

    @cached_property
    def inputs(self) -> list[CParameter]:
        return [parameter for parameter in self._counted if parameter.type not in WRITTEN]

    @property
    def returns_status(self) -> bool:
        return self.returns in ("aclError", "aclnnStatus")

    @property
    def in_runtime(self) -> bool:
        """Whether its statuses are the runtime's, and not aclnn's."""
        return self.headers[0].startswith("acl/")

    @property
    def prototype(self) -> str:
        return f"{self.returns} {self.name}({', '.join(map(str, self.parameters)) or 'void'})"


def parameters_of(text: str) -> tuple[CParameter, ...]:
    found = re.findall(r"\s*([^,]+?) (\w+)(?:\[(\w+)\])?\s*(?:,|$)", text)
    return tuple(
        CParameter(kind, name, found[place + 1][1] if kind in NEW_ARRAYS else length or None)
        for place, (kind, name, length) in enumerate(found)
    )


def entry(headers: Sequence[str], prototype: str, function: Callable[..., Any]) -> Entry:
    head, _, parameters = prototype.removesuffix(")").partition("(")
    returns, _, name = head.rpartition(" ")
    return Entry(headers, returns, name, parameters_of(parameters), function)

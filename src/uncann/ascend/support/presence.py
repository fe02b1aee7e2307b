"""Asks uncann's own packages whether they have a name, and an operator whether it takes a call's arguments.

It imports the vendor's packages, so the user must have opted in.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch

from uncann.ascend import triton
from uncann.ascend.bindings.torch import overload_of, register
from uncann.ascend.contract import Torch
from uncann.ascend.support import sites

PRESENT, MISSING, UNCHECKED = "present", "missing", "unchecked"
REFUSES = "it can be named, but refuses to be called"

_ABSENT = object()
_OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)


class Answer(NamedTuple):
    name: str
    """As much of the name as is the vendor's. A name that uncann lacks ends with its first absent part."""
    status: str
    note: str = ""
    value: Any = None
    """What the whole name stands for, if that is known."""


def _only_refuses(value: Any) -> bool:
    """Whether a function only raises, as those from `missing.unimplemented` do and as their annotation says."""
    function = value.__init__ if inspect.isclass(value) else value
    return inspect.isfunction(function) and function.__annotations__.get("return") is NoReturn


def _root(name: str) -> Any:
    if name.startswith("torch."):
        return functools.reduce(getattr, name.split(".")[1:], torch)
    if name == triton.CANN:
        importlib.import_module("triton")  # which installs the dialect
    return importlib.import_module(name)


def _member(owner: Any, path: str, part: str, is_last: bool) -> Any:
    """A member of the object at `path`, or of the module there, which a class may hide."""
    for candidate in (owner, sys.modules.get(path, owner)):
        if (value := getattr(candidate, part, _ABSENT)) is not _ABSENT:
            return value
    name = f"{path}.{part}"
    if name in sys.modules:
        return sys.modules[name]
    if not (getattr(sys.modules.get(path), "__path__", None) and importlib.util.find_spec(name)):
        return _ABSENT
    return None if is_last else importlib.import_module(name)  # `transfer_to_npu` acts when it is imported


def _follow(root: str, parts: list[str]) -> Answer:
    path, value = root, _root(root)
    for index, part in enumerate(parts, 1):
        if isinstance(value, torch._ops.OpOverloadPacket):  # an overload goes by its operator's name
            if not hasattr(value, part):
                return Answer(f"{path}.{part}", MISSING)
            return Answer(path, PRESENT, value=getattr(value, part) if index == len(parts) else None)
        if not isinstance(value, ModuleType | type) or _only_refuses(value):
            break
        value, path = _member(value, path, part, index == len(parts)), f"{path}.{part}"
        if value is _ABSENT:
            return Answer(path, MISSING)
    if _only_refuses(value):
        return Answer(path, MISSING, REFUSES)
    return Answer(path, PRESENT, value=value if path == ".".join([root, *parts]) else None)


@functools.cache
def ask(name: str) -> Answer:
    """Whether uncann has a name, which is within one of `sites.ROOTS`."""
    root = str(sites.root_of(name))
    try:
        return _follow(root, name.removeprefix(root).split(".")[1:])
    except ImportError as error:
        return Answer(name, UNCHECKED, f"it needs {error.name or 'a module'}, which cannot be imported")


@functools.cache
def _forms(operator: Any) -> list[Torch]:
    overloads = [(form, overload_of(form)) for form in register()]
    return [form for form, overload in overloads if operator is overload or operator is overload.overloadpacket]


def _may_be_used(value: ast.expr, default: Any) -> bool:
    """Whether an argument may be in use. One that uncann lacks passes if it is None, 0, empty or its default."""
    try:
        literal = ast.literal_eval(value)
    except (ValueError, TypeError):
        return True
    return bool(literal) and literal != default


def _faults(form: Torch, call: ast.Call) -> Iterator[tuple[str, str]]:
    given = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    given = form.respell((), given)[1] if form.respell else given
    yield from ((name, "unknown") for name in given if name not in form.defaults)
    for name, value in zip(form.defaults, call.args, strict=False):
        if isinstance(value, ast.Starred):
            break
        given.setdefault(name, value)
    for role in form.operator.missing:
        if (name := form.names.get(role, "")) in given and _may_be_used(
            given[name], getattr(form.operator, role, None)
        ):
            yield name, MISSING


def faults(function: Any, call: ast.Call) -> list[tuple[str, str]]:
    """The arguments that uncann lacks ("missing") or has no parameter for ("unknown"), by the nearest overload."""
    if isinstance(function, _OPERATORS):
        return min((list(_faults(form, call)) for form in _forms(function)), key=len, default=[])
    if not inspect.isfunction(function) or function.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return []
    names = inspect.signature(function, follow_wrapped=False).parameters
    return [(keyword.arg, "unknown") for keyword in call.keywords if keyword.arg and keyword.arg not in names]

"""A digest of all that decides a kernel's machine code.

Files alone would not do. A kernel may have none, or be made by a function, or read a constant that came from the
environment, or have been imported before an edit. So this follows the function as it is in memory, through its
bytecode, closure, defaults and globals, as Numba will. Operators' overloads are reached by no name, so the files of the
functions that it meets count too, with all that they import.
"""

import enum
import functools
import hashlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, types
from numba.core.typing.templates import builtin_registry

from uncann.runtime.cpu import sources, target

_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")
_CLASS_RECORDS = {"__dict__", "__weakref__", "__doc__", "__annotations__", "__dataclass_fields__", "_abc_impl"}

# What each function was made of when first met. Numba keeps a helper as it first compiled it, with the globals of then.
_first_met: weakref.WeakKeyDictionary[Any, tuple[str, list[int]]] = weakref.WeakKeyDictionary()


class _NoKey(Exception):
    """The kernel depends on something that another process could not recognise."""


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a code object and its inner functions mention."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Walk:
    """Describes values as text. A function or a class is only named there, and waits in `met` for its own turn."""

    def __init__(self) -> None:
        self.met: list[Any] = []
        self._inside: list[int] = []

    def definition(self, subject: Any) -> str:
        if isinstance(subject, type):
            members = {name: value for name, value in vars(subject).items() if name not in _CLASS_RECORDS}
            return self.value((subject.__bases__, members))
        names = sorted(set(_names(subject.__code__)))
        overloads = [
            getattr(template, "_overload_func", None)
            for function, kind in builtin_registry.globals
            if function is subject
            for template in kind.templates
        ]
        scope = {name: subject.__globals__[name] for name in names if name in subject.__globals__}
        closure = [cell.cell_contents for cell in subject.__closure__ or ()]
        parts = (subject.__code__, subject.__defaults__, subject.__kwdefaults__, closure, scope, overloads)
        return self.value(parts, names)

    def value(self, value: Any, names: Iterable[str] = ()) -> str:
        """A value as text. Of a module, only the attributes among `names` count."""
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) in self._inside:
            return f"^{self._inside.index(id(value))}"
        self._inside.append(id(value))
        parts = ",".join(self.value(part, names) for part in self._parts(value, names))
        self._inside.pop()
        return f"{type(value).__name__}({parts})"

    def _parts(self, value: Any, names: Iterable[str]) -> Iterable[Any]:
        match value:
            case tuple() | list():
                return (getattr(value, "_fields", None) and type(value), *value)
            case set() | frozenset():
                return sorted(value, key=repr)
            case Mapping():
                return list(value.items())
            case CodeType():
                return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars
            case np.ndarray() | np.generic():
                return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
            case ModuleType():
                members = {} if sources.in_toolchain(value.__name__) else vars(value)
                return value.__name__, {name: members[name] for name in names if name in members}
            case FunctionType() | type():
                if not sources.in_toolchain(value.__module__):
                    self.met.append(value)
                return value.__module__, value.__qualname__
            case BuiltinFunctionType():
                return value.__qualname__, value.__self__
            case types.BaseNamedTuple():  # its name leaves out the fields' names
                return value.instance_class, value.types
            case types.Type():
                return type(value), str(value)
            case enum.Enum():
                return type(value), value.name, value.value
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return (value.fget,)
            case functools.cached_property():
                return (value.func,)
            case functools.partial():
                return value.func, value.args, value.keywords
        if hasattr(value, "__wrapped__"):  # one of Numba's dispatchers or intrinsics, or a memoised function
            return value.__wrapped__, getattr(value, "targetoptions", None), getattr(value, "locals", None)
        if not sources.in_toolchain(type(value).__module__) and hasattr(value, "__dict__"):
            return type(value), vars(value)
        if " at 0x" in (text := repr(value)):
            raise _NoKey(text)
        return (text,)


def _definitions(roots: Any) -> tuple[list[str], set[str]]:
    """The text of `roots` and of each function and class that they lead to, and the modules that those are from."""
    walk = _Walk()
    texts, order = [walk.value(roots)], dict[Any, int]()
    for subject in walk.met:  # which grows as it goes
        if subject not in order:
            order[subject], start = len(order), len(walk.met)
            texts.append(walk.definition(subject))
            made_of = texts[-1], list(map(id, walk.met[start:]))
            if _first_met.setdefault(subject, made_of) != made_of:
                raise _NoKey(subject.__qualname__)
    texts.append(repr([order[subject] for subject in walk.met]))  # which of two namesakes each mention means
    return texts, {subject.__module__ for subject in order if subject.__module__}


def fingerprint(body: Any, parameters: tuple[types.Type, ...]) -> str | None:
    """The cache key of a kernel's variant for these argument types. None if it cannot be told from another kernel."""
    try:
        texts, modules = _definitions((body, parameters))
    except (_NoKey, ValueError):  # or a closure's variable that has no value yet
        return None
    toolchain = [sys.version_info[:2], numba.__version__, llvmlite.__version__, np.__version__]
    toolchain += [target.TRIPLE, target.CPU, target.FEATURES, *(getattr(config, name) for name in _SETTINGS)]
    files = sources.digests([*modules, f"{__package__}.kernel"])  # which imports all that compiles a kernel
    return hashlib.sha256(repr([toolchain, texts, sorted(files.items())]).encode()).hexdigest()

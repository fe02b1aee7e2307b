"""The source files behind a module: its own, and those of everything that it imports, wherever they lie."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

_TOOLCHAIN = frozenset({"llvmlite", "numba", "numpy", "torch", *sys.stdlib_module_names}) - {"__main__"}


class _Source(NamedTuple):
    spec: ModuleSpec | None
    digest: bytes
    imports: frozenset[str]
    """Names that may be modules: `from a import b` gives "a" and "a.b"."""


# A module is read once, soon after its import: a file that changes later is not what this process compiles.
_read: dict[str, _Source] = {}


def _package(module: str) -> str:
    return module.partition(".")[0]


def in_toolchain(module: str | None) -> bool:
    """Whether a module is Python's or the compiler's, for which a version stands, or torch's, which no kernel runs."""
    return module is not None and _package(module) in _TOOLCHAIN


def _find(name: str) -> ModuleSpec | None:
    """A module's spec, found without importing anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not (parent := name.rpartition(".")[0]):
        return importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, list(folders)) if folders else None


def _file(name: str) -> str:
    spec = _find(name)
    return (spec.origin if spec and spec.has_location else getattr(sys.modules.get(name), "__file__", None)) or ""


def _imports(statements: Iterable[Any], package: str) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.level <= package.count(".") + bool(package):
            module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in statement.names))
        elif not (isinstance(statement, ast.If) and getattr(statement.test, "id", None) == "TYPE_CHECKING"):
            for block in ("body", "orelse", "finalbody", "handlers", "cases"):
                yield from _imports(getattr(statement, block, ()), package)


def _source(name: str) -> _Source:
    """A module's digest and imports. One with no file, such as a notebook's, counts as empty."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in _read or _read[name].spec is not spec:  # it has been imported or reloaded since
        text, imports = b"", frozenset[str]()
        try:
            text = Path(_file(name)).read_bytes()
            imports = frozenset(_imports(ast.parse(text).body, getattr(_find(name), "parent", "")))
        except (OSError, SyntaxError, ValueError):  # an extension module, or one that is being edited
            pass
        _read[name] = _Source(spec, hashlib.sha256(text).digest(), imports)
    return _read[name]


def digests(modules: Iterable[str]) -> dict[str, bytes]:
    """The SHA-256 of these modules' files and of all that they import, by the module's name.

    Another installed package is followed only if it is among `modules`: a script may well import one of 5000 files.
    """
    found: dict[str, bytes] = {}
    waiting = [name for name in modules if not in_toolchain(name)]
    packages = set(map(_package, waiting))
    while waiting:
        if (name := waiting.pop()) not in found:
            _, found[name], imports = _source(name)
            for other in imports:
                if other not in found and not in_toolchain(other) and (file := _file(other)):
                    installed = "site-packages" in file or "dist-packages" in file
                    if not installed or _package(other) in packages:
                        waiting.append(other)
    return found

"""Doing something once another project's module has been imported. This module does not load torch."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class _Loader:
    """Runs the module's own loader, and then the callbacks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting[module.__name__]:
            callback(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, *where: Any) -> ModuleSpec | None:
        for finder in sys.meta_path if name in _waiting else ():
            if finder is not _Finder and (spec := finder.find_spec(name, *where)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` once the module `name` has been imported: now, if it is loaded or is loading."""
    if module := sys.modules.get(name):
        callback(module)
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(callback)

"""Triton kernels on npu tensors: a Triton backend in the place of Triton-Ascend's.

Triton's own front end reads a kernel once for each specialisation (`frontend.py`). What it builds is no MLIR but a list
of NumPy calls (`program.py`), which a launch makes for each program of its grid, on the tensors' own memory.

This module loads neither torch nor Triton. Either may be imported first.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

CANN = "triton.language.extra.cann"

_NOT_INSTALLED = "No module named 'triton'. To run Triton kernels on npu tensors, install the extra uncann[triton]"


def _install() -> None:
    importlib.import_module(f"{__name__}.installing").install()


class _Loader:
    """Triton's own, and then ours."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _install()


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if name != "triton":
            return None
        for finder in sys.meta_path:
            if finder is not _Finder and (spec := finder.find_spec(name, None)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        # An import statement gets the explanation. `importlib.util.find_spec` only asks, and gets its None.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(_NOT_INSTALLED, name=name)
        return None


class DialectFinder:
    """For a program that imports the dialect before torch. Importing torch makes the device, which installs it."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if name != CANN:
            return None
        importlib.import_module("torch")
        _install()
        return PathFinder.find_spec(f"{__name__}.cann", __path__)


def install_with_triton() -> None:
    """Now if Triton is loaded, and otherwise when it is."""
    if sys.modules.get("triton"):
        _install()
    else:
        sys.meta_path.insert(0, _Finder)

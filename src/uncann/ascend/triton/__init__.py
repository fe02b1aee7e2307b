"""Triton kernels on npu tensors: a Triton backend in the place of Triton-Ascend's.

Triton's own front end reads a kernel once for each specialisation (`frontend.py`). What it builds is no MLIR but a list
of NumPy calls (`program.py`), which a launch makes for each program of its grid, on the tensors' own memory.

This module loads neither torch nor Triton. Either may be imported first.
"""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

CANN = "triton.language.extra.cann"

_RELEASES = ("3.6.", "3.7.", "3.8.")
"""The releases of Triton that are supported. The front end's interfaces are private, and change."""


def install(triton: object = None) -> None:
    """Install the backend, once Triton is loaded and the device exists."""
    if not (version := sys.modules["triton"].__version__).startswith(_RELEASES):
        message = f"kernels on npu tensors need Triton 3.6 to 3.8, as uncann[triton] installs it, got {version}"
        warnings.warn(message, stacklevel=2)
        return
    importlib.import_module(f"{__name__}.installing").install()


class DialectFinder:
    """Finds the dialect for a program that imports it before torch.

    Importing torch makes the device, which installs it.
    """

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if name != CANN:
            return None
        importlib.import_module("torch")
        install()
        return PathFinder.find_spec(f"{__name__}.cann", __path__)

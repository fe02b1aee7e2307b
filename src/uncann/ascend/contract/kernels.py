"""Choosing between a step's plain PyTorch and its CPU kernel. This module does not load Numba."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from uncann.runtime.backends import choose_backend

_Function = TypeVar("_Function", bound=Callable[..., Any])


def runs_kernels(tensor: Tensor) -> bool:
    """Whether the kernels in a family's `cpu/` are to compute with this tensor."""
    if not tensor.is_cpu:
        return False
    forced = os.environ.get("UNCANN_BACKEND")
    return not forced or choose_backend(forced, tensor.device) == "cpu"


def cpu_kernel_in(module: str) -> Callable[[_Function], _Function]:
    """Marks a function in plain PyTorch, which serves GPUs, `UNCANN_BACKEND=reference` and empty tensors.

    Otherwise the function of the same name in the family's `cpu/<module>.py` runs. The first argument is a tensor.
    """

    def decorate(plain: _Function) -> _Function:
        @functools.cache
        def kernel() -> Any:
            family = plain.__module__.rpartition(".")[0]
            return getattr(importlib.import_module(f"{family}.cpu.{module}"), plain.__name__)

        @functools.wraps(plain)
        def choose(*args: Any) -> Any:
            if runs_kernels(args[0]) and all(arg.numel() for arg in args if isinstance(arg, Tensor)):
                return kernel()(*args)
            return plain(*args)

        return cast(_Function, choose)

    return decorate

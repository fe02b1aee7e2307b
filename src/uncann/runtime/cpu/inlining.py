"""How a kernel's helper functions are compiled: to LLVM IR only, which is optimised once, as part of each kernel."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import ir
from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic


class _LinkOnlyLibrary(JITCodeLibrary):
    """A library that is neither optimised nor assembled.

    Numba optimises and assembles each function with all that it calls, which is most of a kernel's compile time.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, env: None)  # there is no machine code to patch


class _LinkOnlyCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: None, *rest: Any) -> None:
        super().__init__(typing, target, _LinkOnlyLibrary(target.codegen(), "uncann"), *rest)


# Kernels raise nothing and allocate nothing, so their machine code needs neither Python nor Numba's runtime.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

INLINED: dict[str, Any] = _OPTIONS | {"forceinline": True, "pipeline_class": _LinkOnlyCompiler}


def inline(function: Callable[..., Any]) -> Any:
    """Make `function` callable from kernels. It is compiled for the types that it gets, and inlined into its caller."""
    return numba.njit(function, **INLINED)


@intrinsic
def keep_out_of_line(typing: Any) -> Any:
    """Leave the calling function a call. A hot loop then has the registers to itself, and a cold one is aside."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.none(), emit


@intrinsic
def keep_order(typing: Any) -> Any:
    """Move no load or store across this point. LLVM would load ahead in a tile that has no register to spare."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.none(), emit


def unrolled(count: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn `step(index, *args)` into `steps(*args)`, for a register tile whose loop is too long for LLVM to unroll."""

    def decorate(step: Callable[..., None]) -> Callable[..., None]:
        step = inline(step)

        def span(first: int, stop: int) -> Callable[..., None]:
            if stop - first == 1:
                return inline(lambda *args: step(first, *args))
            left, right = span(first, (first + stop) // 2), span((first + stop) // 2, stop)
            return inline(lambda *args: (left(*args), right(*args))[0])

        return span(0, count)

    return decorate

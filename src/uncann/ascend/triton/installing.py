"""What Triton-Ascend's fork of Triton has, added to the Triton that is installed."""

import contextvars
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.runtime import interpreter

from uncann.ascend.compiling.private import break_graphs_at
from uncann.ascend.triton import CANN, cann, compiler, libentry, tracing
from uncann.ascend.triton.driver import Driver
from uncann.ascend.triton.frontend import as_jit_function
from uncann.ascend.triton.kernel import Kernel, is_on_npu
from uncann.runtime import hooks

_driver = triton.runtime.driver
_is_our_launch = contextvars.ContextVar("is_our_launch", default=False)


def _compile(stock: Callable[..., Any], src: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
    target = target or _driver.active.get_current_target()
    if target.backend != compiler.TARGET:
        return stock(src, target=target, options=options, **others)
    return Kernel(src, target, options or {})


def _with_our_driver(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make our driver the active one, for this thread alone."""
    token = _is_our_launch.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_our_launch.reset(token)


def _run_a_copy(stock: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch a copy of the function, since a kernel remembers one backend for each index of a device."""
    return _with_our_driver(stock, as_jit_function(kernel, copy=True), *args, **kwargs)


def _interpret(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Launch through Triton's interpreter, and undo its patches.

    It patches the language for each function that a kernel calls, and leaves some of it so.
    """
    before = [(owner, dict(vars(owner))) for owner in (tl, tl.core, tl.math)]
    try:
        return stock(*args, **kwargs)
    finally:
        for owner, members in before:
            vars(owner).update(members)


def _diverting(on_npu: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (on_npu if is_on_npu([*args, *kwargs.values()]) else otherwise)(kernel, *args, **kwargs)

    return run


def _divert_launches() -> None:
    """Send launches on npu tensors to our backend, even if a GPU's driver is active or TRITON_INTERPRET is set."""
    ours, active = Driver(), type(_driver).active
    type(_driver).active = property(lambda self: ours if _is_our_launch.get() else active.fget(self))
    compiled, tuned, interpreted = triton.JITFunction, triton.runtime.Autotuner, interpreter.InterpretedFunction
    run = functools.partial(_run_a_copy, compiled.run)
    tracing.install(run)
    interpreted.run = _diverting(run, functools.partial(_interpret, interpreted.run))
    break_graphs_at(interpreted.run)  # Dynamo knows only compiled functions
    if not Driver.is_active():
        compiled.run = _diverting(run, compiled.run)
        tuned.run = _diverting(functools.partial(_with_our_driver, tuned.run), tuned.run)


def _autotune(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def autotune(*args: Any, hints: Any = None, auto_prof_dir: Any = None, **kwargs: Any) -> Any:
        """The vendor's `triton.autotune`.

        `hints` guide the search for more configurations, and a profile goes to `auto_prof_dir`. Nothing is timed.
        """
        if hints and not inspect.signature(stock).bind(*args, **kwargs).arguments["configs"]:
            raise NotImplementedError("uncann does not derive tilings from hints: configs must have at least one")
        return stock(*args, **kwargs)

    return autotune


@functools.cache
def install() -> None:
    for part in ("", ".extension", ".libdevice"):
        sys.modules[CANN + part] = importlib.import_module(cann.__name__ + part)
    tl.extra.cann = cann
    if not hooks.run_on_host:  # "npu" is a name for another device, whose own backend compiles the kernels
        return
    triton.backends.backends["ascend"] = triton.backends.Backend(compiler.NPUBackend, Driver)
    triton.compile = triton.compiler.compile = functools.partial(_compile, triton.compiler.compile)
    triton.autotune = _autotune(triton.autotune)
    sys.modules["triton.runtime.libentry"] = triton.runtime.libentry = libentry
    tl.math.tanh = cann.libdevice.tanh
    _divert_launches()

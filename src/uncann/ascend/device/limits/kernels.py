"""The kernels that check a call against the chip's limits, and then make it."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from uncann.ascend import findings, settings
from uncann.ascend.device import native, private, promotion, queues, signatures, state
from uncann.ascend.device.limits import calls, rules
from uncann.ascend.device.races import clocks

aten: Any = torch.ops.aten
Kernels: TypeAlias = dict[Any, Callable[..., Any]]

# PyTorch takes these apart before a device sees them, and the vendor has each whole. Its parts have other limits.
WHOLE = """
    cdist contiguous fft_fftshift fft_ifftshift fill_diagonal_ inverse inverse.out isclose kl_div l1_loss
    linalg_cholesky linalg_cholesky.out matmul repeat_interleave.self_Tensor repeat_interleave.self_int slogdet stft
"""

# The vendor has derivatives of its own for these (op-plugin: op_plugin/config/derivatives.yaml).
_OWN_DERIVATIVES = {
    f"{name}Backward0" for name in ("BinaryCrossEntropyWithLogits", "FftC2R", "FftR2C", "Gather", "Renorm")
}

_DEVICE = Path(__file__).parents[1]
_UNCANN = f"{_DEVICE.parents[1]}{os.sep}"
_TORCH = os.path.dirname(torch.__file__) + os.sep

# These cast to float64 where float32 does as well, and the program cannot help it. The vendor has scalers of its own.
_HARMLESS = ("_tensor_str.py", "grad_scaler.py")


class _Thread(threading.local):
    is_checked = False
    """Whether this thread is inside a call that has been checked."""


_thread = _Thread()


@functools.lru_cache(4096)
def _is_ours(file: str) -> bool | None:
    """Whether the calls made in a file are uncann's own way to do something. None if it only passes calls on."""
    if file.startswith(_TORCH):
        return file.endswith(_HARMLESS) or None
    if not file.startswith(_UNCANN):
        return False
    return None if Path(file).parent in (_DEVICE, _DEVICE / "limits", _DEVICE / "races") else True


def may_exceed(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call may exceed a limit, and is one that the chip would see too."""
    if op.namespace != "aten" or not calls.checks_of(op).may_exceed(args, kwargs):
        return False
    if _thread.is_checked or state.is_on_host() or private.running_derivative() in _OWN_DERIVATIVES:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_ours(frame.f_code.co_filename) is None:
        frame = frame.f_back
    return frame is None or not _is_ours(frame.f_code.co_filename)


def _report(violation: calls.Violation) -> bool:
    return findings.found(violation.rule, violation.message, warning=violation.warning)


def _call_unchecked(call: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    before, _thread.is_checked = _thread.is_checked, True
    try:
        return call(op, *args, **kwargs)
    finally:
        _thread.is_checked = before


def call_checked(call: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call, and report its findings.

    A call that fails here too gives its own error and no finding. But a call that is refused must write nothing.
    """
    later = []
    for violation in calls.violations(calls.checks_of(op), args, kwargs):
        if violation.rule is rules.FLOAT64_CAST:
            if _report(violation):
                kwargs["dtype"] = torch.float32
        elif op._schema.is_mutable and settings.strict():
            _report(violation)
        else:
            later.append(violation)
    result = _call_unchecked(call, op, args, kwargs)
    if clocks.on and calls.checks_of(op).falls_back_as:  # its tensors go to the CPU, for which the host waits
        clocks.synchronize(queues.current())
    for violation in later:
        _report(violation)
    return result


def _run_own(op: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an operator that this device makes of others. The chip sees it whole, so its parts are not checked."""
    if not private.is_plain(args[0]):  # its parts are checked, if they ever reach a real tensor
        return kernel(*args, **kwargs)
    run = call_checked if may_exceed(op, args, kwargs) else _call_unchecked
    return run(lambda _, /, *args, **kwargs: kernel(*args, **kwargs), op, args, kwargs)


def _in_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    if native.library:
        signatures.hand_to_fast_path(op)
    if op in promotion.TAKE_MIXED_FLOATS and promotion.are_mixed(args):
        return private.decompose(op, *(tensor.float() for tensor in args)).to(args[0].dtype)
    return private.decompose(op, *args, **kwargs)


def _under_autocast(*args: Any) -> Tensor:
    findings.found(rules.AUTOCAST, "binary_cross_entropy was called under torch.autocast('npu')")
    with private.without_autocast():
        return aten.binary_cross_entropy.default(*args)


def register(library: torch.library.Library, kernels: Kernels, in_other_operators: Kernels) -> None:
    """Put the checks in front of the device's own `kernels`, and take any of `WHOLE` out of `in_other_operators`."""
    kernels |= {op: functools.partial(_run_own, op, kernel) for op, kernel in kernels.items()}
    for name, _, overload in (name.partition(".") for name in WHOLE.split()):
        op = getattr(getattr(aten, name), overload or "default")
        kernel = functools.partial(_run_own, op, in_other_operators.pop(op, functools.partial(_in_parts, op)))
        if native.library:
            native.library.bind_composite(op.name().encode())
        for key in (native.PYTHON_KEY,) if native.library else ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl(op, kernel, key)
        private.decompose_when_traced(op)
    library.impl(aten.binary_cross_entropy.default, _under_autocast, "AutocastPrivateUse1")
    private.hide_from_dynamo(sys.modules[__name__])

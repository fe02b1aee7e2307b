"""Devices and contexts. A context stands for a device, and each thread has a current one.

Where the process has the npu device, the count and the current device are those of `torch.npu`.
"""

import os
import threading

import torch

from uncann.ascend import settings
from uncann.ascend.aclnn.handles import Handles
from uncann.ascend.device import state
from uncann.ascend.status import Refusal, Status

_UNSET_COUNT = 8
_NO_CONTEXT = Status.ACL_ERROR_RT_CONTEXT_NULL
_FIRST = "aclrtSetDevice must come first, or aclrtCreateContext or aclrtSetCurrentContext in this thread"

_contexts: Handles[int] = Handles("a context", "destroyed", Status.ACL_ERROR_INVALID_PARAM, _NO_CONTEXT)
"""The device of each context."""
_lock = threading.RLock()
_defaults: dict[int, int] = {}
"""The context that `aclrtSetDevice` made, by device."""
_users: dict[int, int] = {}
"""How many calls of `aclrtSetDevice` each device's default context still serves."""
_current: dict[int, int] = {}  # by the system's thread id: Python forgets a C thread's own state between calls


def device_count() -> int:
    if state.exists():
        return state.count
    return settings.devices() if os.environ.get("UNCANN_DEVICES") else _UNSET_COUNT


def _check_id(device: int) -> None:
    count = device_count()
    if not 0 <= device < count:
        message = f"deviceId must be from 0 to {count - 1}, got {device}. UNCANN_DEVICES sets the count"
        raise Refusal(Status.ACL_ERROR_RT_INVALID_DEVICEID, message)


def _default(device: int) -> int:
    if device not in _defaults:
        _defaults[device] = _contexts.add(device)
    return _defaults[device]


def _drop(context: int) -> None:
    del _contexts.live[context]
    for thread in [thread for thread, own in _current.items() if own == context]:
        del _current[thread]


def set_current(context: int) -> None:
    with _lock:
        if context and context not in _contexts.live:
            message = f"context must be a context, got {context:#x}, which never was one or has been destroyed"
            raise Refusal(Status.ACL_ERROR_RT_PARAM_INVALID, message)
        device = _contexts.get("context", context)
        if state.exists():
            torch.npu.set_device(device)  # type: ignore[attr-defined]
        _current[threading.get_native_id()] = context


def current() -> int:
    with _lock:
        own = _current.get(threading.get_native_id(), 0)
        if state.exists() and (device := torch.npu.current_device()) != _contexts.live.get(own):  # type: ignore[attr-defined]
            return _default(device)
        if not own:
            raise Refusal(_NO_CONTEXT, f"{_FIRST}: it has no context")
        return own


def current_device() -> int:
    with _lock:
        return _contexts.live[current()]


def require() -> None:
    """Refuse a call that has no context. A thread without one may use a device that any other thread has set."""
    if not (_defaults or threading.get_native_id() in _current or state.exists()):
        raise Refusal(_NO_CONTEXT, _FIRST)


def set_device(device: int) -> None:
    _check_id(device)
    with _lock:
        set_current(_default(device))
        _users[device] = _users.get(device, 0) + 1


def reset_device(device: int, *, force: bool = False) -> None:
    """`aclrtResetDevice`. The device's default context ends with the last of its users."""
    _check_id(device)
    with _lock:
        _users[device] = 0 if force else max(_users.get(device, 0) - 1, 0)
        if not _users[device] and device in _defaults:
            _drop(_defaults.pop(device))


def create(device: int) -> int:
    _check_id(device)
    set_current(context := _contexts.add(device))
    return context


def destroy(context: int) -> None:
    with _lock:
        if _defaults.get(_contexts.get("context", context)) == context:
            raise Refusal(_NO_CONTEXT, "context must come from aclrtCreateContext, got a device's default one")
        _drop(context)


def leave_all() -> None:
    """Leave every thread without a context. The contexts of `aclrtCreateContext` can still be destroyed."""
    with _lock:
        while _defaults:
            _drop(_defaults.popitem()[1])
        _users.clear()
        _current.clear()

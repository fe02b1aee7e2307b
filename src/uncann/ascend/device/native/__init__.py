"""The fast path: a small C++ library that makes the npu's common call. Without it, Python makes every call."""

import os
import sys
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

from uncann.ascend.device.races import roles

PYTHON_KEY = "PrivateUse3"
"""The dispatch key to which the fast path hands the calls that it does not make."""

WRITTEN, MAY_BE_ON_HOST, SIZES, _UNSTAMPED, OF_FIRST_DTYPE = 1, 2, 4, 8, 16
ANY = 2**64 - 1

LARGE = 1 << 22
"""A factory of this many elements goes to Python, which refuses one that cannot fit before it is filled."""

_FUNCTIONS = {
    "install_device": (None, c_void_p, c_int, c_int64),
    "bind_kernel": (None, c_char_p, c_bool),
    "bind_composite": (None, c_char_p),
    "allow": (None, c_char_p, c_char_p, c_void_p, c_bool, c_bool, c_bool, c_bool, c_int),
    "track": (None, c_void_p, c_void_p),
    "leave_default_stream": (None, c_bool),
    "pause_stamps": (None, c_bool),
    "watch": (None, c_void_p, c_bool),
    "take_stamps": (None, c_void_p, c_void_p),
    "is_inside": (c_bool,),
    "divert": (None, c_int),
    "select_device": (None, c_int, c_bool),
    "attach_storage": (None, c_void_p, c_void_p),
    "host_of": (c_void_p, c_void_p),
    "host_holding": (c_void_p, c_void_p),
    "is_pinned": (c_bool, c_void_p),
}

library: Any = None
"""The C++ library, once `load` has succeeded."""
operators: list[str] = []
"""The names of the operators that the fast path may call, by the number that a `Stamp` has."""


class Stamp(Structure):
    """An access that the library made on a default stream, while races were looked for."""

    _fields_ = (
        *((name, c_int64) for name in ("tick", "start", "bytes")),
        *((name, c_int32) for name in ("op", "file", "line")),
    )


class Argument(NamedTuple):
    """The conditions on one argument under which the fast path makes a call."""

    flags: int = 0
    values: int = ANY
    """A bit for each `ScalarType` that a tensor may have, or for each value of an int or a bool."""
    max_rank: int = ANY


def load() -> None:
    global library
    if (wanted := os.environ.get("UNCANN_NATIVE") or "1") not in ("0", "1"):
        raise ValueError(f"UNCANN_NATIVE must be 0 or 1, got {wanted!r}")
    if wanted == "0" or sys.platform != "linux":
        return
    from uncann.ascend.device.native import build

    try:
        library = build.load()
    except build.Unavailable as reason:
        print(f"uncann: npu calls take the slower Python path, without the fast one, as {reason}", file=sys.stderr)
        return
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters


def allow(op: Any, arguments: Sequence[Argument], *, keeps_requires_grad: bool, counts_writes: bool) -> None:
    """Let the fast path make those calls of this operator whose arguments fit."""
    role, names = roles.of(op), [argument.name for argument in op._schema.arguments]
    unstamped = role.untouched | role.in_part | {"running_mean", "running_var"}  # the last are written only in training
    arguments = [
        each._replace(flags=each.flags | _UNSTAMPED) if name in unstamped else each
        for name, each in zip(names, arguments, strict=True)
    ]
    operators.append(str(op))
    for_races = role.fills_results, role.waits, operators.index(str(op))
    words = (c_uint64 * (3 * len(arguments)))(*(word for argument in arguments for word in argument))
    name, overload = op._schema.name.encode(), op._schema.overload_name.encode()
    library.allow(name, overload, words, keeps_requires_grad, counts_writes, *for_races)


def take_stamps(storage: Any) -> list[tuple[bool, Stamp]]:
    """An npu storage's last read and write since this was last asked, each with whether it is the write."""
    library.take_stamps(storage._cdata, stamps := (Stamp * 2)())
    return [(bool(writes), stamp) for writes, stamp in enumerate(stamps) if stamp.bytes]


def divert(on: bool) -> None:
    """Turn the fast path off, for every thread, while this has been called more often with True than with False."""
    if library:
        library.divert(1 if on else -1)

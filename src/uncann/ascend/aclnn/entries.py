"""The table's functions as Python and C call them: whatever goes wrong becomes a status and a message."""

import ctypes
import inspect
import operator
from collections.abc import Callable
from typing import Any

from uncann.ascend.aclnn import memory, messages
from uncann.ascend.aclnn.signatures import NEW_ARRAYS, WRITTEN, CParameter, Entry
from uncann.ascend.aclnn.values import HANDLES
from uncann.ascend.bindings.c import entries  # the one import that points up: built SDKs name this module
from uncann.ascend.contract import MAX_RANK
from uncann.ascend.status import INVALID, NULL, Refusal, Status

ENTRIES = entries()

_MAX_LENGTH = 1 << 16

# For arrays, by the type of their items. Any other holds 64-bit integers or handles.
_ITEMS: dict[str, Any] = {"const float": ctypes.c_float, "const bool": ctypes.c_bool}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "const float": lambda item: ctypes.c_float(item).value,
    "const bool": lambda item: bool(operator.index(item)),
}

# A program frees a returned array with `delete[]`, so it comes from `new[]` wherever the process has C++'s.
_allocate = getattr(_process := ctypes.CDLL(None), "_Znam", _process.malloc)
_allocate.argtypes, _allocate.restype = (ctypes.c_size_t,), ctypes.c_void_p


def _checked(parameter: CParameter, value: Any) -> Any:
    """A Python caller's value, as one that C could have passed. None is a null pointer."""
    try:
        if parameter.length:
            return None if value is None else list(map(_CONVERSIONS.get(parameter.type, operator.index), value))
        if parameter.type == "const char*":
            return value if value is None else str.__str__(value)
        if parameter.type in ("double", "float"):
            return float(operator.pos(value))
        return value if parameter.type in HANDLES else operator.index(0 if value is None else value)
    except (TypeError, OverflowError):
        raise ValueError(f"{parameter.name} must suit `{parameter}`, got {type(value).__name__}") from None


def _fail(entry: Entry, error: Exception) -> int:
    if not isinstance(error, Refusal):
        status = Status.ACLNN_ERR_INNER
        if isinstance(error, MemoryError | OSError) or "allocate memory" in str(error):
            status = Status.ACL_ERROR_BAD_ALLOC if entry.in_runtime else Status.ACLNN_ERR_RUNTIME_ERROR
        elif isinstance(error, ValueError | TypeError):  # the core's refusals, such as of outputs that overlap
            status = Status.ACL_ERROR_INVALID_PARAM if entry.in_runtime else INVALID
        error = Refusal(status, str(error) or type(error).__name__)
    messages.report(f"{entry.name}: {error}")
    return int(error.status)


def _failed(entry: Entry, error: Exception) -> Any:
    """What an entry's Python function returns after an error."""
    status = _fail(entry, error)
    if not entry.returns_status:
        return "" if entry.returns == "const char*" else 0
    return (*[0] * len(entry.outputs), status) if entry.outputs else status


def _for_python(entry: Entry) -> Callable[..., Any]:
    inputs, outputs, kind = entry.inputs, len(entry.outputs), inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = {"default": None} if entry.name in ("aclInit", "aclnnInit") else {}
    signature = inspect.Signature([inspect.Parameter(parameter.name, kind, **default) for parameter in inputs])

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(inputs):
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            args = bound.args
        try:
            result = entry.function(*map(_checked, inputs, args))
        except Exception as error:
            return _failed(entry, error)
        if not entry.returns_status:
            return result
        return 0 if not outputs else (result, 0) if outputs == 1 else (*result, 0)

    vars(function).update(__signature__=signature)
    function.__name__ = function.__qualname__ = entry.name
    function.__doc__ = entry.prototype
    return function


FUNCTIONS = {entry.name: _for_python(entry) for entry in ENTRIES}
_BY_NAME = {entry.name: entry for entry in ENTRIES}


def _read(parameter: CParameter, given: dict[str, Any]) -> Any:
    value = given[parameter.name]
    if not parameter.length:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    most = MAX_RANK if parameter.length.endswith("DimsNum") else _MAX_LENGTH
    if (length := given[parameter.length]) > most:
        raise Refusal(INVALID, f"{parameter.length} must be at most {most}, got {length}")
    if not (value and length):
        return None if length else []
    item = _ITEMS.get(parameter.type, ctypes.c_int64)
    memory.check_mapped(INVALID, parameter.name, value, length * ctypes.sizeof(item))
    return ctypes.cast(value, ctypes.POINTER(item))[:length]


def _places(entry: Entry, given: dict[str, Any]) -> dict[str, Any]:
    """The places that a C caller gave for the results, each as wide as its type."""
    null, invalid = (Status.ACL_ERROR_INVALID_PARAM,) * 2 if entry.in_runtime else (NULL, INVALID)
    places = {}
    for kind, name, _ in entry.parameters:
        if kind in WRITTEN:
            if not given[name]:
                raise Refusal(null, f"{name} must point to room for the result, got a null pointer")
            memory.check_mapped(invalid, name, given[name], ctypes.sizeof(WRITTEN[kind]))
            places[name] = WRITTEN[kind].from_address(given[name])
    return places


def _write(output: CParameter, value: Any, places: dict[str, Any]) -> None:
    if output.length:
        address = _allocate(ctypes.sizeof(array := NEW_ARRAYS[output.type] * len(value)))
        array.from_address(address)[:] = value
        places[output.length].value, value = len(value), address
    places[output.name].value = value


def call_from_c(name: str, *values: Any) -> int | bytes:
    """The C library's one way in. Pointers arrive as ints, and strings as bytes.

    A call that fails writes no number, and makes the pointers that it would have returned null.
    """
    entry, places = _BY_NAME[name], {}
    given = dict(zip((parameter.name for parameter in entry.parameters), values, strict=True))
    try:
        places = _places(entry, given)
        result = FUNCTIONS[name](*[_read(parameter, given) for parameter in entry.inputs])
    except Refusal as refusal:
        result = _failed(entry, refusal)
    if isinstance(result, tuple):
        *written, result = result
        for output, value in zip(entry.outputs, written, strict=True):
            if not result:
                _write(output, value, places)
            elif isinstance(place := places.get(output.name), ctypes.c_void_p):
                place.value = None
    return result.encode(errors="backslashreplace") if isinstance(result, str) else result

"""The host's use of CPU tensors that a copy under way reads or writes.

No CPU operator passes through uncann. So such a tensor, its base and their later views belong to a subclass until the
host has waited for the copy.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from uncann.ascend.device import capture, state
from uncann.ascend.device.races import accesses, arrays, clocks, roles

_READ_WITHOUT_AN_OPERATOR = {"tolist", "__array__", "__repr__", "__format__", "__deepcopy__"}
_WITHOUT_OPERATORS = {"__get__", "__set__", "backward", "grad", "__reduce_ex__", "__dlpack__", "size", "dim", "numel"}

_watched: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def _is_in_flight(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, InFlight) or not tensor.is_cpu or not torch._C._has_storage(tensor):
        return False
    return not all(each.actor.is_done for each in getattr(tensor.untyped_storage(), "_accesses", ()))


def watch(tensor: Any) -> None:
    with torch._C.DisableTorchFunction():
        if _is_in_flight(tensor):
            for each in (tensor, tensor._base):
                if type(each) is Tensor:
                    each.__class__ = InFlight
                    _watched[id(each)] = each


def release() -> None:
    """Make plain tensors again of those whose copies the host has waited for."""
    for reference in _watched.valuerefs() if _watched else ():
        with torch._C.DisableTorchFunction():
            if (tensor := reference()) is not None and not _is_in_flight(tensor):
                _unwatch(tensor)


def _unwatch(tensor: Tensor) -> None:
    if type(tensor) is InFlight:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    _watched.pop(id(tensor), None)


class _Operators(TorchDispatchMode):
    """Sees the operators that one function of PyTorch's comes to, after its views are taken."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = _pytree.tree_leaves((args, kwargs))
        if not any(getattr(getattr(each, "device", each), "type", None) == "npu" for each in leaves):
            role = roles.of(op)
            for name, value in (
                *zip((each.name for each in op._schema.arguments), args, strict=False),
                *kwargs.items(),
            ):
                for tensor in () if name in role.untouched else filter(_is_in_flight, _pytree.tree_leaves(value)):
                    writes, in_part = name in role.written, name in role.in_part
                    accesses.touch(accesses.on_host(str(op)), tensor, writes=writes, in_part=in_part)
        return op(*args, **kwargs)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    given = [each for each in _pytree.tree_leaves((args, kwargs)) if type(each) is InFlight]
    for tensor in given:
        _unwatch(tensor)
    try:
        with contextlib.nullcontext() if given else torch._C.DisableTorchFunctionSubclass():
            if not clocks.on or state.is_on_host() or capture.recorder() or name in _WITHOUT_OPERATORS:
                result = function(*args, **kwargs)
            elif name == "numpy":  # which reads nothing yet
                result = arrays.watched(function(*args, **kwargs), args[0].detach())
            elif name in _READ_WITHOUT_AN_OPERATOR:
                for tensor in given:
                    accesses.touch(accesses.on_host(f"Tensor.{name}"), tensor, writes=False)
                result = function(*args, **kwargs)
            else:
                with _Operators():
                    result = function(*args, **kwargs)
    finally:
        for tensor in given:
            watch(tensor)
    for each in result if isinstance(result, tuple) else (result,):
        watch(each)
    return result


class InFlight(Tensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        return _call(function, args, kwargs or {})

"""The host's use, through NumPy, of a CPU tensor that a copy under way reads or writes.

`numpy()` only makes a view. Programs take it straight after they start a copy, and wait before they use it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from uncann.ascend.device.races import accesses, clocks


def _used(value: Any, name: str, *, writes: bool = False, in_part: bool = False) -> Any:
    """Check a use of an array for races, and return it as a plain array."""
    if not isinstance(value, InFlightArray):
        return value
    if clocks.on and value.tensor is not None:
        with torch._C.DisableTorchFunction():
            accesses.touch(accesses.on_host(f"ndarray.{name}"), value.tensor, writes=writes, in_part=in_part)
    return value.view(np.ndarray)


def _method(name: str, **access: bool) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_used(self, name, **access), name)(*args, **kwargs)


class InFlightArray(np.ndarray):
    """An array over a tensor that a copy under way may touch. Whatever is computed from it is a plain array."""

    tensor: Tensor | None = None

    tolist, item, copy, astype, tobytes = map(_method, ("tolist", "item", "copy", "astype", "tobytes"))
    __iter__, __repr__, __str__, __reduce_ex__ = map(_method, ("__iter__", "__repr__", "__str__", "__reduce_ex__"))
    __setitem__ = _method("__setitem__", writes=True, in_part=True)

    def __getitem__(self, index: Any) -> Any:
        part = self.view(np.ndarray)[index]
        if not (isinstance(part, np.ndarray) and np.may_share_memory(part, self.view(np.ndarray))):
            _used(self, "__getitem__", in_part=True)
        return part

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _pytree.tree_map(lambda each: _used(each, ufunc.__name__), (args, kwargs))
        return getattr(ufunc, method)(*args, **kwargs)


def watched(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    (view := array.view(InFlightArray)).tensor = tensor
    return view

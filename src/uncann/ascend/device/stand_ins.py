"""Replacing one of PyTorch's C types, whose constructor knows no npu."""

from collections.abc import Callable
from typing import Any


def stand_in(original: type, construct: Callable[..., Any]) -> type:
    """A class that is called as `construct`, and in every other way passes for `original`."""

    class Passing(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is replacement else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is replacement else super().__instancecheck__(value)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is replacement else super().__subclasscheck__(kind)

    replacement = Passing(original.__name__, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    return replacement

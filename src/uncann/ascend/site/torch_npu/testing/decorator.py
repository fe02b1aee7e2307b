"""One test for each dtype and storage format."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from uncann.ascend.missing import attribute_hook

__all__ = ["Dtypes", "Formats", "instantiate_tests"]
__getattr__ = attribute_hook(__name__)


class Formats:
    _attribute = "formats"

    def __init__(self, *args: Any) -> None:
        if not args:
            raise RuntimeError(f"{type(self).__name__} needs at least one value, got none")
        self.args = args

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        setattr(fn, self._attribute, self.args)
        return fn


class Dtypes(Formats):
    _attribute = "dtypes"

    def __init__(self, *args: torch.dtype) -> None:
        if not all(isinstance(dtype, torch.dtype) for dtype in args):
            raise RuntimeError(f"Dtypes must be given members of torch.dtype, got {args}")
        super().__init__(*args)


def _instance(test: Callable[..., Any], name: str, values: dict[str, Any]) -> Callable[..., Any]:
    """One instance of a test. A value goes to the one parameter whose name contains "dtype" or "format"."""
    parameters = inspect.signature(test).parameters
    arguments = {"device": "npu"} if "device" in parameters else {}
    for kind, value in values.items():
        if len(matches := [parameter for parameter in parameters if kind in parameter]) != 1:
            raise RuntimeError(f"{test.__name__} must have one parameter with {kind!r} in its name, got {matches}")
        arguments[matches[0]] = value

    @functools.wraps(test)
    def run(self: Any) -> Any:
        return test(self, **arguments)

    run.__name__ = name
    del run.__wrapped__  # or pytest would look for fixtures with the parameters' names
    return run


def instantiate_tests(arg: type) -> type:
    """Decorates a class. A marked `test_x` gives way to such as `test_x_float16_29`."""
    for name, test in list(vars(arg).items()):
        if marks := {kind: getattr(test, f"{kind}s") for kind in ("dtype", "format") if hasattr(test, f"{kind}s")}:
            delattr(arg, name)
            for values in itertools.product(*marks.values()):
                whole = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
                setattr(arg, whole, _instance(test, whole, dict(zip(marks, values, strict=True))))
    return arg

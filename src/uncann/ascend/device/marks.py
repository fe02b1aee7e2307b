"""`torch.npu.mstx`: marks and ranges, which show in the trace of a profile that asks for them.

As the vendor's, these functions warn of a bad argument and never raise.
"""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

recording: list[Callable[[str], bool]] = []
"""For each running profile that wants marks, whether it wants those of a domain."""

_numbers = itertools.count(1)
_open: dict[int, Any] = {}
_thread = threading.local()


def _are_valid(stream: Any = None, **texts: Any) -> bool:
    faults = [
        f"{name} must be a str that is not empty, got {text!r}"
        for name, text in texts.items()
        if not (text and isinstance(text, str))
    ]
    if stream and not isinstance(stream, torch.npu.Stream):  # type: ignore[attr-defined]
        faults.append(f"stream must be a torch.npu.Stream or None, got {type(stream).__name__}")
    for fault in faults:
        warnings.warn(f"mstx: {fault}", stacklevel=3)
    return not faults


def _pushed(domain: str) -> list[int]:
    return vars(_thread).setdefault(domain, [])


class mstx:
    annotate: type

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain or "default"))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        """Start a range, and return its id, or 0 if it is not recorded."""
        if not _are_valid(stream, message=message, domain=domain) or not any(wants(domain) for wants in recording):
            return 0
        number = next(_numbers)
        _open[number] = torch.profiler.record_function(message).__enter__()
        return number

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn(f"mstx: range_id must be what range_start returned, got {range_id!r}", stacklevel=2)
        elif _are_valid(domain=domain) and (record := _open.pop(range_id, None)):
            record.__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Start a nested range, and return its depth, from 0, or -1 if it is not recorded."""
        if not (number := mstx.range_start(message, stream, domain)):
            return -1
        _pushed(domain).append(number)
        return len(_pushed(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        if not _are_valid(domain=domain) or not _pushed(domain):
            return -1
        mstx.range_end(_pushed(domain).pop())
        return len(_pushed(domain))

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Callable[..., Any]:
        return annotate(message, stream, domain)


class annotate:
    """A range, as a context or a decorator. A decorator's message is by default the function's name."""

    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self.range_id: int | None = None

    def __enter__(self) -> "annotate":
        self.range_id = mstx.range_start(self.message, self.stream, self.domain)
        return self

    def __exit__(self, *error: Any) -> None:
        mstx.range_end(self.range_id or 0)
        self.range_id = None

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def in_a_range(*args: Any, **kwargs: Any) -> Any:
            with annotate(self.message or func.__name__, self.stream, self.domain):
                return func(*args, **kwargs)

        return in_a_range


mstx.annotate = annotate

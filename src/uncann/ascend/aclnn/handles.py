"""Handles: numbers that C takes for pointers. None is ever reused, so a stale one is always known for it."""

import itertools
from typing import Any, Generic, TypeVar

from uncann.ascend.status import INVALID, NULL, Refusal, Status

_Thing = TypeVar("_Thing")

_numbers = itertools.count(0xAC << 48, 16)  # where no process has memory, so that no real pointer passes for one


class Handles(Generic[_Thing]):
    """The live objects of one kind, by handle. Each method is one step on a dict, so threads need no lock."""

    def __init__(self, kind: str, ended_by: str, null: Status = NULL, stale: Status = INVALID) -> None:
        self.live: dict[int, _Thing] = {}
        self._kind, self._ended_by, self._null, self._stale = kind, ended_by, null, stale

    def add(self, thing: _Thing) -> int:
        self.live[handle := next(_numbers)] = thing
        return handle

    def get(self, name: str, handle: Any, *, remove: bool = False, null: Status | None = None) -> _Thing:
        if handle is None or (isinstance(handle, int) and not handle):
            raise Refusal(null or self._null, f"{name} must be {self._kind}, got a null pointer")
        if not isinstance(handle, int):
            raise Refusal(self._stale, f"{name} must be the handle of {self._kind}, got {type(handle).__name__}")
        try:
            return self.live.pop(handle) if remove else self.live[handle]
        except KeyError:
            got = f"{handle:#x}, which never was one or has been {self._ended_by}"
            raise Refusal(self._stale, f"{name} must be {self._kind}, got {got}") from None

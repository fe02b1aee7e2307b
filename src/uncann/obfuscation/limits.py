"""What the client and the service both accept, and the errors for the rest."""

import numbers
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

MAX_HIDDEN_SIZE = 10000
MAX_RANK = 1024
MAX_KEY_ID = 2**31 - 1
SECRET_LENGTHS = range(32, 113)
MAX_THREADS = 6
MAX_VOCABULARY = 1 << 22
MAX_IDS = 1 << 16
"""The most token ids in `keep`, and in the `ids` of one request."""
MAX_BUFFER_BYTES = 16 << 20
"""The size of the largest buffer. A larger tensor passes in parts, so no request takes long or holds much memory."""


class ArgumentError(ValueError, RuntimeError):
    """A ValueError like uncann's others, and the RuntimeError that callers of the vendor's functions expect."""


class ServiceError(ConnectionError, RuntimeError):
    """The key service is down, has hung, or does not admit this user."""


def whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ArgumentError(f"{name} must be an int from {least} to {most}, got {reprlib.repr(value)}")
    return int(value)


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not (value <= 1 and not value <= 0):
        raise ArgumentError(f"{name} must be a number above 0 and at most 1, got {reprlib.repr(value)}")
    return float(value)


def token_ids(name: str, values: Any) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(listed, str | bytes | dict) or not isinstance(listed, Iterable):
        raise ArgumentError(f"{name} must be a list of ints, got {type(listed).__name__}")
    least, most = -(2**63), 2**63 - 1
    return [v if type(v) is int and least <= v <= most else whole(f"each of {name}", v, least, most) for v in listed]


class Settings(NamedTuple):
    """What a connection is opened with."""

    hidden_size: int
    tp_rank: int
    cmd: int
    model_key: int
    data_key: int
    threads: int
    slices: int = 1
    """How many ranks' slices, from `tp_rank` on, lie side by side in a row."""

    @property
    def width(self) -> int:
        return self.hidden_size * self.slices

    def checked(self, **names: str) -> "Settings":
        """The settings, once they are checked. `names` says what the caller calls a field, where that differs."""
        ranges = (1, MAX_HIDDEN_SIZE), (0, MAX_RANK), (1, 2), (0, MAX_KEY_ID), (0, MAX_KEY_ID), (0, MAX_THREADS)
        fields = zip(self._fields, self, ranges, strict=False)
        width, rank, *others = (whole(names.get(field, field), value, *bounds) for field, value, bounds in fields)
        most = min(MAX_RANK + 1 - rank, MAX_BUFFER_BYTES // (4 * width))  # so that a row of float32 fits the buffer
        return Settings._make([width, rank, *others, whole("slices", self.slices, 1, most)])

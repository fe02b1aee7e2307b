"""`Obfuscator`: a connection as an object."""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from uncann.obfuscation import limits
from uncann.obfuscation.client import calls, connection, operators
from uncann.obfuscation.limits import ArgumentError, Settings


def _close(number: int) -> None:
    with contextlib.suppress(ArgumentError):  # `obfuscation_finalize` came first, or this is a forked process
        connection.find("fd", number, remove=True).close()


class Obfuscator:
    """A connection to the key service. It closes at the end of a `with` block, on `close()`, or when it is collected.

    The arguments are those of `obfuscation_initialize`. With `slices`, one call does the work of that many ranks, from
    `tp_rank` on, whose slices lie side by side in `x`. A copy or a pickle opens a connection of its own.

    Attributes:
        fd: For `obfuscation_calculate`.
        checks: The fingerprints of the "model" key and the "data" key, as `uncann key list` shows them.
    """

    def __init__(
        self,
        hidden_size: int,
        tp_rank: int = 0,
        cmd: int = 1,
        *,
        model_key: int = 0,
        data_key: int = 0,
        coefficient: float = 1.0,
        threads: int = 4,
        slices: int = 1,
    ) -> None:
        self._settings = Settings(hidden_size, tp_rank, cmd, model_key, data_key, threads, slices).checked()
        self._coefficient = limits.share("coefficient", coefficient)
        self._number = connection.connect(self._settings)
        self._close = weakref.finalize(self, _close, self._number)
        self.checks = dict(self._connection().checks)
        with torch.inference_mode(False):  # a backward pass saves these
            self.fd, self._param = operators.as_fd(self._number), operators.as_fd(0)

    def _connection(self) -> connection.Connection:
        return connection.find("this Obfuscator's fd", self._number)

    def __call__(self, x: Tensor) -> Tensor:
        """Shuffle the last dimension of `x`, `[..., slices * hidden_size]`, as `obfuscation_calculate` does."""
        if calls.is_unobserved(x):
            return self._connection().permute(x, self._coefficient)
        return calls.obfuscation_calculate(self.fd, x, self._param, obf_coefficient=self._coefficient)

    def encode(self, ids: Iterable[int], size: int, keep: Iterable[int] = ()) -> list[int]:
        """Map token ids with the data key. Those in `keep`, and those outside `0..size-1`, stay as they are."""
        return self._connection().translate("encode", ids, size, keep)

    def decode(self, ids: Iterable[int], size: int, keep: Iterable[int] = ()) -> list[int]:
        """Map token ids back with the data key: the inverse of `encode`, for the same `size` and `keep`."""
        return self._connection().translate("decode", ids, size, keep)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: dict[str, Any] = self._settings._asdict() | {"coefficient": self._coefficient}
        return functools.partial(type(self), **arguments), (), self.checks

    def __setstate__(self, checks: dict[str, str]) -> None:
        if self.checks != checks:
            self.close()
            raise ArgumentError("a copy of an Obfuscator must have the original's keys, but the service holds others")

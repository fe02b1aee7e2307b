"""A connection to the key service, and the table of the open ones."""

import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from uncann.obfuscation import derivation, limits
from uncann.obfuscation.client import checks
from uncann.obfuscation.client.buffer import Passage, mapped, shared_file
from uncann.obfuscation.client.dialing import Line, dial
from uncann.obfuscation.frames import DONE, FrameError, pack, unpack
from uncann.obfuscation.limits import MAX_BUFFER_BYTES, MAX_IDS, ArgumentError, ServiceError, Settings
from uncann.runtime.staging import allocator

_LEAST_BUFFER_BYTES = 1 << 16
_MAX_PASSAGES = 256


class Connection:
    """A connection to the key service. Any thread may use it, one at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.RLock()  # the collector may close it on a thread that holds this
        self._line: Line | None = None
        self._lost: str | None = None
        self._buffer: Tensor | None = None
        self._passages: dict[tuple[Any, ...], Passage] = {}
        self.checks = self._open()

    def _open(self) -> dict[str, str]:
        self._line = dial()
        return unpack(self._exchange(pack({"op": "open", "format": derivation.FORMAT, **self.settings._asdict()})))

    def _reopen(self) -> None:
        """Open the connection again after an interruption, such as Ctrl-C, which left a request half made."""
        if self._lost is None and self._open() != self.checks:
            self.end("the keys have changed since this connection was opened")
        if self._lost is not None:
            raise ServiceError(f"{self._lost}: open a new connection")

    def end(self, reason: str | None) -> None:
        """Close the connection. Without a `reason`, the next request opens it again."""
        if self._line is not None:
            self._line.channel.close()
        self._line, self._lost, self._buffer, self._passages = None, reason, None, {}

    def close(self) -> None:
        with self._lock:
            self.end("this connection was closed")

    def _exchange(self, frame: bytes, descriptor: int | None = None) -> bytes:
        assert self._line is not None
        channel, give_up = self._line
        try:
            reply = channel.ask(frame, descriptor)
            if reply == DONE or not (message := unpack(reply)).keys() & {"refused", "denied"}:
                return reply
        except TimeoutError:
            self.end(f"the key service did not answer in {channel.socket.gettimeout():g} s")
            give_up()
        except (EOFError, OSError, FrameError):
            self.end("the key service has ended or dropped this connection")
        except BaseException:
            self.end(None)
            raise
        else:
            self.end(reason := str(message.get("refused") or message["denied"]))
            raise ArgumentError(reason) if "refused" in message else ServiceError(reason)
        raise ServiceError(f"{self._lost}: open a new connection")

    def permute(self, x: Tensor, c: float) -> Tensor:
        """`x` shuffled, as a new contiguous tensor that records no gradient.

        `x` is checked the first time that its layout is seen.
        """
        try:
            layout = x.shape, x.stride(), x.layout, x.dtype, x.is_cpu or x.device, c
        except RuntimeError:  # a tensor without strides
            checks.check_x(x)
            raise
        with self._lock:
            if (passage := self._passages.get(layout)) is None:
                self._check(x)
                if not 0 < x.nbytes <= MAX_BUFFER_BYTES:
                    return self._permute_in_parts(x, c)
                if len(self._passages) >= _MAX_PASSAGES:
                    self._passages.clear()
                passage = self._passages[layout] = self._passage(x, c)
            passage.put(x)
            self._exchange(passage.request)
            return passage.allocate().copy_(passage.staged)

    def _check(self, x: Tensor) -> None:
        checks.check_x(x)
        if x.shape[-1] != (width := self.settings.width):
            raise ArgumentError(f"x must end in a dimension of hidden_size, {width}, got shape {tuple(x.shape)}")
        checks.check_memory("x", x)
        if self._line is None:
            self._reopen()

    def _permute_in_parts(self, x: Tensor, c: float) -> Tensor:
        result, width = allocator(x.shape, x.dtype, x.device)(), x.shape[-1]
        given, wanted = x.detach().reshape(-1, width), result.view(-1, width)
        step = MAX_BUFFER_BYTES // (width * x.itemsize)
        for start in range(0, len(given), step):
            passage = self._passage(part := given[start : start + step], c)
            passage.put(part)
            self._exchange(passage.request)
            wanted[start : start + step].copy_(passage.staged)
        return result

    def _passage(self, x: Tensor, c: float) -> Passage:
        if self._buffer is None or len(self._buffer) < x.nbytes:
            size = max(_LEAST_BUFFER_BYTES, 1 << (x.nbytes - 1).bit_length())
            with shared_file(size) as file:
                self._buffer, buffer = None, mapped(file, size)
                self._passages.clear()
                self._exchange(pack({"op": "buffer"}), file.fileno())
            self._buffer = buffer
        return Passage(self._buffer, x, c)

    def translate(self, op: str, ids: Iterable[int], size: int, keep: Iterable[int]) -> list[int]:
        size = limits.whole("size", size, 1, limits.MAX_VOCABULARY)
        ids, keep = limits.token_ids("ids", ids), sorted(set(limits.token_ids("keep", keep)))
        limits.whole("the length of keep", len(keep), 0, MAX_IDS)
        translated = []
        with self._lock:
            if self._line is None:
                self._reopen()
            for start in range(0, len(ids), MAX_IDS):
                request = {"op": op, "size": size, "keep": keep, "ids": ids[start : start + MAX_IDS]}
                translated += unpack(self._exchange(pack(request)))["ids"]
        return translated


# The numbers are never used again, as the system's descriptors would be: a stale one must not reach another key.
_numbers = itertools.count(3)
_open: dict[int, Connection] = {}
_inherited: set[int] = set()


def connect(settings: Settings) -> int:
    connection = Connection(settings)
    _open[number := next(_numbers)] = connection
    return number


def find(name: str, number: int, *, remove: bool = False) -> Connection:
    if connection := (_open.pop(number, None) if remove else _open.get(number)):
        return connection
    why = "belongs to the process that this one was forked from" if number in _inherited else "is closed or unknown"
    raise ArgumentError(f"{name} must be an open connection, but {number} {why}")


def newest() -> int:
    if not (numbers := list(_open)):
        raise ArgumentError("cmd asks to close the newest connection, but none is open")
    return max(numbers)


def _after_fork() -> None:
    """Drop the parent's connections: two processes would write to one buffer, and read each other's replies."""
    _inherited.update(_open)
    while _open:
        _open.popitem()[1].end("this connection belongs to the process that this one was forked from")


os.register_at_fork(after_in_child=_after_fork)

"""A connection to the key service, with the buffer that its tensors travel in, and the table of the open ones."""

import fcntl
import itertools
import mmap
import os
import tempfile
import threading
from collections.abc import Iterable
from typing import Any, BinaryIO

import torch
from torch import Tensor

from uncann.obfuscation import derivation, limits
from uncann.obfuscation.client.dialing import Line, dial
from uncann.obfuscation.frames import DONE, FrameError, pack, unpack
from uncann.obfuscation.limits import MAX_BUFFER_BYTES, MAX_IDS, ArgumentError, ServiceError, Settings
from uncann.runtime.staging import allocator

_LEAST_BUFFER_BYTES = 1 << 16
_MAX_PREPARED = 256


def _shared_file(size: int) -> BinaryIO:
    if not hasattr(os, "memfd_create"):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(size)
        return file
    file = os.fdopen(os.memfd_create("uncann-obfuscation", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b")
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return file


class Connection:
    """Any thread may use it, one at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.RLock()  # the collector may close it on a thread that holds this
        self._line: Line | None = None
        self._lost: str | None = None
        self._buffer: Tensor | None = None
        self._prepared: dict[tuple[Any, ...], tuple[Tensor, bytes, Any]] = {}
        self.checks = self._open()

    def _open(self) -> dict[str, str]:
        self._line = dial()
        return unpack(self._exchange(pack({"op": "open", "format": derivation.FORMAT, **self.settings._asdict()})))

    def _reopen(self) -> None:
        """After an interruption, such as Ctrl-C, which left a request half made."""
        if self._lost is None and self._open() != self.checks:
            self.end("the keys have changed since this connection was opened")
        if self._lost is not None:
            raise ServiceError(f"{self._lost}: open a new connection")

    def end(self, reason: str | None) -> None:
        """Without a reason, the next request opens it again."""
        if self._line is not None:
            self._line.channel.close()
        self._line, self._lost, self._buffer, self._prepared = None, reason, None, {}

    def close(self) -> None:
        with self._lock:
            self.end("this connection was closed")

    def _exchange(self, frame: bytes, descriptor: int | None = None) -> bytes:
        assert self._line is not None
        channel, give_up = self._line
        try:
            try:
                channel.send(frame, descriptor)
            except ConnectionError:  # it may have said why before it hung up
                pass
            reply = channel.receive()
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
        """A new contiguous tensor. `x` is checked, and records no gradient."""
        with self._lock:
            if self._line is None:
                self._reopen()
            if prepared := self._prepared.get((x.shape, x.dtype, x.device, c)):
                staged, frame, allocate = prepared
                staged.copy_(x)
                self._exchange(frame)
                return allocate().copy_(staged)
            result = allocator(x.shape, x.dtype, x.device)()
            if x.numel():
                width = self.settings.hidden_size
                rows = MAX_BUFFER_BYTES // (width * x.itemsize)
                whole = x.nbytes <= MAX_BUFFER_BYTES
                parts = [(t,) if whole else t.reshape(-1, width).split(rows) for t in (x, result)]
                for part, out in zip(*parts, strict=True):
                    out.copy_(self._permute_unprepared(part, c))
            return result

    def _permute_unprepared(self, x: Tensor, c: float) -> Tensor:
        if self._buffer is None or len(self._buffer) < x.nbytes:
            self._grow(max(_LEAST_BUFFER_BYTES, 1 << (x.nbytes - 1).bit_length()))
        assert self._buffer is not None
        frame = pack({"op": "calc", "rows": x.numel() // x.shape[-1], "itemsize": x.itemsize, "c": c})
        with torch.inference_mode(False):  # or it could never be written outside that mode
            staged = self._buffer[: x.nbytes].view(x.dtype).view(x.shape)
        staged.copy_(x)
        self._exchange(frame)
        if len(self._prepared) >= _MAX_PREPARED:
            self._prepared.clear()
        self._prepared[x.shape, x.dtype, x.device, c] = staged, frame, allocator(x.shape, x.dtype, x.device)
        return staged

    def _grow(self, size: int) -> None:
        with _shared_file(size) as file, torch.inference_mode(False):
            buffer = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
            self._buffer, self._prepared = None, {}
            self._exchange(pack({"op": "buffer"}), file.fileno())
            self._buffer = buffer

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
    """Two processes would write to one buffer, and read each other's replies."""
    _inherited.update(_open)
    while _open:
        _open.popitem()[1].end("this connection belongs to the process that this one was forked from")


os.register_at_fork(after_in_child=_after_fork)

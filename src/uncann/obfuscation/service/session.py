"""One connection, as the service sees it. Nothing that a client sends is trusted, and no reply holds a key."""

import contextlib
import fcntl
import mmap
import os
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from uncann.obfuscation import derivation, keys, limits
from uncann.obfuscation.frames import DONE, Channel, FrameError, pack, unpack
from uncann.obfuscation.limits import Settings, whole
from uncann.obfuscation.service.gather import Gather

_THROW_AWAY_KEYS = {kind: secrets.token_bytes(derivation.KEY_BYTES) for kind in keys.KINDS}
_MAX_PREPARED = 64
_MAX_CALC_BYTES = 256


def _key(kind: keys.Kind, id: int, store: Path) -> bytes:
    try:
        return keys.read(kind, id, store)
    except keys.Unregistered:
        if id:
            raise
        return _THROW_AWAY_KEYS[kind]


def _mapped(descriptor: int) -> mmap.mmap:
    """Map a client's file, which must be sealed: one that shrank meanwhile would kill the service with SIGBUS."""
    try:
        if hasattr(os, "memfd_create") and not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise FrameError("the buffer must be sealed against shrinking")
        size = whole("the buffer's size", os.fstat(descriptor).st_size, 1, limits.MAX_BUFFER_BYTES)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


class Session:
    def __init__(self, request: dict[str, Any], store: Path) -> None:
        if request.get("op") != "open":
            raise FrameError("the first request must be open")
        if request.get("format") != derivation.FORMAT:
            raise FrameError(f"format must be {derivation.FORMAT}")
        self._settings = settings = Settings._make(map(request.get, Settings._fields)).checked()
        self._model_key = _key("model", settings.model_key, store)
        self._data_key = _key("data", settings.data_key, store)
        self.checks = {"model": derivation.check(self._model_key), "data": derivation.check(self._data_key)}
        self._buffer: Any = b""
        self._gathers: dict[float, Gather] = {}
        self._prepared: dict[bytes, Callable[[], None]] = {}
        self._vocabulary: tuple[int, list[int]] | None = None
        self._tables: dict[str, derivation.Permutation] = {}

    def answer(self, frame: bytes, descriptor: int | None) -> bytes:
        """The reply to a frame.

        Decoding repeats one `calc` for every token, so each is parsed and checked only once.
        """
        if descriptor is not None:
            self._prepared.clear()
            self._buffer = _mapped(descriptor)
            if unpack(frame).get("op") != "buffer":
                raise FrameError("only the request buffer may bring a file descriptor")
            return DONE
        if (permute := self._prepared.get(frame)) is None:
            request = unpack(frame)
            if request.get("op") in ("encode", "decode"):
                return pack({"ids": self._translate(request)})
            if request.get("op") != "calc" or len(frame) > _MAX_CALC_BYTES:
                raise FrameError("a request must be calc, encode, decode, or buffer with a file descriptor")
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared.clear()
            permute = self._prepared[frame] = self._prepare(request)
        permute()
        return DONE

    def _prepare(self, request: dict[str, Any]) -> Callable[[], None]:
        width = self._settings.width
        if (itemsize := whole("itemsize", request.get("itemsize"), 1, 4)) == 3:
            raise FrameError("itemsize must be 1, 2 or 4, got 3")
        rows = whole("rows", request.get("rows"), 1, len(self._buffer) // (width * itemsize))
        if (c := limits.share("c", request.get("c"))) not in self._gathers:
            if len(self._gathers) >= _MAX_PREPARED:
                self._gathers.clear()
            self._gathers[c] = Gather(self._permutation(c))
        matrix = np.frombuffer(self._buffer, f"u{itemsize}", rows * width).reshape(rows, width)
        return self._gathers[c].prepare(matrix, self._settings.threads or 4)

    def _permutation(self, c: float) -> derivation.Permutation:
        n, rank, cmd, *_, slices = self._settings
        return np.concatenate([derivation.swap(self._model_key, n, rank + i, cmd, c) + i * n for i in range(slices)])

    def _translate(self, request: dict[str, Any]) -> list[int]:
        size = whole("size", request.get("size"), 1, limits.MAX_VOCABULARY)
        keep, given = (limits.token_ids(name, request.get(name)) for name in ("keep", "ids"))
        whole("the number of ids", max(len(keep), len(given)), 0, limits.MAX_IDS)
        if self._vocabulary != (size, keep):
            table = derivation.tokens(self._data_key, size, keep)
            inverse = np.empty_like(table)
            inverse[table] = np.arange(size)
            self._vocabulary, self._tables = (size, keep), {"encode": table, "decode": inverse}
        ids = np.array(given, np.int64)
        inside = (ids >= 0) & (ids < size)
        ids[inside] = self._tables[request["op"]][ids[inside]]
        return ids.tolist()


def serve(peer: socket.socket, store: Path) -> None:
    """Answer requests until the client leaves or one is refused. Either ends this connection and frees its buffer."""
    peer.setblocking(True)
    with contextlib.closing(Channel(peer)) as channel, contextlib.suppress(EOFError, ConnectionError):
        try:
            session = Session(unpack(channel.receive()), store)
            channel.send(pack(session.checks))
            while True:
                channel.send(session.answer(channel.receive(), channel.take_descriptor()))
        except (ValueError, OSError, MemoryError) as error:
            channel.send(pack({"refused": str(error) or type(error).__name__}))


def start(peer: socket.socket, store: Path) -> None:
    try:
        threading.Thread(target=serve, args=(peer, store), daemon=True).start()
    except RuntimeError:  # no more threads: the connections that have one go on
        peer.close()

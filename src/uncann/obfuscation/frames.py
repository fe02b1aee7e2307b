"""The wire format: a little-endian uint32 length and that much JSON, with at most one file descriptor beside it."""

import array
import json
import os
import socket
from typing import Any

MAX_FRAME_BYTES = 4 << 20  # two lists of `MAX_IDS` ids take under 3 MiB, at 21 characters for the longest int64

_HEADER = 4
_READ_BYTES = 1 << 16
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)  # a C program that embeds Python would die of SIGPIPE


class FrameError(ValueError):
    """The peer does not speak this format."""


def pack(message: dict[str, Any]) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return len(body).to_bytes(_HEADER, "little") + body


def unpack(frame: bytes) -> dict[str, Any]:
    try:
        message = json.loads(frame[_HEADER:].decode())
    except (ValueError, RecursionError):
        raise FrameError("a frame must hold JSON") from None
    if not isinstance(message, dict):
        raise FrameError(f"a frame must hold a JSON object, got {type(message).__name__}")
    return message


DONE = pack({})


class Channel:
    """Frames over a Unix stream socket, which it owns."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self._unread = b""
        self._descriptors: list[int] = []

    def send(self, frame: bytes, descriptor: int | None = None) -> None:
        if descriptor is not None:  # `socket.send_fds` would drop the flags
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
            frame = frame[self.socket.sendmsg([frame], [rights], _QUIETLY) :]
        if frame:
            self.socket.sendall(frame, _QUIETLY)

    def ask(self, frame: bytes, descriptor: int | None = None) -> bytes:
        try:
            self.send(frame, descriptor)
        except ConnectionError:
            return self.receive()  # the peer may have said why before it hung up
        return self.receive()

    def receive(self) -> bytes:
        """The next frame, header and all. Raises EOFError if the peer leaves first."""
        data = self._unread or self._read()
        while len(data) < _HEADER:
            data += self._read()
        end = _HEADER + int.from_bytes(data[:_HEADER], "little")
        if end > _HEADER + MAX_FRAME_BYTES:
            raise FrameError(f"a frame must have at most {MAX_FRAME_BYTES} bytes, got {end - _HEADER}")
        if len(data) < end:
            gathered = bytearray(data)
            while len(gathered) < end:
                gathered += self._read()
            data = bytes(gathered)
        self._unread = data[end:]
        return data[:end]

    def _read(self) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_BYTES, 2)  # the kernel closes any further ones
        self._descriptors += descriptors
        if len(self._descriptors) > 1:
            raise FrameError("a frame must bring at most one file descriptor")
        if not data:
            raise EOFError
        return data

    def take_descriptor(self) -> int | None:
        """The file descriptor that has arrived, if any. The caller must close it."""
        return self._descriptors.pop() if self._descriptors else None

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

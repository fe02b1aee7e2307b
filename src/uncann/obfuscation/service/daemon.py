"""The key service as a daemon on a Unix socket, for the users on a list."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

from uncann.obfuscation import paths
from uncann.obfuscation.frames import Channel, pack
from uncann.obfuscation.service import session

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _clear(path: Path) -> None:
    """Remove the socket that a killed daemon left, and nothing else."""
    if not paths.exists(path):
        return
    if not path.is_socket():
        raise ValueError(f"{path} exists and is not a socket: choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            if path.is_symlink():
                raise ValueError(f"{path} is a link, and not a socket: choose another path") from None
            path.unlink()
            return
    raise ValueError(f"a service is already listening at {path}")


def _remove(path: Path, bound: os.stat_result) -> None:
    """Remove our socket.

    Call this while the listener is open: it holds the inode, so no other file has that number. It holds its inode until
    then, so no other file can have that number.
    """
    with contextlib.suppress(OSError):  # it is gone, or stays for the next daemon to clear
        if os.path.samestat(path.lstat(), bound):
            path.unlink()


@contextlib.contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    if not hasattr(socket, "SO_PEERCRED"):
        raise ValueError("the daemon needs Linux, to learn which user is calling")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _clear(path)
            mask = os.umask(0o111)  # anyone may knock: the list decides
            try:
                listener.bind(str(path))
            finally:
                os.umask(mask)
            bound = path.lstat()
        except OSError as error:
            raise ValueError(f"cannot listen at {path}: {error.strerror or error}") from None
        try:
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            _remove(path, bound)


def serve(listener: socket.socket, users: Collection[int], store: Path) -> NoReturn:
    while True:
        try:
            peer, _ = listener.accept()
        except OSError:  # out of descriptors or memory, until some client leaves
            time.sleep(0.1)
            continue
        _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if user in users:
            session.start(peer, store)
            continue
        with peer, contextlib.suppress(OSError):
            Channel(peer).send(pack({"denied": f"the key service does not admit user {user}: see its --allow"}))

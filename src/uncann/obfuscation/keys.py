"""The key store: a private folder of files `model-<id>.key` and `data-<id>.key`, each a key's 32 bytes."""

import hashlib
import os
import re
import secrets
import stat
import tempfile
import unicodedata
from pathlib import Path
from typing import Literal, TypeAlias

from uncann.obfuscation import paths
from uncann.obfuscation.derivation import KEY_BYTES
from uncann.obfuscation.limits import MAX_KEY_ID, SECRET_LENGTHS, whole

Kind: TypeAlias = Literal["model", "data"]
KINDS: tuple[Kind, ...] = ("model", "data")


class Unregistered(ValueError):
    """The store has no such key."""


def directory() -> Path:
    default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "uncann", "keys")
    return Path(os.path.expanduser(os.environ.get("UNCANN_KEY_DIR") or default)).absolute()


def _check_private(path: Path, status: os.stat_result) -> None:
    if status.st_mode & 0o077:
        wanted, mode = 700 if stat.S_ISDIR(status.st_mode) else 600, stat.S_IMODE(status.st_mode)
        raise ValueError(f"{path} must be closed to other users, but its mode is {mode:o}: set it with chmod {wanted}")
    if status.st_uid not in (os.geteuid(), 0):
        raise ValueError(f"{path} must belong to this user, {os.geteuid()}, but it belongs to user {status.st_uid}")


def _store(folder: Path | None) -> Path:
    """The store's folder, which need not exist."""
    folder = folder or directory()
    if paths.exists(folder):
        if not folder.is_dir():
            raise ValueError(f"the key store must be a folder, but {folder} is a file")
        _check_private(folder, folder.stat())
    return folder


def _path(kind: Kind, id: int, folder: Path | None = None) -> Path:
    if kind not in KINDS:
        raise ValueError(f"kind must be 'model' or 'data', got {kind!r}")
    return _store(folder) / f"{kind}-{whole('id', id, 0, MAX_KEY_ID)}.key"


def locate(kind: Kind, id: int, folder: Path | None = None) -> Path:
    """The file of a registered key."""
    path = _path(kind, id, folder)
    if not (os.path.lexists(path) or paths.exists(path)):  # which raises if the store is closed to this user
        advice = f"make it with `uncann key new {kind} {id}`, or bring it with `uncann key import {kind} {id}`"
        raise Unregistered(f"{kind} key {id} is not registered in {path.parent}: {advice}")
    return path


def read(kind: Kind, id: int, folder: Path | None = None) -> bytes:
    path = locate(kind, id, folder)
    status = paths.status(path) or path.stat()
    _check_private(path, status)
    if not stat.S_ISREG(status.st_mode) or status.st_size != KEY_BYTES:
        found = f"it has {status.st_size}" if stat.S_ISREG(status.st_mode) else "it is no plain file"
        raise ValueError(f"{path} must be a key of {KEY_BYTES} bytes, but {found}")
    return path.read_bytes()


def registered() -> list[tuple[Kind, int]]:
    names = [path.name for path in paths.listing(_store(None))]
    found = [(kind, re.fullmatch(rf"{kind}-(0|[1-9][0-9]*)\.key", name)) for kind in KINDS for name in names]
    return sorted((kind, int(match[1])) for kind, match in found if match and int(match[1]) <= MAX_KEY_ID)


def _write(kind: Kind, id: int, key: bytes) -> None:
    """Store a key. The file appears whole or not at all, and is on the disk before any checkpoint depends on it."""
    path = _path(kind, id)
    paths.check_writable(paths.destination(path.parent))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".draft-") as draft:  # whose mode is 600
        draft.write(key)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)  # which, unlike a rename, replaces nothing
        except FileExistsError:
            raise ValueError(f"{kind} key {id} exists, and a key is never overwritten: choose another id") from None
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def new(kind: Kind, id: int) -> None:
    _write(kind, id, secrets.token_bytes(KEY_BYTES))


def import_secret(kind: Kind, id: int, secret: str) -> None:
    """Store the SHA-256 of the secret's UTF-8 in NFC as a key, so one secret gives the same key on every machine."""
    secret = unicodedata.normalize("NFC", secret)
    least, most = SECRET_LENGTHS[0], SECRET_LENGTHS[-1]
    if not secret.isprintable():
        raise ValueError("the secret must be one line of printable UTF-8 text, got other characters or bytes")
    if len(secret) not in SECRET_LENGTHS:
        got = "more" if len(secret) > most else len(secret)
        raise ValueError(f"the secret must have {least} to {most} characters, got {got}")
    _write(kind, id, hashlib.sha256(secret.encode()).digest())


def delete(kind: Kind, id: int) -> None:
    locate(kind, id).unlink()

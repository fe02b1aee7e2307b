"""Looking at a path that a user gave. It is in this package because the key service, which loads no torch, needs it.

`Path.exists`, `is_file` and `glob` take a broken link or a closed folder for nothing at all, and `Path.resolve` raises
a `RuntimeError` on a loop.
"""

import errno
import os
import stat
from pathlib import Path


class PathError(OSError):
    """A path cannot be used. The message names the path and the cause."""


def status(path: Path) -> os.stat_result | None:
    """The status of what `path` leads to.

    None only if nothing is there: a broken link or a closed folder on the way raises.
    """
    try:
        return path.stat()
    except OSError as error:
        nearest = next((part for part in (path, *path.parents) if os.path.lexists(part)), path)
        if error.errno == errno.ELOOP:
            raise PathError(f"{nearest} is a link that goes round in a loop: {error.strerror}") from error
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise PathError(f"cannot reach {path}: {error.strerror}") from error
        if os.path.islink(nearest) and not os.path.exists(nearest):
            raise PathError(f"{nearest} is a link to {os.readlink(nearest)}, which does not exist") from error
        return None


def exists(path: Path) -> bool:
    return status(path) is not None


def is_folder(path: Path) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def has_file(path: Path) -> bool:
    """Whether anything is at `path`. If so, it must be a file that this user can read."""
    if (found := status(path)) is None:
        return False
    if not stat.S_ISREG(found.st_mode):
        kind = "a folder" if stat.S_ISDIR(found.st_mode) else "a pipe, a socket or a device"
        raise PathError(f"{path} must be a file, but is {kind}")
    try:
        path.open("rb").close()
    except OSError as error:
        raise PathError(f"cannot read {path}: {error.strerror}") from error
    return True


def listing(folder: Path) -> list[Path]:
    """What a folder holds, in order, or nothing if it is absent."""
    if not exists(folder):
        return []
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise PathError(f"cannot read {folder}: {error.strerror}") from error


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def destination(path: Path) -> Path:
    """Where an output at `path` goes. As for the shell's `>`, a link may lead to a new name in a folder that exists."""
    target = real(path)
    if not (os.path.islink(path) and os.path.isdir(target.parent) and not os.path.lexists(target)):
        status(path)
    nearest = next(parent for parent in (*target.parents, target) if exists(parent))
    if not nearest.is_dir():
        raise PathError(f"cannot write {path}: {nearest} must be a folder, but is a file")
    return target


def check_writable(path: Path) -> None:
    """Refuse a file or a folder that cannot be written or, if it is absent, the folder that it would be made in."""
    nearest = next(part for part in (path, *path.parents) if exists(part))
    if not os.access(nearest, os.W_OK | os.X_OK if nearest.is_dir() else os.W_OK, effective_ids=True):
        code = errno.EROFS if os.statvfs(nearest).f_flag & os.ST_RDONLY else errno.EACCES
        raise PathError(f"cannot write to {nearest}: {os.strerror(code)}")

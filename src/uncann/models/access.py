"""Who may open a new checkpoint: those who could open the folder that it replaces, or the one that it unlocks."""

import contextlib
import os
import shutil
import stat
import sys
from pathlib import Path

_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def _acl(path: Path, name: str = _ACCESS_ACL) -> bytes | None:
    with contextlib.suppress(OSError):  # it has none, or the file system has none
        return os.getxattr(path, name) if sys.platform == "linux" else None
    return None


def _limit(path: Path, allowed: int) -> None:
    """Take from the group and from others what is not allowed. Under an ACL, the group's bits bound every entry."""
    if excess := (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077 & ~allowed:
        path.chmod(mode & ~excess)


def _give(path: Path, like: os.stat_result) -> None:
    """Give a file the owner and the group of `like`, as far as is allowed.

    Only root may give a file away, and only a member to a group.
    """
    for owner, group in ((-1, like.st_gid), (like.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)


def _limit_files(folder: Path) -> None:
    """Keep a folder's files private even if they are moved out.

    Under an ACL, the users that it names read them as "others".
    """
    if not _acl(folder):
        allowed = folder.stat().st_mode
        for path in folder.rglob("*"):
            _limit(path, allowed)


def keep(original: Path, folder: Path) -> None:
    """Give `folder` the owner, group, mode and ACLs of `original`. What cannot be kept opens it to nobody new."""
    status = original.stat()
    for path in (folder, *folder.rglob("*")):
        _give(path, status)
    for name in (_ACCESS_ACL, _DEFAULT_ACL):
        if sys.platform == "linux" and _acl(folder, name):  # inherited from the parent
            os.removexattr(folder, name)
    shutil.copystat(original, folder)
    os.utime(folder)
    if _acl(folder) != _acl(original):
        _limit(folder, 0)
    elif folder.stat().st_gid != status.st_gid:  # both groups' members get what both a member and anyone else had
        common = status.st_mode & status.st_mode >> 3 & 0o007
        _limit(folder, common << 3 | common)
    _limit_files(folder)


def confine(folder: Path, source: Path) -> None:
    """Close a new `folder` to those who cannot read `source`."""
    status = source.stat()
    if status.st_mode & 0o055 == 0o055 and not _acl(source):
        return
    same_group = folder.stat().st_gid == status.st_gid and not (_acl(folder) or _acl(source))
    _limit(folder, status.st_mode & 0o070 if same_group else 0)
    _limit_files(folder)

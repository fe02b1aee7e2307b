"""Folders as users leave them, and a user to whom permissions apply."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

NOBODY = 65534


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextlib.contextmanager
def unprivileged(*groups):
    """Root may read anything, so it turns into another user for a while. Anyone else stays who they are."""
    if os.geteuid():
        yield
        return
    group, others = os.getegid(), os.getgroups()
    os.setgroups(groups), os.setegid(NOBODY), os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0), os.setegid(group), os.setgroups(others)


@contextlib.contextmanager
def shared_folder():
    """The unprivileged user owns it. pytest's temporary folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        if not os.geteuid():
            os.chown(name, NOBODY, NOBODY)
        yield Path(name)

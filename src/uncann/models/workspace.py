"""`.OUT.partial`: the private folder beside `OUT` in which it is built, and what a killed run leaves there."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from uncann.models import replacing
from uncann.obfuscation import paths

_DRAFT, _REPLACED = "new", "old"


@contextlib.contextmanager
def _locked(path: Path, out: Path) -> Iterator[None]:
    """A context that holds the workspace's lock. The lock ends with the process, so a killed run's is free."""
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock), path.lstat())  # the last holder may have removed it
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise ValueError(f"another process is writing {out}")
        yield
    finally:
        os.close(lock)


def _is_plain_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _recover(path: Path, out: Path, source: Path) -> None:
    """Remove a killed run's workspace. If it had moved the old `out` aside, and no new one came, that goes back."""
    in_the_way = f"is not uncann's, but is where {out} is built: move it away"
    if not _is_plain_folder(path):
        raise ValueError(f"{path} {in_the_way}")
    with _locked(path, out):
        for entry in paths.listing(path):
            if entry.name not in (_DRAFT, _REPLACED) or not _is_plain_folder(entry):
                raise ValueError(f"{entry} {in_the_way}")
        if replacing.holds_input(path, source):
            raise ValueError(f"the input must not be in {path}, where {out} is built: move it away")
        draft, replaced = path / _DRAFT, path / _REPLACED
        if replaced.exists():
            if not out.exists():
                replaced.rename(out)
            elif draft.exists() or not paths.listing(out) or replacing.foreign_file(replaced, source):
                raise ValueError(f"a run that was killed left the earlier {out} in {replaced}: move it or delete it")
        shutil.rmtree(path)


@contextlib.contextmanager
def drafting(out: Path, source: Path) -> Iterator[Path]:
    """An empty folder that no other user can reach. It inherits from `out`'s parent what a new `out` would."""
    path = out.with_name(f".{out.name}.partial")
    paths.check_writable(out.parent)
    out.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path):
        _recover(path, out, source)
    try:
        path.mkdir(mode=0o700)
    except FileExistsError:
        raise ValueError(f"another process is writing {out}") from None
    with _locked(path, out):
        try:
            (path / _DRAFT).mkdir()
            yield path / _DRAFT
        finally:
            if not (path / _REPLACED).exists():  # or it could not go back, and waits for `_recover`
                shutil.rmtree(path, ignore_errors=True)


def _fill(draft: Path, out: Path) -> None:
    """Move the files one by one, and back if that fails."""
    names = [path.name for path in paths.listing(draft)]
    try:
        for name in names:
            (draft / name).rename(out / name)
    except BaseException:
        for name in names:
            if not (draft / name).exists():
                (out / name).rename(draft / name)
        raise


def publish(draft: Path, out: Path, *, overwrite: bool) -> None:
    """Make the draft `out`, which has passed `check_destination`.

    What `out` held is moved into the workspace, and goes with it.
    """
    if replacing.holds_working_directory(out):  # it is empty, and a rename would leave the shell in a deleted folder
        _fill(draft, out)
        return
    replaced = draft.with_name(_REPLACED)
    try:
        if overwrite and out.exists():
            out.rename(replaced)
        draft.rename(out)
    finally:
        if replaced.exists():
            replaced.rename(out if draft.exists() else draft)

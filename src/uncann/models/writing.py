"""Writing a checkpoint's folder: all of it, or nothing."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
from torch import Tensor

from uncann.models import access, replacing, workspace
from uncann.models.reading import companions
from uncann.models.shards import Shards
from uncann.obfuscation import paths

Progress: TypeAlias = Callable[[Sequence[str]], Iterable[str]]
"""Yields the names of the shards, as their turns come."""


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A context in which `kill` and a closed terminal end the process as Ctrl-C does, through its `finally` clauses."""
    in_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(out: Path, source: Path, *, overwrite: bool = False, unlocks: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which reaches the disk and then becomes `out` if the block ends without an error.

    Other processes of this user may write into it too, if they finish before the block does. An `out` that exists
    keeps its permissions. With `unlocks`, a new one is no more readable than `source`.
    """
    companions(source)  # an unreadable one is refused before the work, not after it
    target = replacing.check_destination(out, source, overwrite=overwrite)

    def check_again() -> None:
        if replacing.check_destination(out, source, overwrite=overwrite) != target:
            raise ValueError(f"{out} must stay where it is while it is written, but no longer leads to {target}")

    try:
        with _unwinding_on_signals(), workspace.drafting(target, source) as draft:
            check_again()  # a killed run's checkpoint may have come back
            if target.exists():
                access.keep(target, draft)  # for the files to inherit its group and its default ACL
            yield draft
            replacing.mark_copies(draft)
            if target.exists():
                access.keep(target, draft)
            elif unlocks:
                access.confine(draft, source)
            for path in (*draft.rglob("*"), draft):
                _flush(path)
            check_again()  # hours may have passed
            workspace.publish(draft, target, overwrite=overwrite)
            with contextlib.suppress(PermissionError):  # a folder may take files and yet not be readable
                _flush(target.parent)
    except paths.PathError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {out}: {error}") from error


def write_shard(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # as the umask or a default ACL has it, which safetensors ignores
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"} | metadata)
    except safetensors.SafetensorError as error:  # as it reports a full disk
        raise OSError(f"{path.name}: {error}") from error
    path.chmod(mode)


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def copy_files(source: Shards, folder: Path, files: Sequence[Path]) -> list[str]:
    """Copy the files' contents, since those of a download are links into a cache.

    Returns what else the source holds.
    """
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / file, folder / file)
    done = {source.index, *source.files, *(file.parts[0] for file in files)}
    return sorted(path.name for path in source.folder.iterdir() if path.name not in done and path.name[0] != ".")

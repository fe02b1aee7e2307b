"""Writing a checkpoint's folder: all of it, or nothing."""

import contextlib
import fcntl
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

from uncann.models.reading import CONFIG, INDEX
from uncann.models.shards import Shards
from uncann.obfuscation import keys

Progress: TypeAlias = Callable[[Sequence[str]], Iterable[str]]
"""Yields the names of the shards, as their turns come."""


def _check_destination(out: Path, source: Path, *, overwrite: bool) -> None:
    """`out` must be new or empty. With `overwrite` it may be a checkpoint, unless `source` or a key goes with it."""
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"the output must be a folder, but {out} is a file")
    if os.path.ismount(out.resolve()):
        raise ValueError(f"the output cannot be the mount point {out}: name a folder inside it")
    if any(path.resolve().is_relative_to(out.resolve()) for path in (source, *source.iterdir())):
        raise ValueError(f"the output must not be the input or hold it, got {out}")
    if any(out.iterdir()):
        if not overwrite:
            raise ValueError(f"{out} exists and is not empty: choose another folder, or pass --overwrite")
        if not (out / CONFIG).is_file():
            raise ValueError(f"--overwrite replaces only a checkpoint, but {out} has no {CONFIG}")
        if (store := keys.directory()).exists() and store.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"the output must not hold the key store, {store}, got {out}")


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """`kill` and a closed terminal end the process as Ctrl-C does, through its `finally` clauses."""
    in_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    """An empty hidden folder beside `out`. Its lock ends with the process, so a killed run's is taken over."""
    path = out.with_name(f".{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(exist_ok=True)
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing {out}") from None
        try:
            for leftover in path.iterdir():
                shutil.rmtree(leftover)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(lock)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(out: Path, source: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which reaches the disk and then becomes `out` if the block ends without an error.

    Other processes may write into it too, if they finish before the block does.
    """
    _check_destination(out, source, overwrite=overwrite)
    target = out.resolve()
    try:
        with _unwinding_on_signals(), _workspace(target) as workspace:
            draft, replaced = workspace / "new", workspace / "old"
            draft.mkdir()
            yield draft
            for path in (*draft.rglob("*"), draft):
                _flush(path)
            _check_destination(out, source, overwrite=overwrite)  # again, as hours may have passed
            try:
                if overwrite and target.exists():
                    target.rename(replaced)
                draft.rename(target)
            finally:
                if replaced.exists() and not target.exists():
                    replaced.rename(target)
            _flush(target.parent)
    except OSError as error:
        raise OSError(f"cannot write {out}: {error}") from error


def write_shard(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"} | metadata)
    except safetensors.SafetensorError as error:  # as it reports a full disk
        raise OSError(f"{path.name}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which made the folder's mode


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def copy_files(source: Shards, folder: Path, files: Sequence[Path]) -> list[str]:
    """Their contents, since the files of a download are links into a cache. Returns what else the source holds."""
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / file, folder / file)
    done = {INDEX, *source.files, *(file.parts[0] for file in files)}
    return sorted(path.name for path in source.folder.iterdir() if path.name not in done and path.name[0] != ".")

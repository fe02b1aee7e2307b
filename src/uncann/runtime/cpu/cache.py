"""Machine code on disk, so that a kernel is compiled once per machine.

An entry is an object file behind its SHA-256, named by the kernel and its `fingerprint`. (Numba's own cache watches one
source file per function, and so would run old code after an edit to a helper.) Entries are replaced atomically, and a
damaged one is compiled again.
"""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uncann")
    return Path(os.path.expanduser(os.environ.get("UNCANN_CACHE_DIR") or default))


def cached(name: str, key: str | None, build: Callable[[], bytes]) -> bytes:
    """The object file of the kernel `name`: from the disk if it is there under this key, or else from `build`."""
    if key is None:
        return build()
    path = directory() / f"{name}-{key[:32]}.kernel"
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    digest, code = entry[:32], entry[32:]
    if hashlib.sha256(code).digest() == digest:
        return code
    code = build()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    except OSError as error:
        advice = "each process will compile its own. Set UNCANN_CACHE_DIR to a writable folder"
        warnings.warn(f"cannot store kernels in {path.parent} ({error.strerror}), so {advice}.", stacklevel=1)
    return code

"""Builds the fast path for this torch, once, and loads it."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from uncann.runtime.cpu import cache

_SOURCE = Path(__file__).with_name("fast_path.cpp")
_TORCH = Path(torch.__file__).parent

RETRY_SECONDS = 3600
"""How long a failed build is remembered. Its cause may pass, as a full disk does."""


class Unavailable(Exception):
    """The fast path cannot be had. The message says why, in a clause."""


def _compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise Unavailable(f"CXX is no command line ({error})") from None
    if not (found := shutil.which(command[0])):
        raise Unavailable(f"there is no C++ compiler {command[0]!r} (install one, or set CXX)")
    return [found, *command[1:]]


def _compile(compiler: list[str], log: Path) -> bytes:
    """Compile the library. A failure leaves `log`, so that later processes do not wait for the same one."""
    failed = Unavailable(f"its build failed (see {log}, and delete that to try again)")
    with contextlib.suppress(OSError):
        if time.time() - log.stat().st_mtime < RETRY_SECONDS:
            raise failed
        log.unlink()
    if sys.stderr is not None and sys.stderr.isatty():
        print("uncann: building the npu's fast path, once for this version of torch", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "fast_path.so")
        options = ["-std=c++20", "-O2", "-shared", "-fPIC", "-isystem", str(_TORCH / "include"), f"-L{_TORCH / 'lib'}"]
        options += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-o", str(target)]
        command = [*compiler, *options, str(_SOURCE), "-lc10", "-ltorch_cpu"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode == 0:
            return target.read_bytes()
    if done.returncode < 0:
        raise Unavailable("its build was interrupted")
    try:
        log.write_bytes(done.stdout)
    except OSError:
        raise Unavailable(f"its build failed ({done.stdout.decode(errors='replace').strip()[-200:]!r})") from None
    raise failed


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    """A lock, so that one process builds and the others wait, unless the cache cannot be written."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def load() -> ctypes.PyDLL:
    """Load the library, and build it first if it is not cached.

    Its functions keep the GIL, so a storage that Python holds cannot go while one runs.
    """
    sources = _SOURCE.read_bytes(), _SOURCE.with_name("stamps.h").read_bytes()
    key = _digest(sources, str(torch.__version__), torch.version.git_version, os.uname().machine)

    def build() -> bytes:
        compiler = _compiler()
        return _compile(compiler, cache.directory() / f"npu-{_digest(key, compiler)}.log")

    try:
        with _alone(cache.directory() / f"npu-{key}.lock"):
            code = cache.cached("npu", key, build)
        # From memory: the cache has checked these very bytes, and its folder may forbid execution.
        file = open(os.memfd_create("uncann-npu"), "wb", closefd=False)  # noqa: SIM115 (its name must stay unique)
        file.write(code)
        file.flush()
        return ctypes.PyDLL(f"/proc/self/fd/{file.fileno()}")
    except OSError as error:
        raise Unavailable(f"it could not be built or loaded ({error})") from None

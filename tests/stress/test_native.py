"""The npu's C++ library: builds that are killed, that race, and that meet a full disk or a folder they cannot write."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ascend.test_native_build import compiler  # noqa: F401
from tests.stress.test_interrupts import members, wait_until
from tests.support import run_python
from uncann.ascend.device.native import build

# ruff: noqa: F811

WRITE = "open(sys.argv[sys.argv.index('-o') + 1], 'w').write('code')"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(build.ctypes, "PyDLL", lambda path: Path(path).read_text())
    return build.load


def test_a_failure_that_passes_is_not_remembered_for_ever(compiler, load, tmp_path):
    """A compiler that runs out of disk or memory exits like one that cannot build the source."""
    runs = compiler("sys.exit('No space left on device')")
    for _ in range(2):
        with pytest.raises(build.Unavailable, match="its build failed"):
            load()
    compiler(WRITE)
    (log,) = (tmp_path / "cache").glob("*.log")
    os.utime(log, (0, time.time() - build.RETRY_SECONDS))
    assert (load(), runs()) == ("code", 2) and not log.exists()


def test_a_cache_that_cannot_be_written_still_gives_the_library_or_the_compilers_words(compiler, load, tmp_path):
    (tmp_path / "cache").touch()
    compiler(WRITE)
    with pytest.warns(UserWarning, match="Set UNCANN_CACHE_DIR to a writable folder"):
        assert load() == "code"
    compiler("sys.exit('it broke')")
    with pytest.raises(build.Unavailable, match="it broke"):
        load()


def test_a_disk_that_fills_leaves_no_part_of_an_entry(compiler, load, tmp_path, monkeypatch):
    def write_half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    compiler(WRITE)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match="No space left"):
        assert load() == "code"
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_compiler_that_is_badly_quoted(compiler, load, monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(build.Unavailable, match="CXX"):
        load()


PROGRAM = """
import torch, torch_npu
from uncann.ascend.device import native
print(native.library is not None, (torch.ones(4).npu() * 2).sum().item())
"""


@pytest.mark.slow
def test_real_builds_that_are_interrupted_killed_and_raced_for(tmp_path):
    environment = os.environ | {"UNCANN_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "uncann", "run", sys.executable, "-c", PROGRAM]

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment | {"UNCANN_NATIVE": "1"}, start_new_session=True, **pipes)

    def is_compiling(child):
        return any(b"cc1plus" in line for line in members(child.pid).values())

    with start() as child:
        wait_until(lambda: is_compiling(child), 300)
        os.killpg(child.pid, signal.SIGINT)
        assert child.wait(60) != 0
    with start() as child:
        wait_until(lambda: is_compiling(child), 300)
        waiting = [start(), start()]
        os.killpg(child.pid, signal.SIGKILL)
    assert [each.communicate(timeout=600) for each in waiting] == [(b"True 8.0\n", b"")] * 2
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".kernel", ".lock"]


FORKS_AND_THREADS = """
import os, sys, threading, uncann
uncann.ascend.install(strict=sys.argv[1] == "strict")
import torch
sys.setswitchinterval(1e-5)
def work():
    kept = []
    for step in range(3000):
        x = torch.full((64,), float(step), device="npu")
        kept = [*kept[-9:], (x + x)[::2]]
        assert kept[-1].cpu()[0] == 2 * step
    done.append(1)
done, before = [], torch.npu.memory_allocated()
threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads]
held = [torch.ones(8, device="npu") for _ in range(10)]
while held:
    if not (child := os.fork()):
        import signal; signal.alarm(30)
        del held  # a child may free what it inherits
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    held.pop()
[thread.join() for thread in threads]
print(len(done), torch.npu.memory_allocated() - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["lenient", "strict"])
def test_forks_while_threads_make_calls(how):
    assert run_python(FORKS_AND_THREADS, how) == "4 0\n"

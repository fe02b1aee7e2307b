"""The kernel cache between real processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import uncann
from uncann.runtime.cpu import cache

# Prints how many kernels it compiled.
PROGRAM = """
import sys, torch, uncann
from uncann.runtime.cpu import entry
lower, calls = entry.lower, []
entry.lower = lambda *args: calls.append(1) or lower(*args)
print(flush=True), input()
x = torch.full((2, 8), 3.0, dtype=torch.bfloat16)
assert uncann.rms_norm(x, x[0], eps=0.0).y.equal(x)
print(len(calls))
"""


def at_once(count, prefix=(), **environment):
    """Each process's count of compilations, and its standard error. They start compiling together."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, variables = [*prefix, sys.executable, "-c", PROGRAM], os.environ | environment
    children = [subprocess.Popen(command, env=variables, text=True, **pipes) for _ in range(count)]
    assert all(child.stdout.readline() for child in children), children[0].stderr.read()
    for child in children:
        print(file=child.stdin, flush=True)
    results = [child.communicate(timeout=600) for child in children]
    assert not any(child.returncode for child in children), results
    return [(int(output), errors) for output, errors in results]


@pytest.mark.slow
@pytest.mark.ci
def test_processes_compile_at_once_and_mend_a_damaged_entry(tmp_path):
    place = {"UNCANN_CACHE_DIR": str(folder := tmp_path / "noyaux compilés" / "cache")}
    assert at_once(3, **place) == [(1, "")] * 3
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:100].ljust(entry.stat().st_size, b"\0"))  # as after a power cut
    assert at_once(2, **place) == [(1, "")] * 2
    assert at_once(1, **place) == [(0, "")] and list(folder.iterdir()) == [entry]


@pytest.mark.slow
def test_two_cpu_models_share_a_folder_and_no_code(tmp_path):
    host = {"UNCANN_CACHE_DIR": str(tmp_path)}
    other = host | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert [at_once(1, **machine)[0][0] for machine in (host, other, host, other)] == [1, 1, 0, 0]


@pytest.mark.slow
def test_a_read_only_installation_and_home(tmp_path):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root writes anywhere, unless setpriv drops that power")
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    shutil.copytree(Path(uncann.__file__).parent, tmp_path / "uncann", ignore=shutil.ignore_patterns("__pycache__"))
    place = {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path), "UNCANN_CACHE_DIR": "", "XDG_CACHE_HOME": ""}

    def read_only():
        subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
        try:
            return at_once(1, prefix, **place)[0]
        finally:
            subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)

    compiled, errors = read_only()
    assert compiled == errors.count("Set UNCANN_CACHE_DIR to a writable folder") == 1
    at_once(1, **place)  # as an image's build would
    assert read_only() == (0, "")


def test_a_tilde_that_no_shell_expanded(monkeypatch):
    monkeypatch.setenv("UNCANN_CACHE_DIR", "~/kernels")
    assert cache.directory() == Path.home() / "kernels"

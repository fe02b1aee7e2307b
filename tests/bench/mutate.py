"""Plants each bug of mutants.py in a copy of the package, one at a time, and runs its kernel's check.

    python -m tests.bench.mutate [WORD...]

With WORDs, only in the kernels whose names have one of them. The check runs as `make test` runs it, and is the one of
`uncann check`. A bug is caught if the check passes without it, and with it finds a wrong value. A crash or a failure
to compile is no catch. Exits with 1 unless every bug is caught.
"""

import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from tests.bench.mutants import COVERED

ROOT = Path(__file__).parents[2]
PASSED, CAUGHT, BROKEN = 0, 10, 11
COMPARISONS = [("uncann", "bench"), ("torch", "testing")]


class Verdict:
    """A plugin for a run of one test."""

    status = BROKEN

    def pytest_runtest_makereport(self, call):
        if call.when == "call" and call.excinfo is None:
            self.status = PASSED
        elif call.when == "call" and call.excinfo.type is AssertionError:
            raised_in = Path(call.excinfo.traceback[-1].path).parts[-3:-1]
            self.status = CAUGHT if raised_in in COMPARISONS else BROKEN


def _test(covered, folder):
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    sys.path.insert(0, str(folder))
    assert Path(importlib.import_module("uncann").__file__).is_relative_to(folder)
    test = f"{ROOT}/tests/bench/test_check.py::test_self_check[{covered.backend}-{covered.check}-torch.bfloat16]"
    pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", test], plugins=[verdict := Verdict()])
    sys.exit(verdict.status)


def status_of(covered, folder, source):
    """With this as the source of the kernel's module."""
    path = folder / "uncann" / covered.file
    path.write_text(source, encoding="utf-8")
    Path(cache_from_source(path)).unlink(missing_ok=True)  # it is judged by the source's size, and time in seconds
    process = multiprocessing.get_context("fork").Process(target=_test, args=(covered, folder))
    process.start()
    process.join(600)
    process.kill()
    process.join()
    return process.exitcode


def main(words):
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # as in conftest.py, which loads too late here
    importlib.import_module("torch"), importlib.import_module("numba")  # once, for all the forks
    chosen = [covered for covered in COVERED if not words or any(word in covered.kernel for word in words)]
    sound, caught = set(), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "src" / "uncann", folder / "uncann")
        for covered in chosen:
            path, check = folder / "uncann" / covered.file, (covered.backend, covered.check)
            source = path.read_text(encoding="utf-8")
            if check not in sound and status_of(covered, folder, source) != PASSED:
                sys.exit(f"{(folder / 'log').read_text()}\nThe check {check} does not pass without a bug")
            sound.add(check)
            for right, wrong in covered.bugs.items():
                status = status_of(covered, folder, source.replace(right, wrong))
                outcome = {CAUGHT: "caught", PASSED: "SURVIVED"}.get(status, "BROKE")
                print(f"{outcome:9}{covered.kernel}: {right!r} -> {wrong!r}", flush=True)
                if outcome == "BROKE":
                    print((folder / "log").read_text(), flush=True)
                caught += status == CAUGHT
            path.write_text(source, encoding="utf-8")
            Path(cache_from_source(path)).unlink(missing_ok=True)
    planted = sum(len(covered.bugs) for covered in chosen)
    print(f"{caught} of {planted} bugs caught, in {len(chosen)} kernels")
    return int(not 0 < caught == planted)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

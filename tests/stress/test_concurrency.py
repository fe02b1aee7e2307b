"""Python threads, forks and DataLoader workers. The programs that fork run in a process of their own."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.stress.subjects import SUBJECTS, Size, gradients
from tests.support import run_python
from uncann.bench.compare import assert_same_bits
from uncann.runtime import operator
from uncann.runtime.cpu import cache, entry
from uncann.runtime.cpu.kernel import Kernel

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.fixture
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_threads_share_every_operator_while_their_counts_change(rounds, set_threads, switching_often, monkeypatch):
    monkeypatch.setattr(operator, "_MAX_PREPARED_CALLS", 1)  # so that calls are dropped while others run them
    calls = [subject.at(Size((tokens,), 1090)) for subject in SUBJECTS for tokens in (67, 3)[:rounds]]
    expected = [(function(*tensors), gradients(function, tensors)) for function, tensors in calls]

    def work(task):
        number, index = task
        torch.set_num_threads(1 + number % 3)
        function, tensors = calls[index]
        assert_same_bits((function(*tensors), gradients(function, tensors)), expected[index])

    order = [index for _ in range(rounds) for index in range(len(calls)) for _ in range(2)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, enumerate(order)))


def test_threads_that_want_one_kernel_load_it_once(monkeypatch):
    loads, together = itertools.count(), threading.Barrier(8)
    monkeypatch.setattr(cache, "cached", lambda *_: time.sleep(0.02))
    monkeypatch.setattr(entry, "link", lambda _: next(loads))
    kernel = Kernel(lambda start, stop: None)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (together.wait(), kernel.prepare(1)), range(8)))
    assert next(loads) == 1


IN_A_CHILD = """
import os, signal, threading, time, torch
torch.set_num_threads(2)
x = torch.randn(200, 4096).bfloat16()
def status_of_a_child():
    if not (child := os.fork()):
        signal.alarm(60)
        import uncann
        os._exit(uncann.mx_quantize(x).scales.shape != (200, 128))
    return os.waitpid(child, 0)[1]
"""


@forks
@pytest.mark.slow
def test_a_child_may_be_the_first_to_import_uncann():
    """Its parent has used OpenMP, whose threads are gone."""
    assert run_python(IN_A_CHILD + "print(status_of_a_child())") == "0\n"


@forks
@pytest.mark.slow
def test_a_fork_while_another_thread_compiles():
    code = """
import uncann
from uncann.runtime.cpu import cache
cached, compiling = cache.cached, threading.Event()
cache.cached = lambda *args: compiling.set() or time.sleep(1) or cached(*args)
threading.Thread(target=uncann.mx_quantize, args=[x]).start()
compiling.wait()
print(status_of_a_child())
"""
    assert run_python(IN_A_CHILD + code) == "0\n"


WORKERS = """
import sys, torch
from tests.stress.subjects import SUBJECTS, Size
from uncann.bench.compare import assert_same_bits

class Results:
    def __len__(self):
        return len(SUBJECTS)
    def __getitem__(self, index):
        function, tensors = SUBJECTS[index].at(Size((67,), 1090, fmt="e2m1"))
        return function(*tensors)

if __name__ == "__main__":
    torch.set_num_threads(2)
    settings = {"batch_size": None, "num_workers": 2, "multiprocessing_context": sys.argv[1], "timeout": 500}
    before = list(torch.utils.data.DataLoader(Results(), **settings))  # any kernel is loaded
    expected = [Results()[index] for index in range(len(SUBJECTS))]
    assert_same_bits([before, list(torch.utils.data.DataLoader(Results(), **settings))], [expected] * 2)
"""


@forks
@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers(method, tmp_path, pytestconfig):
    (script := tmp_path / "workers.py").write_text(WORKERS)
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    run_python(code, script, method, PYTHONPATH=str(pytestconfig.rootpath))

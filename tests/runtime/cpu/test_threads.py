import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import uncann
from tests.support import run_python
from uncann.bench.compare import assert_same_bits
from uncann.mx import reference
from uncann.runtime.cpu import threads

X = torch.randn(200, 4096).bfloat16()


def test_the_pool_stands_in_for_openmp(monkeypatch, set_threads):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    threads._pool.cache_clear()
    set_threads(3)
    assert_same_bits(uncann.mx_quantize(X), reference.mx_quantize(X, "e4m3", "floor", "rint", -1))
    assert threads._pool.cache_info().currsize == 1


def test_calls_from_many_python_threads():
    expected = [uncann.mx_quantize(X[first:]) for first in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda call: uncann.mx_quantize(X[call % 4 :]), range(40))), expected * 10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")
def test_kernels_use_pytorchs_threads_and_survive_a_fork():
    code = """
import os, signal, torch, uncann
torch.set_num_threads(2)
x = torch.randn(200, 4096).bfloat16()
uncann.mx_quantize(x[:1])
before = len(os.listdir("/proc/self/task"))
expected = uncann.mx_quantize(x).scales.tolist()
print(len(os.listdir("/proc/self/task")) - before, flush=True)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(uncann.mx_quantize(x).scales.tolist() != expected)
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code).split() == ["0", "0"]

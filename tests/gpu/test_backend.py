"""Choosing Triton, its launch settings, and the parts of the GPU tests and benchmark that need no GPU."""

import importlib.util
import itertools
from types import SimpleNamespace

import pytest
import torch

import uncann
from tests.gpu.mirror import mirrored
from tests.support import Guarded, run_python
from uncann.bench import timing
from uncann.bench.compare import assert_same_bits
from uncann.mx.gpu.norm import SETTINGS, norm_tiling
from uncann.runtime.backends import choose_backend
from uncann.runtime.gpu.launch import Streaming
from uncann.runtime.operator import Operator

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), "triton"), ((8, 0), "triton"), ((7, 5), "reference")])
def test_cuda_tensors_get_triton_where_it_runs(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_backend(None, CUDA) == expected


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install triton"):
        choose_backend(None, CUDA)
    assert choose_backend("reference", CUDA) == "reference"


def test_cpu_tensors_need_the_interpreter():
    code = """
import pytest, torch, uncann
pytest.raises(ValueError, uncann.mx_quantize, torch.ones(32)).match("CPU tensors and TRITON_INTERPRET=1")
"""
    run_python(code, UNCANN_BACKEND="triton", TRITON_INTERPRET="0")


@pytest.mark.slow
@pytest.mark.ci
def test_the_interpreter_runs_without_the_tests_help_and_without_numba():
    code = """
import sys, torch, uncann
assert uncann.mx_quantize(torch.tensor([500.0, 17])).dequantize().tolist() == [448, 16]
assert "uncann.mx.gpu.quantize" in sys.modules and "numba" not in sys.modules
"""
    run_python(code, UNCANN_BACKEND="triton", TRITON_INTERPRET="1")


@pytest.mark.parametrize("width", [1, 33, 576, 4096, 7168, 8193, 16384, 16385, 10**6])
def test_no_two_threads_share_an_element(width):
    """Or, in place, one could write it before the other had read it."""
    for tiling in (norm_tiling(SETTINGS.candidates[0], 1, width, 90), Streaming(1024).tiling(1, width, 90)):
        assert 8 <= tiling.rows * tiling.columns // (32 * tiling.warps) <= 32


def test_the_mirror_keeps_layouts_aliases_and_stray_writes(monkeypatch):
    x, residual, gamma = torch.randn(3, 8), torch.randn(3, 8), torch.ones(8)
    expected, guard = uncann.add_rms_norm(x, residual, gamma), Guarded(0x5A, gap=3)
    monkeypatch.setattr(Operator, "_run", mirrored("cpu"))
    out = (guard.like(x), residual, guard.like(expected.rstd))
    assert_same_bits(uncann.add_rms_norm(x, residual, gamma, out=out), expected)
    guard.assert_untouched()
    with pytest.raises(ValueError, match="must not overlap x"):
        uncann.rms_norm(x, gamma, out=(x, out[2]))
    monkeypatch.setattr("tests.gpu.mirror._RUN", lambda _, tensors, options, out: out[0].untyped_storage().fill_(1))
    uncann.rms_norm(x, gamma, out=(out[0], out[2]))
    with pytest.raises(AssertionError):
        guard.assert_untouched()


def test_a_gpu_sample_is_the_time_between_events_around_a_call(monkeypatch):
    clock, log = itertools.count(step=3.0), []

    def event(enable_timing):
        self = SimpleNamespace(synchronize=lambda: log.append("wait"), elapsed_time=lambda stop: stop.at - self.at)
        self.record = lambda: (log.append("event"), setattr(self, "at", next(clock)))
        return self

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 1)
    monkeypatch.setattr(torch.Tensor, "sum", lambda _: log.append("flush"))
    assert timing.cuda_sampler(torch.device("cpu"))(lambda: log.append("call")) == 0.003
    assert log == ["flush", "event", "call", "event"] * 10 + ["wait"]


def test_wall_time_runs_from_an_idle_gpu_to_an_idle_gpu(monkeypatch):
    log = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("wait"))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(log)))
    assert timing.cuda_wall_sampler(CUDA)(lambda: log.append("call")) == 1.01
    assert log == ["wait", *["call"] * 100, "wait"]

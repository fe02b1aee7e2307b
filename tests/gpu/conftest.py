import os
import time

import pytest
import torch

from tests.gpu import interpreter
from uncann.bench import machine, timing


class HostEvent:
    """Stands in for a CUDA event. The interpreter has finished when a launch returns."""

    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def record(self):
        self.at = time.perf_counter()

    def elapsed_time(self, stop):
        return 1e3 * (stop.at - self.at)


@pytest.fixture
def device(monkeypatch):
    """The GPU. In a rehearsal it is the CPU, with the interpreter, and the benchmark takes it for a GPU."""
    if not os.environ.get("UNCANN_TEST_REHEARSAL"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.device("cuda", 0)
    monkeypatch.setenv("UNCANN_BACKEND", "triton")
    interpreter.speed_up(monkeypatch)
    monkeypatch.setattr(machine, "is_gpu", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    for name in ("_FLUSH_BYTES", "_CALLS_ON_A_GPU", "_CALLS_IN_A_LOOP"):
        monkeypatch.setattr(timing, name, 1)
    return torch.device("cpu")

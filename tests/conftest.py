import os
import zlib
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("UNCANN_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "kernels"))
# pytest's workers share the cores, so idle OpenMP threads must not spin. It is read as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_from_name(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=["reference", "cpu"])
def backend(request, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

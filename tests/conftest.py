import contextlib
import os
import re
import zlib
from pathlib import Path

import hypothesis
import pytest

from tests.gpu import interpreter

os.environ.setdefault("UNCANN_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "kernels"))
# pytest's workers share the cores, so idle OpenMP threads must not spin. It is read as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

INTERPRETED = not torch.cuda.is_available()
os.environ["TRITON_INTERPRET"] = str(int(INTERPRETED))  # read as Triton loads
os.environ.setdefault("TRITON_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "triton"))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.differing_executors],
)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("seeded"), max_examples=3000)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_from_name(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def found(monkeypatch):
    """A function that gives the names of the rules that have fired in this test since it was last called."""
    from uncann.ascend.findings import log

    monkeypatch.setattr(log, "_entries", {})
    monkeypatch.setattr(log, "_warned", set())
    return lambda: sorted({entry["rule"] for entry in log.take()})


TRITON = pytest.param("triton", marks=pytest.mark.triton)


def _use(name, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", name)
    if name == "triton" and INTERPRETED:
        interpreter.speed_up(monkeypatch)
    elif name == "triton":
        from tests.gpu.mirror import mirrored

        monkeypatch.setattr("uncann.runtime.operator.Operator._run", mirrored("cuda"))
    with interpreter.tiles() if name == "triton" else contextlib.nullcontext():
        yield name


@pytest.fixture(params=["reference", "cpu", TRITON])
def backend(request, monkeypatch):
    """Triton runs on a GPU where there is one, and is otherwise interpreted."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=["cpu", TRITON])
def kernels(request, monkeypatch):
    """`backend`, for tests against the reference."""
    yield from _use(request.param, monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        mark = item.get_closest_marker("slow_if_interpreted")
        if mark and item.get_closest_marker("triton") and not re.search(mark.kwargs.get("but", "^$"), item.name):
            item.add_marker(pytest.mark.slow if INTERPRETED else pytest.mark.thorough)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

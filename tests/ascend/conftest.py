from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path, config):
    """The device cannot be removed from a process, so its tests have a run of their own: `make test-npu`."""
    return (collection_path == Path(__file__).parent / "on_npu" and not config.getoption("--ascend", False)) or None


@pytest.fixture(params=["cpu", "reference"])
def attention_route(request, monkeypatch):
    """The CPU's kernel, and the plain PyTorch that a GPU runs, in tiles so small that a few tokens fill several."""
    monkeypatch.setenv("UNCANN_BACKEND", request.param)
    monkeypatch.setattr("uncann.ascend.operators.attention_tiles._ROWS", 4)
    monkeypatch.setattr("uncann.ascend.operators.attention_tiles._CPU_SCORES", 64)

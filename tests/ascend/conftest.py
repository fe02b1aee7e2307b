from pathlib import Path


def pytest_ignore_collect(collection_path, config):
    """The device cannot be removed from a process, so test_opting_in.py runs its tests in another."""
    return (collection_path == Path(__file__).parent / "on_npu" and not config.getoption("--ascend", False)) or None

import shutil
from pathlib import Path

import pytest

import uncann
from tests.support import run_python
from uncann.runtime.cpu import cache

COUNT_COMPILATIONS = """
import torch, uncann
from uncann.runtime.cpu import entry
lower, calls = entry.lower, []
entry.lower = lambda *args: calls.append(1) or lower(*args)
for rows in (1, 2):
    assert uncann.rms_norm(torch.ones(rows, 8), torch.ones(8), eps=0.0).y.sum() == 8 * rows
print(len(calls))
"""


@pytest.mark.slow
def test_a_kernel_compiles_once_until_any_kernel_source_changes(tmp_path):
    package = shutil.copytree(Path(uncann.__file__).parent, tmp_path / "src" / "uncann")
    environment = {"UNCANN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(package.parent)}
    assert [int(run_python(COUNT_COMPILATIONS, **environment)) for _ in range(2)] == [1, 0]
    assert len(list((tmp_path / "cache").iterdir())) == 1
    with (package / "runtime" / "cpu" / "floats.py").open("a") as helper:
        helper.write("# edited\n")
    assert int(run_python(COUNT_COMPILATIONS, **environment)) == 1


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path))
    cache.cached("kernel", "variant", lambda: b"first")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("kernel", "variant", lambda: b"second") == b"second"
    assert cache.cached("kernel", "variant", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="UNCANN_CACHE_DIR"):
        assert cache.cached("kernel", "variant", lambda: b"code") == b"code"

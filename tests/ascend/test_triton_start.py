"""How Triton meets the device in a new process, where TRITON_INTERPRET is not set."""

import subprocess
import sys
import types

import pytest

PROGRAM = """
import triton, triton.language as tl
import triton.language.extra.cann.extension as al
import torch

@triton.jit
def second(x, n: tl.constexpr):
    tl.store(x, al.get_element(tl.load(x + tl.arange(0, n)), (1,)) * 3)

assert triton.runtime.driver.active.utils.get_device_properties(0)["num_aicore"] and not torch.npu.is_initialized()
x = torch.arange(3, dtype=torch.bfloat16, device="npu") + 2
second[(1,)](x, 3)
second.warmup(torch.bfloat16, 3, grid=(1,))[(1, 1, 1)](y := x + 1, 3)
assert (x.tolist(), y.tolist()) == ([9, 3, 4], [12, 4, 5])
assert [name for name, backend in triton.backends.backends.items() if backend.driver.is_active()] == ["ascend"]
"""


@pytest.mark.slow
@pytest.mark.ci
def test_the_dialect_may_be_imported_before_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, "-m", "uncann", "run", sys.executable, program], check=True)


def test_without_triton_the_error_names_the_extra(monkeypatch):
    from uncann.ascend import missing

    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(sys, "meta_path", [missing.ModuleFinder])
    with pytest.raises(ModuleNotFoundError, match=r"uncann\[triton\]"):
        import triton  # noqa: F401


def test_another_release_of_triton_is_left_alone(monkeypatch):
    from uncann.ascend import triton

    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.2.0"))
    with pytest.warns(UserWarning, match=r"need Triton 3\.6 to 3\.8.* got 3\.2\.0"):
        triton.install()

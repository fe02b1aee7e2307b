import json
import os
import platform

import numba
import pytest
import torch

import uncann
from uncann.bench import check, machine
from uncann.mx import reference


def test_check_reports_a_kernel_that_differs(run, monkeypatch):
    few = [item for item in check.checks() if item.dtype == torch.float32][4:6]
    monkeypatch.setattr(check, "checks", lambda: few)
    status, output, _ = run("check")
    assert status == 0 and "2 passed, 0 failed" in output

    right = reference.rms_norm
    monkeypatch.setattr(reference, "rms_norm", lambda x, gamma, eps: right(x, gamma, 2 * eps))
    status, output, _ = run("check", "--json")
    report = json.loads(output)
    assert status == 1 and not report["passed"]
    assert [bool(item["failure"]) for item in report["checks"]] == [False, True]


def test_a_kernel_that_does_not_compile_leaves_a_whole_report(run, monkeypatch):
    def fail(dtype, on):
        raise RuntimeError("cannot\nselect")

    few = [check.Check("first", torch.float32, fail), check.Check("second", torch.float32, lambda dtype, on: None)]
    monkeypatch.setattr(check, "checks", lambda: few)
    monkeypatch.setenv("UNCANN_BACKEND", "cpu")
    status, output, _ = run("check", "--device", "cpu")
    assert status == 1
    facts = [f"{package.__name__} {package.__version__}" for package in (uncann, torch, numba)]
    facts += [platform.platform(), platform.python_version(), os.environ["UNCANN_CACHE_DIR"], "UNCANN_BACKEND=cpu"]
    assert [fact for fact in [*facts, "RuntimeError: cannot select", "1 passed, 1 failed"] if fact not in output] == []


def test_a_gpu_is_spared_the_checks_of_kernels_that_only_the_cpu_has(run, monkeypatch):
    devices = [torch.device("cpu"), torch.device("cuda", 0)]
    description = machine.describe(devices[0])
    monkeypatch.setattr(machine, "devices", lambda: devices)
    monkeypatch.setattr(machine, "describe", lambda device: description)
    monkeypatch.setattr(check.Check, "run", lambda self, device: None)
    status, output, _ = run("check", "--json")
    results = json.loads(output)["checks"]
    assert status == 0 and {tuple(item) for item in results} == {("device", "operator", "dtype", "failure")}
    on_cpu, on_gpu = ({item["operator"] for item in results if item["device"] == str(where)} for where in devices)
    assert {"npu_swiglu", "npu_fusion_attention", "obfuscation_calculate", "mx_linear"} <= on_cpu
    assert on_gpu == {
        name for name in on_cpu if not name.startswith(("npu_", "obfuscation_", "decoding", "mx_linear's"))
    }


@pytest.mark.parametrize("command", [[], ["key"], ["run"]])
def test_help_has_a_short_flag(run, command):
    status, output, _ = run(*command, "-h")
    assert status == 0 and output.startswith("Usage: uncann")


def test_version(run):
    assert run("--version") == (0, f"uncann {uncann.__version__}\n", "")

"""The Triton kernels compile, and into the right kind of code. This needs no GPU."""

import json
from pathlib import Path

import pytest

from tests.support import run_python

SOURCE = Path(__file__).parents[2] / "src" / "uncann"
ARCHITECTURES = [80, 90, 100]
# These take a few floats a token, and no row.
NOT_STREAMING = {
    "mhc.gpu.coefficients._coefficients",
    "mhc.gpu.pre_backward._gates_backward",
    "mhc.gpu.sinkhorn._sinkhorn",
}
# Besides their rows, these load a block's scale, a row's rstd or a token's coefficients.
NARROW_LOADS = {
    "mx.gpu.quantize._dequantize": {"8"},
    "mx.gpu.norm_backward._backward": {"32"},
    "mhc.gpu.sweep._sweep": {"32"},
    "mhc.gpu.post._post": {"32"},
    "mhc.gpu.post._backward": {"32"},
    "mhc.gpu.projection_backward._backward": {"32", "64"},
}
# The contract rounds every product in these.
UNFUSED = {"mx.gpu.norm._norm", "mx.gpu.quantize._quantize", "mhc.gpu.post._post"}
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # for sm_80, that of sm_86, which gets the same settings


def compiled(architecture, *selections, **environment):
    code = "import sys; from tests.gpu import offline; offline.main(*sys.argv[1:], '--json')"
    found = json.loads(run_python(code, architecture, ",".join(selections), TRITON_INTERPRET="0", **environment))
    for kernel in (kernel for kernels in found.values() for kernel in kernels):
        assert kernel["shared"] <= SHARED_MEMORY[architecture] and not kernel["inexact"], kernel
        assert not (kernel["name"] in UNFUSED and kernel["fused"]), kernel
        assert not (environment and kernel["conversions"]), kernel
    return found


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [pytest.param(90, marks=pytest.mark.ci), 80, 100])
def test_the_benchmarks_kernels_compile_and_none_spills(architecture):
    for kernel in compiled(architecture, "benchmark")["benchmark"]:
        assert not kernel["spills"], kernel
        if kernel["name"] not in NOT_STREAMING:
            assert set(kernel["loads"]) - NARROW_LOADS.get(kernel["name"], set()) == {"128"}, kernel


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture):
    found = compiled(architecture, "benchmark", "linear", "rotating", "other_kernels")
    # Whatever launches a kernel has been seen to.
    launchers = [path for path in SOURCE.glob("m*/gpu/*.py") if "launch(" in path.read_text(encoding="utf-8")]
    modules = {kernel["name"].rpartition(".")[0] for kernels in found.values() for kernel in kernels}
    assert modules == {".".join(path.relative_to(SOURCE).with_suffix("").parts) for path in launchers}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_rotation_stays_in_registers(architecture):
    for kernel in compiled(architecture, "rotating")["rotating"]:
        assert not kernel["spills"] and set(kernel["loads"]) == {"128"}, kernel
        assert not (kernel["name"] == "mx.gpu.rotate._rotate" and kernel["shared"]), kernel


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_mx_linear_spills_nothing(architecture):
    assert not any(kernel["spills"] for kernel in compiled(architecture, "linear")["linear"])


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "count"), [(80, 1), (90, 2)])
def test_native_conversions_are_taken_only_where_they_round_once(architecture, count):
    (kernel,) = compiled(architecture, "fused")["fused"]
    assert len({"bf16" in conversion for conversion in kernel["conversions"]}) == count
    assert compiled(architecture, "fused", UNCANN_NATIVE_CONVERSIONS="0")["fused"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("selection", ["other_paths", "every_mx_shape", "every_mhc_shape"])
def test_other_shapes_and_dtypes_compile(architecture, selection):
    assert compiled(architecture, selection)[selection]

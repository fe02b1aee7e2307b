"""The Triton kernels compile, and into the right kind of code. This needs no GPU."""

import json
from pathlib import Path

import pytest

from tests.support import run_python

SOURCE = Path(__file__).parents[2] / "src" / "uncann"
ARCHITECTURES = [80, 90, 100]
# These take a few floats a token, and no row.
NOT_STREAMING = {"mhc.gpu.pre._coefficients", "mhc.gpu.pre_backward._gates_backward", "mhc.gpu.sinkhorn._sinkhorn"}
# The contract rounds every product in these.
UNFUSED = {"mx.gpu.norm._norm", "mx.gpu.quantize._quantize", "mhc.gpu.post._post", "mhc.gpu.pre._collapse"}
SHARED_MEMORY = 99 << 10  # the least of any supported GPU


def compiled(architecture, *selections, **environment):
    code = "import sys; from tests.gpu import offline; offline.main(*sys.argv[1:])"
    found = json.loads(run_python(code, architecture, ",".join(selections), TRITON_INTERPRET="0", **environment))
    for kernel in (kernel for kernels in found.values() for kernel in kernels):
        assert kernel["shared"] <= SHARED_MEMORY and not kernel["inexact"], kernel
        assert not (kernel["name"] in UNFUSED and kernel["fused"]), kernel
        assert environment or not kernel["conversions"], kernel
    return found


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_and_none_spills(architecture):
    found = compiled(architecture, "benchmark", "other_paths")
    for kernel in found["benchmark"]:
        assert not kernel["spills"], kernel
        if kernel["name"] not in NOT_STREAMING:  # only a token's coefficients and a block's scale come singly
            singly = (
                {"8"}
                if "dequantize" in kernel["name"]
                else set()
                if kernel["name"] in UNFUSED and "mx" in kernel["name"]
                else {"32"}
            )
            assert "128" in kernel["loads"] and set(kernel["loads"]) <= {"128", *singly}, kernel

    # Whatever launches a kernel has been seen to.
    launchers = [path for path in SOURCE.glob("m*/gpu/*.py") if " launch(" in path.read_text(encoding="utf-8")]
    modules = {kernel["name"].rpartition(".")[0] for kernels in found.values() for kernel in kernels}
    assert modules == {".".join(path.relative_to(SOURCE).with_suffix("").parts) for path in launchers}


@pytest.mark.parametrize(("architecture", "count"), [(80, 1), (90, 2)])
def test_native_conversions_are_taken_only_where_they_round_once(architecture, count):
    (kernel,) = compiled(architecture, "fused", UNCANN_NATIVE_CONVERSIONS="1")["fused"]
    assert len({"bf16" in conversion for conversion in kernel["conversions"]}) == count


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("selection", ["every_mx_shape", "every_mhc_shape"])
def test_other_shapes_and_dtypes_compile(architecture, selection):
    assert compiled(architecture, selection)[selection]

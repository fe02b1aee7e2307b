"""Instruction sets other than the host's."""

import platform
from pathlib import Path

import pytest

from tests.support import run_python

TESTS = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "selection", [["mx/test_kernels.py", "self_check or rstd"], ["runtime/cpu/test_layer.py", "conversions or exp"]]
)
def test_a_generic_cpu_gives_the_same_bytes(selection):
    code = """
import sys, pytest
from uncann.runtime.cpu import target
assert target.CPU == "generic" and not target.FEATURES
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1], "-k", sys.argv[2]]))
"""
    output = run_python(code, TESTS / selection[0], selection[1], NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert " passed" in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("haswell", "+avx2,+f16c,+fma", "ymm"), ("skylake-avx512", "+avx2,+f16c,+fma,+avx512f,+avx512bw", "zmm")],
)
def test_the_fused_kernel_fills_the_widest_registers(cpu, features, register):
    code = """
import sys, torch, uncann
from uncann.runtime.cpu.kernel import Kernel
Kernel.prepare = lambda self, items, *arguments: sys.exit(print(self.assembly(*arguments)))
x = torch.ones(2, 64, dtype=torch.bfloat16)
uncann.add_rms_norm_mx_quant(x, x, x[0])
"""
    lines = run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).splitlines()
    for instruction in ("vmulps", "vpsubusw", "vmovnt"):
        assert any(instruction in line and register in line for line in lines), instruction

"""The kernels' values once they are compiled, with the PTX run in NumPy. This needs no GPU."""

import numpy as np
import pytest

from tests.gpu.ptx import Machine
from tests.support import run_python

CONVERSIONS, LINEAR = "tests/mx/test_conversions.py", "tests/mx/test_linear.py"
CANDIDATES, SELF_CHECK = "tests/gpu/test_candidates.py", "tests/bench/test_check.py"


def emulate(architecture, words, *files, **environment):
    """pytest fails if it selects nothing."""
    arguments = [
        "-q",
        "-p",
        "tests.gpu.emulated",
        f"--architecture={architecture}",
        "-m",
        "triton",
        "-k",
        words,
        *files,
    ]
    run_python("import sys, pytest; sys.exit(pytest.main())", *arguments, CUDA_VISIBLE_DEVICES="", **environment)


@pytest.mark.slow
@pytest.mark.ci
def test_the_inline_ptx_and_the_long_sum():
    emulate(90, "wrong_casts or truncate or 5x576-e2m1", CONVERSIONS, LINEAR, CANDIDATES)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("words", ["mx_linear", "norm", "round_trip or mx_rotate or swiglu", "mhc"])
def test_every_candidate(architecture, words):
    emulate(architecture, words, CANDIDATES)


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["mx_quantize", "dequantize", "mx_linear"])
def test_every_code_and_mode(operator):
    emulate(90, f"{operator} and bfloat16", SELF_CHECK)


@pytest.mark.slow
def test_misaligned_operands():
    emulate(90, "misaligned or tails_strides", LINEAR)


@pytest.mark.slow
def test_the_integer_build():
    emulate(90, "5x576-e2m1 or mx_linear-e4m3", CANDIDATES, UNCANN_NATIVE_CONVERSIONS="0")


@pytest.mark.parametrize(
    ("offset", "error"), [(0, None), (2, "misaligned access to 4 bytes"), (4, "thread 31 accesses memory outside")]
)
def test_the_emulator_guards_memory(offset, error):
    ptx = f""".entry k() {{
        ld.param.b64 %rd1, [k_param_0]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1;
        st.global.b32 [%rd2+{offset}], %r1; ret;
    }}"""
    words = np.zeros(32, "u4")
    machine = Machine(1, 32, 0, [4096], {4096: words.view("u1")})
    if error:
        with pytest.raises(AssertionError, match=error):
            machine.run(ptx)
    else:
        machine.run(ptx)
        assert words.tolist() == list(range(32))

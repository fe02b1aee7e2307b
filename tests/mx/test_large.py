"""Offsets past 2^31, and the memory that a call takes."""

import sys

import pytest
import torch

import uncann
from tests.support import OPS, map_tensors, run_python
from uncann.bench.compare import assert_same_bits


def spread(tensor):
    """Its rows, 2^30 elements apart: the stride fits 32 bits, but the last offset does not. Only they take memory."""
    return torch.empty_strided(tensor.shape, (2**30, 1), dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("op", OPS, ids=str)
def test_rows_at_a_huge_stride(op, kernels):
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("the mirror would copy the gaps; tests/gpu has this on CUDA tensors")
    tensors = op.arguments((3, 96))
    expected = op(*tensors)
    out = map_tensors(lambda t: spread(t.view(torch.uint8).bitwise_not().view(t.dtype)), expected)
    assert_same_bits(op(*[spread(t) if t.ndim == 2 else t for t in tensors], out=out), expected)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=str)
def test_more_than_2_to_the_31_elements(op):
    rows, width = 2**31 // 7168 + 5, 7168
    x = torch.randn(1009, width).bfloat16().repeat(rows // 1009 + 1, 1)[:rows]
    tensors = [x] * op.activations + op.arguments((1, width))[op.activations :]
    result = op(*tensors)
    picked = [0, rows // 2, rows - 6, rows - 5, rows - 1]
    alone = op(*[t[picked] if t.ndim == 2 else t for t in tensors])
    assert_same_bits(map_tensors(lambda t: t[picked], result), alone)
    if op.name == "mx_quantize":
        assert_same_bits(result.dequantize(x.dtype)[picked], alone.dequantize(x.dtype))
        across, last = uncann.mx_quantize(x, axis=0), uncann.mx_quantize(x[rows // 32 * 32 :], axis=0)
        assert_same_bits(across.dequantize(x.dtype)[rows // 32 * 32 :], last.dequantize(x.dtype))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("view", ["x", "x.T"])
@pytest.mark.slow
def test_a_call_makes_no_full_size_temporary(view):
    growth = run_python(f"""
import re, torch, uncann
def peak():
    return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024
x, gamma = torch.ones(8192, 8192, dtype=torch.bfloat16), torch.ones(8192)
uncann.add_rms_norm_mx_quant(({view})[:2], x[:2], gamma)
ballast = torch.ones_like(x)  # lifts the peak clear of the compiler's
before = peak()
y, residual, rstd = uncann.add_rms_norm_mx_quant({view}, x, gamma)
print(peak() - before - y.codes.nbytes - y.scales.nbytes - residual.nbytes)
""")
    assert abs(int(growth)) < 16 << 20  # x has 128 MiB

"""The vector layer, through small kernels of its own."""

import numpy as np
import pytest
import torch

from tests.support import DTYPES
from uncann.bench import inputs
from uncann.bench.compare import assert_same_bits
from uncann.runtime.cpu.blocks import blockwise
from uncann.runtime.cpu.elementary import exp
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.lanes import reduce_sum
from uncann.runtime.cpu.pointer import load, seek
from uncann.runtime.cpu.vector import muladd, splat


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_CACHE_DIR", str(tmp_path))  # the cache's key does not cover this file


@blockwise
def _copy_block(at, x, y):
    y[at] = x[at]


@Kernel
def _convert(start, stop, x, y, width):
    _copy_block(width, x, y)


@blockwise
def _exp_block(at, x, y):
    y[at] = exp(x[at])


@Kernel
def _exp(start, stop, x, y, width):
    _exp_block(width, x, y)


@Kernel
def _matvec(start, stop, matrix, vector, y, width):
    for row in range(start, stop):
        total = splat(0.0, np.float32, 8)
        for column in range(0, width, 8):
            count = width - column
            total = muladd(load(seek(matrix, row, 0), column, count, 8), load(vector, column, count, 8), total)
        y[row] = reduce_sum(total)


@Kernel
def _raises(start, stop, x):
    print(x[0])


def apply(kernel, x, dtype):
    y = torch.empty_like(x, dtype=dtype)
    kernel.prepare(1, x, y, len(x))(x, y)
    return y


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_conversions_are_pytorchs(source, target):
    x = inputs.every_pattern(source)
    if source == torch.float32:  # add every tie of both 16-bit dtypes, and its neighbours
        ties = [
            inputs.every_pattern(d).float().view(torch.int32) + half
            for d, half in zip(DTYPES, (2**15, 2**12), strict=False)
        ]
        small = (torch.arange(2048) * 2.0**-25).view(torch.int32)
        x = torch.cat([x, *((tie + step).view(source) for tie in (*ties, small) for step in (-1, 0, 1))])
        x = torch.where(x.isnan(), (x.view(torch.int32) | 0x400000).view(source), x)  # quiet, as from arithmetic
    assert_same_bits(apply(_convert, x, target), x.to(target))


def test_exp_is_within_one_and_a_half_ulp():
    x = torch.cat([torch.linspace(-86.9, 88.72, 2_000_003), torch.randn(1_000_000)])
    exact = x.double().exp()
    ulp = 2.0 ** (exact.log2().floor() - 23)
    assert ((apply(_exp, x, torch.float32) - exact).abs() / ulp).max() <= 1.5
    ends = apply(_exp, torch.tensor([-torch.inf, -88, 0, 88.73, torch.inf, torch.nan]), torch.float32)
    assert_same_bits(ends, torch.tensor([0, 0, 1, torch.inf, torch.inf, torch.nan]))


def test_accumulators_of_any_width():
    matrix, vector, y = torch.randint(9, (50, 101)).float(), torch.randint(9, (101,)).float(), torch.empty(50)
    _matvec.prepare(50, matrix, vector, y, 101)(matrix, vector, y)
    assert torch.equal(y, matrix @ vector)


def test_a_kernel_that_needs_python_is_refused():
    with pytest.raises(RuntimeError, match="may neither raise nor call into Python"):
        _raises.prepare(1, torch.ones(1))

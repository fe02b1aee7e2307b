"""Triton kernels on npu tensors, at the largest grids and blocks, and from several threads."""

import concurrent.futures
import time
import tracemalloc

import pytest
import torch
import triton
import triton.language as tl

from uncann.ascend.triton import memory, program


def peak_bytes(launch):
    tracemalloc.start()
    try:
        launch()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@triton.jit
def number(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(out + tl.atomic_add(out, 1) + 1, 100 * z + 10 * y + x)


def test_a_grid_takes_no_memory_and_its_ids_fit_their_type():
    out = torch.zeros(25, dtype=torch.int32, device="npu")
    number[(2, 3, 4)](out)
    assert out[1:].tolist() == [100 * z + 10 * y + x for z in range(4) for y in range(3) for x in range(2)]

    def far_too_many():
        number[(0, 10**6)](out)
        with pytest.raises(IndexError, match=r"program \(0, 0, 0\)"):
            number[(10**6, 10**6)](out)

    assert peak_bytes(far_too_many) < 1 << 20
    with pytest.raises(ValueError, match=r"number's grid must have sizes below 2\^31.* got \(1, 2147483648, 1\)"):
        number[(1, 2**31)](out)


@triton.jit
def sort(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.sort(tl.load(x + tl.arange(0, N))))


@pytest.mark.slow
def test_a_sort_of_the_largest_block():
    """It has 210 stages."""
    x = torch.randn(2**20, device="npu")
    sort[(0,)](x, len(x))  # which only reads the kernel
    expected = x.sort().values
    assert peak_bytes(lambda: sort[(1,)](x, len(x))) < 16 * x.nbytes and torch.equal(x, expected)


@triton.jit
def successor(x):
    return x + 1


@triton.jit
def add_forty(x, N: tl.constexpr):
    block = tl.load(x + tl.arange(0, N))
    for _ in tl.static_range(40):
        block = successor(block)
    tl.store(x + tl.arange(0, N), block)


def test_a_launch_holds_a_few_blocks_however_many_it_makes():
    x = torch.zeros(program.LARGE, dtype=torch.int64, device="npu")
    add_forty[(0,)](x, len(x))
    assert peak_bytes(lambda: add_forty[(1,)](x, len(x))) < 8 * x.nbytes and (x == 40).all()
    with pytest.raises(triton.CompilationError, match="at most 1048576 elements, got 1048577"):
        add_forty[(1,)](x, 2**20 + 1)


@triton.jit
def latest(a, b):
    return b


@triton.jit
def doubled_unless(x, condition):
    if condition:
        return x
    return x + x


@triton.jit
def reuse(x, rounds, N: tl.constexpr):
    lanes = tl.arange(0, N)
    block = tl.load(x + lanes)
    in_a_loop, in_an_arm, scanned, total = block + 1, block + 2, block + 3, block + 4
    for i in range(rounds):
        total += doubled_unless(in_a_loop * i, i == 1)
    if rounds > tl.program_id(0):
        total += in_an_arm
    tl.store(x + lanes, total + tl.associative_scan(scanned, 0, latest))


def test_a_block_that_is_read_again_is_not_dropped():
    x = torch.arange(program.LARGE, dtype=torch.int32, device="npu")
    expected = (x + 4) + (1 + 2 * 2) * (x + 1) + (x + 2) + (x + 3)
    reuse[(1,)](x, 3, len(x))
    assert torch.equal(x, expected)


@triton.jit
def count(x):
    tl.atomic_add(x + tl.arange(0, 4), 1)


def test_atomics_of_several_threads_lose_no_update(monkeypatch):
    write = memory.Memory.write
    monkeypatch.setattr(memory.Memory, "write", lambda *args: time.sleep(1e-4) or write(*args))  # others get a turn
    x = torch.zeros(4, dtype=torch.int32, device="npu")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(count[(20,)], [x] * 4))
    assert x.tolist() == [80] * 4

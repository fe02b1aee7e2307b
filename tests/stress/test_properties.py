"""Any operator, shape, layout, dtype, thread count and special value at once. `make test-stress` draws many more."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stress.subjects import SUBJECTS, Size, each_tensor, gradients, same_bits
from tests.support import DTYPES
from uncann.bench.compare import assert_same_bits, leaves
from uncann.mx.formats import FORMATS

# Around a vector, a block, a tile and a thread's share.
WIDTHS = st.integers(1, 140) | st.builds(
    lambda a, b: a + b, st.sampled_from([256, 512, 1024, 4096]), st.integers(-33, 33)
)
LEADING = st.lists(st.integers(1, 4), max_size=3) | st.lists(st.integers(0, 70), min_size=1, max_size=1)


@st.composite
def sizes(draw, dtypes, streams, formats):
    fmt, width = draw(st.sampled_from(formats)), draw(WIDTHS)
    width += width % 2 * (fmt in ("e2m1", "e1m2"))
    return Size(tuple(draw(LEADING)), width, draw(st.sampled_from(streams)), draw(st.sampled_from(dtypes)), fmt)


class Scattered:
    """Copies of tensors, each in a buffer of its own with a random order of dimensions, steps, gaps and alignment."""

    def __init__(self, random, fill):
        self.random, self.fill, self.buffers = random, fill, []

    def empty_like(self, tensor):
        order, strides, span = list(range(tensor.ndim))[::-1], [0] * tensor.ndim, 1
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        for dim in order:
            strides[dim] = span * self.random.choice([1] * 7 + [2])
            span = strides[dim] * max(tensor.shape[dim], 1) + self.random.choice([0, 0, 0, 1, 16])
        buffer = torch.full(((span + 256) * tensor.itemsize,), self.fill, dtype=torch.uint8)
        view = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, 128 - self.random.randrange(64))
        self.buffers.append((buffer, view))
        return view

    def copy(self, tensor):
        return self.empty_like(tensor).copy_(tensor)

    def assert_bands_untouched(self):
        for buffer, view in self.buffers:
            view.copy_(buffer[: view.itemsize].clone().view(view.dtype)[0])
            assert (buffer == self.fill).all()


def spoil(x, leading, random):
    """A copy with special values in some tokens, and a mask of the others."""
    limits, x, clean = torch.finfo(x.dtype), x.clone(), torch.ones(leading, dtype=torch.bool)
    specials = [math.nan, math.inf, 0.0, limits.max, limits.smallest_normal, limits.smallest_normal * limits.eps]
    for _ in range(random.randint(1, 3) if x.numel() else 0):
        token = random.randrange(clean.numel())
        row, clean.view(-1)[token] = x.view(clean.numel(), -1)[token], False
        start = random.choice([0, len(row) - 1, random.randrange(len(row))])
        row[start : start + random.choice([1, 32, len(row)])] = random.choice(specials) * random.choice([1, -1])
    return x, clean


def check(subject, size, threads, random, set_threads):
    function, tensors = subject.at(size)
    set_threads(1)
    plain = function(*tensors)
    subject.judge(function, plain, tensors)
    expected_gradients = gradients(function, tensors)

    x, clean = spoil(tensors[0], size.leading, random)
    spoilt = [x, *tensors[1:]]
    special = function(*spoilt)
    assert_same_bits(*([t.view(torch.uint8)[clean] for t in leaves(r)] for r in (special, plain)))
    if subject.judge is same_bits:
        same_bits(function, special, spoilt)

    # NaN around the inputs shows a read outside them.
    set_threads(threads)
    poisoned, guarded = Scattered(random, 0xFF), Scattered(random, random.choice([0x5A, 0xA5]))
    scattered = each_tensor(poisoned.copy, spoilt)
    out = {"out": each_tensor(guarded.empty_like, special)} if subject.takes_out else {}
    assert_same_bits(function(*scattered, **out), special)
    assert_same_bits(*([t for t in operands if t is not None] for operands in (scattered, spoilt)))
    assert_same_bits(gradients(function, each_tensor(poisoned.copy, tensors), poisoned.copy), expected_gradients)
    guarded.assert_bands_untouched()
    poisoned.assert_bands_untouched()


THREADS, RANDOM = st.sampled_from([1, 2, 3, 7]), st.randoms(use_true_random=True)


@pytest.mark.parametrize("subject", SUBJECTS, ids=repr)
@settings(max_examples=4)
@given(size=sizes([torch.bfloat16], [4], ["e4m3", "e2m1"]), threads=THREADS, random=RANDOM)
def test_in_bfloat16(subject, size, threads, random, set_threads):
    check(subject, size, threads, random, set_threads)


@pytest.mark.slow
@pytest.mark.parametrize("subject", SUBJECTS, ids=repr)
@given(size=sizes(DTYPES, [4, 1, 3, 8], list(FORMATS)), threads=THREADS, random=RANDOM)
def test_in_any_dtype_and_format(subject, size, threads, random, set_threads):
    check(subject, size, threads, random, set_threads)

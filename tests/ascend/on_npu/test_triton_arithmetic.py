"""What Triton's operations compute on npu tensors, against PyTorch on the CPU."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cann import libdevice

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NARROW = [torch.bfloat16, torch.float16, E4M3, E5M2]


@triton.jit
def mapped(f: tl.constexpr, out, a, b, n: tl.constexpr, m: tl.constexpr):
    lanes = tl.arange(0, n)
    result = f(tl.load(a + lanes), tl.load(b + lanes))
    tl.store(out + tl.arange(0, m), result)


def apply(function, a, b=None, *, dtype=None, count=None):
    out = torch.empty(count or len(a), dtype=dtype or a.dtype, device="npu")
    mapped[(1,)](function, out, a.npu(), (a if b is None else b).npu(), len(a), len(out))
    return out.cpu()


def assert_same(ours, expected):
    """Bit for bit, but one NaN is as good as another."""
    assert ours.dtype == expected.dtype
    a, b = ours.double(), expected.double()
    assert (((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all()


def rounded(x, dtype):
    """Triton's conversions to FP8 saturate."""
    largest = torch.finfo(dtype).max
    return (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)


def every(dtype):
    return torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@triton.jit
def same(a, b):
    return a


@triton.jit
def chopped(a, b):
    return a.to(b.dtype, fp_downcast_rounding="rtz")


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_conversions_round_to_even(dtype):
    assert_same(apply(same, every(dtype), dtype=torch.float32), every(dtype).float())
    values = every(dtype).float()
    values = values[values.isfinite()].unique()
    ties = values[:-1] / 2 + values[1:] / 2
    specials = torch.tensor([math.inf, -math.inf, math.nan, 3e38, -0.0])
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), specials])
    assert_same(apply(same, x, dtype=dtype), rounded(x, dtype))
    inner = torch.where(ties < 0, values[1:], values[:-1])
    assert torch.equal(apply(chopped, ties, inner.to(dtype), dtype=dtype).float(), inner)


def test_float64_and_integers_are_rounded_once_to_bfloat16():
    assert apply(same, torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64), dtype=torch.bfloat16) == 1 + 2**-7
    assert apply(same, torch.tensor([2**30 + 2**22 + 1], dtype=torch.int32), dtype=torch.bfloat16) == 2**30 + 2**23


@triton.jit
def polynomial(a, b):
    return tl.where(a > b, a * b + a, tl.maximum(-tl.abs(a) - b, b * 3))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_each_operation_on_narrow_floats_is_rounded(dtype):
    a, b = (torch.randn(2, 999) * 3).to(dtype)
    x, y = a.float(), b.float()

    def r(value):
        return rounded(value, dtype).float()

    expected = torch.where(x > y, r(r(x * y) + x), torch.maximum(r(-x.abs() - y), r(y * 3)))
    assert torch.equal(apply(polynomial, a, b).float(), expected)


@triton.jit
def total(a, b):
    return tl.sum(a)


@triton.jit
def running(a, b):
    return tl.cumsum(a, reverse=True)


@triton.jit
def extremes(a, b):
    return tl.join(tl.join(tl.max(a), tl.min(a)), tl.join(tl.argmax(a, 0) * 1.0, tl.argmin(a, 0) * 1.0)).reshape(4)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_reductions_of_narrow_floats_accumulate_in_float32(dtype):
    x = (torch.randint(-6, 8, (301,)) / 4).to(dtype)  # whose sums float32 holds exactly
    wide = x.float()
    assert_same(apply(total, x, count=1), wide.sum()[None].to(dtype))
    assert_same(apply(running, x), wide.flip(0).cumsum(0).flip(0).to(dtype))
    found = apply(extremes, x, dtype=torch.float32, count=4)
    assert found.tolist() == [wide.max(), wide.argmax(), wide.min(), wide.argmin()]


@triton.jit
def product(a, b):
    return tl.dot(a.reshape(3, 40), tl.trans(b.reshape(3, 40)), input_precision="hf32").reshape(9)


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32, torch.int8], ids=str)
def test_dot(dtype):
    a, b = torch.randint(-7, 8, (2, 120)).to(dtype)
    expected = a.float().view(3, 40) @ b.float().view(3, 40).T
    assert torch.equal(apply(product, a, b, dtype=torch.float32, count=9), expected.flatten())


@triton.jit
def scaled_product(codes, scales):
    pairs = codes.reshape(2, 32)
    first, _ = tl.split(tl.max(scales.reshape(2, 2, 2, 8), 3))
    return tl.dot_scaled(pairs, first.to(tl.uint8), "e2m1", tl.trans(pairs), None, "e2m1").reshape(4)


def test_dot_scaled():
    codes, scales = torch.randint(256, (64,), dtype=torch.uint8), torch.tensor([126, 127, 128, 129], dtype=torch.uint8)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).view(2, 64).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - (nibbles >> 3) * 2)
    expected = (values * (2.0 ** (scales - 127.0)).view(2, 2).repeat_interleave(32, 1)) @ values.T
    found = apply(scaled_product, codes, scales.repeat_interleave(16), dtype=torch.float32, count=4)
    assert torch.equal(found, expected.flatten())


@triton.jit
def on_integers(a, b):
    mixed = (a // b) ^ (a % b) ^ (a >> 3) ^ tl.minimum(a, b)
    return tl.where(a < b, mixed, a * b)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64], ids=str)
def test_integers_keep_their_sign_and_wrap_around(dtype):
    a, b = torch.randint(-(2**62), 2**62, (2, 500)).to(dtype).long()
    b[b == 0] = 1
    mixed = a.div(b, rounding_mode="trunc") ^ a.fmod(b) ^ (a >> 3) ^ a.minimum(b)
    expected = torch.where(a < b, mixed, a * b).to(dtype)
    assert torch.equal(apply(on_integers, a.to(dtype), b.to(dtype)).long(), expected.long())


@triton.jit
def high_half(a, b):
    return tl.umulhi(a, b)


def test_umulhi():
    a, b = torch.randint(2**63 - 1, (2, 50))
    assert apply(high_half, a, b).tolist() == [x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]


@triton.jit
def philox(a, b):
    return tl.randint(0, a)


def test_random_numbers_are_philox():
    """Random123's known answer for a counter and a key of zeros."""
    assert apply(philox, torch.zeros(1, dtype=torch.int32)).item() == 0x6627E8D5


@triton.jit
def saturating(a, b):
    return tl.join(a.to(tl.int8, overflow_mode="saturate"), tl.cast(a, tl.int8)).reshape(8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_overflow_mode(dtype):
    found = apply(saturating, torch.tensor([300, -200, 5.5, -5.5]).to(dtype), dtype=torch.int8, count=8)
    assert found.view(4, 2).T.tolist() == [[127, -128, 5, -5], [44, 56, 5, -5]]


@triton.jit
def with_nan(a, b):
    return tl.join(
        tl.join(tl.max(a), tl.max(a, propagate_nan=True)), tl.join(tl.min(a), tl.sum(tl.minimum(a, b)))
    ).ravel()


def test_nan_is_ignored_unless_it_is_to_propagate():
    found = apply(with_nan, torch.tensor([1, math.nan, 3]), torch.full((3,), 2.0), count=4)
    assert_same(found, torch.tensor([3, 1, math.nan, 5]))


@triton.jit
def affine(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def recurrence(a, b):
    return tl.associative_scan((a, b), 0, affine)[1]


@triton.jit
def larger_magnitude(a, b):
    if tl.abs(b) > tl.abs(a):
        return b
    return a


@triton.jit
def by_columns(a, b):
    return tl.reduce(a.reshape(7, 3), 0, larger_magnitude)


def test_combining_functions_keep_their_order_and_may_branch():
    a, b = torch.randint(-2, 3, (2, 21))
    state = 0
    assert apply(recurrence, a, b).tolist() == [
        state := state * x + y for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    columns = a.view(7, 3)
    assert torch.equal(apply(by_columns, a, count=3), columns.gather(0, columns.abs().argmax(0)[None])[0])


@triton.jit
def through(f: tl.constexpr, out, x, n: tl.constexpr):
    tl.store(out + tl.arange(0, n), f(tl.load(x + tl.arange(0, n))))


AS_IN_TORCH = "acos asin atan asinh atanh cosh sinh tan tanh expm1 log1p log10 erf erfinv lgamma exp log sqrt rsqrt"
FUNCTIONS = {name: getattr(torch, name) for name in AS_IN_TORCH.split()}
FUNCTIONS |= {"nearbyint": torch.round, "cyl_bessel_i0": torch.i0, "isnan": torch.isnan, "signbit": torch.signbit}
FUNCTIONS |= {
    "trunc": torch.trunc,
    "round": lambda x: (x.abs() + 0.5).floor() * x.sign(),
    "gamma": lambda x: x.clone().apply_(math.gamma),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_libdevice(dtype):
    """NumPy's float32 functions are within 4 units in the last place, and bfloat16 adds one rounding."""
    x = torch.tensor([-2.5, -0.5, -0.3, 0.01, 0.5, 0.9, 1.5, 2.5]).to(dtype)
    for name, function in FUNCTIONS.items():
        through[(1,)](getattr(libdevice, name), out := torch.empty_like(x, device="npu"), x.npu(), len(x))
        bound = 2**-21 if dtype == torch.float32 else 2**-8
        expected = function(x.double()).double()
        torch.testing.assert_close(out.cpu().double(), expected, rtol=bound, atol=0, equal_nan=True, msg=name)


@triton.jit
def counted_and_gathered(a, b):
    return tl.gather(tl.histogram(a, 256), b, 0)


def test_unsigned_indices_reach_past_127():
    a, b = torch.tensor([[200, 3, 200, 255], [255, 200, 0, 3]], dtype=torch.uint8)
    assert apply(counted_and_gathered, a, b).tolist() == [1, 2, 0, 1]


@triton.jit
def on_bits(a, b):
    return tl.join(tl.join(a + b, a << b), tl.join(a > b, a * b)).reshape(16).to(tl.float32)


def test_int1_is_arithmetic_modulo_2():
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).bool()
    found = apply(on_bits, a, b, dtype=torch.float32, count=16).view(4, 4).T.tolist()
    assert found == [[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


def test_integer_division_never_traps():
    a, b = torch.tensor([[-(2**31), 7], [-1, 0]], dtype=torch.int32)
    assert apply(on_integers, a, b).tolist() == [-(2**28), 0]


@triton.jit
def reordered(a, b):
    best = tl.topk(a, 4).to(a.dtype)
    return tl.interleave(tl.flip(tl.sort(a), 0), tl.interleave(best, tl.softmax(best).to(a.dtype)))


def test_tritons_own_library_in_bfloat16():
    x = torch.tensor([-3, 2, -0.5, 2, 2, -7, 2, 1], dtype=torch.bfloat16)
    assert apply(reordered, x, count=16).view(8, 2).T.tolist() == [[2, 2, 2, 2, 1, -0.5, -3, -7], [2, 0.25] * 4]


@triton.jit
def joined(a, b):
    return tl.join(a, b).ravel()


@triton.jit
def widening_sum(a, b):
    return a.to(tl.float32) + b


@triton.jit
def badly_reduced(a, b):
    return tl.reduce(a, 0, widening_sum)


@pytest.mark.parametrize("function", [joined, badly_reduced], ids=["join", "reduce"])
def test_mixed_dtypes_that_mlir_would_refuse_are_refused(function):
    with pytest.raises(triton.CompilationError, match="must have the same dtypes"):
        apply(function, torch.ones(2, dtype=torch.bfloat16), torch.ones(2), count=4)


def test_libdevice_refuses_what_it_would_garble():
    for name, dtype in [("div_rz", torch.float64), ("nextafter", E4M3)]:
        with pytest.raises(triton.CompilationError, match="must be given floats of"):
            apply(getattr(libdevice, name), torch.ones(2).to(dtype))

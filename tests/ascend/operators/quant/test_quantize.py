import math

import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import codes_of
from tests.ascend.mx_oracle import assert_refused, dirty_950, randn  # noqa: F401
from uncann.ascend.operators.quant.quantize import AscendQuant
from uncann.ascend.status import INVALID
from uncann.bench.compare import assert_same_bits

static = torch.ops.npu.npu_quantize

STATIC = {"self": randn(2, 4), "scales": torch.ones(4), "zero_points": None, "dtype": torch.qint8}


@pytest.mark.parametrize(
    ("dtype", "plain", "expected"),
    [
        (torch.qint8, torch.int8, [0, 2, -2, 127, -128, 127, 0]),
        (torch.int8, torch.int8, [0, 2, -2, 127, -128, 127, 0]),
        (torch.quint8, torch.uint8, [0, 2, 0, 255, 0, 255, 0]),
        (torch.qint32, torch.int32, [0, 2, -2, 300, -(2**31), 2**31 - 1, 0]),
        (292, torch.float8_e4m3fn, [0.5, 1.5, -2.5, 288, -448, 448, 0]),
    ],
    ids=str,
)
def test_static_rounds_to_even_and_saturates(dtype, plain, expected):
    x = torch.tensor([1, 3, -5, 600, -math.inf, 1e10, math.nan])
    assert_same_bits(
        static(x, torch.tensor([2.0]), None, dtype),
        torch.tensor(expected).to(plain) if plain.is_floating_point else torch.tensor(expected, dtype=plain),
    )


@pytest.mark.parametrize(("axis", "shape"), [(0, (2,)), (1, (1, 3, 1)), (1, (3, 1)), (-1, (4,)), (-1, ())])
@pytest.mark.parametrize("div_mode", [False, True])
def test_static_along_an_axis(axis, shape, div_mode):
    x, scales = 30 * randn(2, 3, 4), torch.rand(shape) + 0.5
    for zeros in (torch.randint(-9, 9, shape, dtype=torch.int8), randn(1)):
        wide = x.float().movedim(axis, -1)
        y = (wide / scales.flatten() if div_mode else wide * scales.flatten()) + zeros.flatten()
        expected = y.round().clamp(-128, 127).to(torch.int8).movedim(-1, axis)
        assert_same_bits(static(x, scales, zeros, torch.qint8, axis, div_mode), expected)


@pytest.mark.parametrize("axis", [-1, 0, 1, 5])
def test_multiplying_reads_any_axis_from_minus_1_as_the_last(axis):
    scales = torch.tensor([1.0, 2, 3, 4])
    for x in (torch.full((4, 4, 4), 10.0), torch.full((2, 3, 4), 10.0)):
        assert (static(x, scales, None, torch.qint8, axis, False) == torch.tensor([10, 20, 30, 40])).all()
    x = torch.full((4, 4), 10.0)
    assert (torch.tensor([10, 20, 30, 40]) == static(x, scales, None, torch.qint8, -2, False).T).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.quint4x2], ids=str)
def test_multiplying_packs_int4(dtype):
    x = torch.tensor([[1, -1, 2, 70, 0, 2.5, 3.5, -70] + [1] * 8])
    assert static(x, torch.ones(1), None, dtype, div_mode=False).tolist() == [[0x842072F1 - 2**32, 0x11111111]]
    assert static(x[:0], torch.ones(1), None, dtype, div_mode=False).shape == (0, 2)


@pytest.mark.parametrize(("dtype", "width"), [(torch.int32, 4), (torch.qint32, 8)], ids=str)
def test_int32_that_the_vendor_refuses_stays_plain(dtype, width):
    assert static(torch.full((width,), 50.0), torch.ones(1), None, dtype, div_mode=False).tolist() == [50] * width


@pytest.mark.usefixtures("c_memory")
@pytest.mark.parametrize(
    ("round_mode", "expected"),
    [("round", [2, -2, 0, 127]), ("floor", [2, -2, -1, 127]), ("ceil", [3, -1, 0, 127]), ("trunc", [2, -1, 0, 127])],
)
def test_ascend_quant_in_c(round_mode, expected):
    tensors = {"x": torch.tensor([[0.375, -0.625], [-5, 600]]), "y": torch.zeros(2, 2, dtype=torch.int8)}
    tensors |= {"scales": torch.tensor([2, 0.5]), "zero_points": torch.ones(2)}
    options = {"sqrt_mode": True, "round_mode": round_mode, "dtype": 2, "axis": 0}
    status, message, buffers = forms.in_c(AscendQuant.forms[-1], tensors | options)
    assert status == 0, message
    assert buffers["y"].read().flatten().tolist() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"self": torch.ones(2, 4).int()}, "self dtype must be"),
        ({"scales": torch.ones(2, 2)}, "scales must hold one value, or 4"),
        ({"zero_points": torch.ones(2)}, "zero_points must hold one value, or 4"),
        ({"dtype": torch.quint4x2}, "got int4 (16)"),
        ({"dtype": torch.quint4x2, "div_mode": False}, "self must have a last dimension that is a multiple of 8"),
        ({"axis": -3, "div_mode": False}, "axis must be from -2 to 1"),
        ({"axis": 2}, "axis must be from -2 to 1"),
        ({"dtype": torch.int64}, "dtype must be int8"),
    ],
)
def test_static_refusals(changes, message):
    assert_refused(static, STATIC | changes, INVALID, message)


def test_hifloat8():
    x, scales = torch.randn(3, 20), torch.logspace(-7, 6, 20)
    y = torch.ops.npu.npu_quantize(x, scales, None, 290, div_mode=False)
    assert torch.equal(y, codes_of(x * scales, "hifloat8"))

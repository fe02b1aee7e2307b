import math

import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import codes_of
from tests.ascend.mx_oracle import (
    E2M1,
    VALUES,
    assert_refused,
    dirty_950,  # noqa: F401
    randn,
)
from uncann.ascend.contract import Holding
from uncann.ascend.dtypes import CONSTANTS, GE_NUMBERS
from uncann.ascend.operators.quant.dtype_cast import DtypeCast
from uncann.ascend.status import INVALID

npu = torch.ops.npu
NARROW = ["float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn_x2", "float4_e1m2fn_x2"]


@pytest.mark.parametrize("kind", NARROW)
def test_narrow_floats_there_and_back(kind):
    x = torch.cat([torch.arange(-48, 48) / 16, torch.tensor([464, 465, 40959, 40960, 61440, 1e-9])])
    y = npu.npu_dtype_cast(x, CONSTANTS[kind])
    expected = codes_of(x, kind, saturate=kind.startswith("float4"))
    nan = y.float().isnan()  # whose sign is not specified
    assert torch.equal(y.view(torch.uint8) | 0x80 * nan, expected | 0x80 * nan)
    back = npu.npu_dtype_cast(y.view(torch.uint8), torch.bfloat16, CONSTANTS[kind])
    assert torch.equal(codes_of(back[:96].float(), kind), codes_of(x[:96], kind))
    assert torch.equal(npu.npu_dtype_cast_backward(y, torch.bfloat16, CONSTANTS[kind])[:96], back[:96])


def test_fp4_is_unpacked_low_nibble_first(c_memory):
    packed, expected = torch.tensor([[0x10, 0x32], [0x54, 0x76]], dtype=torch.uint8), torch.tensor(VALUES[E2M1])
    assert torch.equal(npu.npu_dtype_cast(packed | 0x88, torch.float8_e5m2, E2M1).float().flatten(), -expected)
    arguments = {"x": Holding(packed, "float4_e2m1fn_x2"), "dtype": GE_NUMBERS["float32"], "y": torch.zeros(2, 4)}
    status, message, buffers = forms.in_c(DtypeCast.forms[-1], arguments)
    assert status == 0, message
    assert torch.equal(buffers["y"].read().flatten(), expected)


def test_integers():
    assert npu._npu_dtype_cast(torch.tensor([1.9, -1.9, math.nan]), torch.int32).tolist() == [1, -1, 0]
    assert npu.npu_dtype_cast(torch.tensor([1, -2, 7, -8]).int(), CONSTANTS["int4"]).tolist() == [0xE1, 0x87]
    assert npu.npu_dtype_cast(torch.tensor(3 + 1j), torch.int64).item() == 3


@pytest.mark.parametrize("cast", [npu.npu_dtype_cast, npu._npu_dtype_cast])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_the_gradient_is_cast_back(cast, dtype):
    x, grad = randn(3, 4).requires_grad_(), randn(3, 4, dtype=dtype)
    y = cast(x, dtype)
    assert y.data_ptr() != x.data_ptr()
    y.backward(grad)
    assert x.grad.dtype == torch.bfloat16 and torch.equal(x.grad, grad.bfloat16())


def test_in_place():
    target = torch.zeros(2, 2, dtype=torch.int32)
    npu.npu_dtype_cast_(target[:, 0], torch.tensor([1.5, -2.5]))
    assert npu.npu_dtype_cast_(target, torch.ones_like(target)).tolist() == [[1, 0], [-2, 0]]


def test_refusals(monkeypatch):
    def cast(x, **options):
        return npu.npu_dtype_cast(x, **options)

    assert_refused(cast, {"x": randn(3), "dtype": E2M1}, INVALID, "even last dimension")
    assert_refused(cast, {"x": randn(2), "dtype": 6, "input_dtype": 290}, INVALID, "input_dtype must name a type")
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(cast, {"x": randn(2), "dtype": 290}, INVALID, "that the Ascend910B casts to, got hifloat8")

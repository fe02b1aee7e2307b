import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import assert_codes
from tests.ascend.mx_oracle import (
    E2M1,
    dirty_950,  # noqa: F401
    quantize,
)
from uncann.ascend.contract import Holding
from uncann.ascend.operators.quant.kronecker_quant import KroneckerQuant

kronecker = torch.ops.npu.npu_kronecker_quant


def operands():
    """Small integers, so that no product is rounded. Each token's transform is one product with a Kronecker matrix."""
    x, p1, p2 = (torch.randint(-3, 4, shape).bfloat16() for shape in ((3, 5, 8), (5, 5), (8, 8)))
    return x, p1, p2, x.flatten(1).double() @ torch.kron(p1.t().contiguous(), p2).double()


@pytest.mark.parametrize("clip_ratio", [None, 0.6])
def test_int4(clip_ratio):
    x, p1, p2, transformed = operands()
    x[1], transformed[1] = 0, 0
    out, scale = kronecker(x, p1, p2, clip_ratio)
    expected = transformed.abs().amax(1) * (clip_ratio or 1) / 7
    torch.testing.assert_close(scale.double(), expected, rtol=2**-22, atol=0)  # three roundings to float32
    assert_codes(out.flatten(1), transformed / expected[:, None], "int4")


@pytest.mark.parametrize("dst_type_max", [0.0, 6.0, 9.0])
def test_fp4(dst_type_max):
    x, p1, p2, transformed = operands()
    rule = {"scale_alg": 2 * bool(dst_type_max), "dst_type_max": dst_type_max}
    for right, values in ((p2, transformed), (p2[:0, :0], (p1.double() @ x.double()).flatten(1))):
        out, scale = kronecker(x, p1, right, 0.5, E2M1, dst_type_max)
        codes, scales = quantize(values.bfloat16(), **rule)
        assert torch.equal(out & 0x77, codes & 0x77) and torch.equal(scale, scales)
        signs = torch.stack([out & 8, out & 0x80], -1).flatten(1) > 0
        assert torch.equal(signs[values != 0], values[values != 0] < 0)  # a sum that is zero may have either sign


@pytest.mark.parametrize(("kind", "groups"), [(0, [1, 2]), (1, [1, 1]), (2, [[5, 2], [0, 0]])])
def test_groups_in_c(c_memory, monkeypatch, kind, groups):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, p1, p2, _ = operands()
    arguments = {"x": x, "kronecker_p1": p1, "kronecker_p2": p2, "clip_ratio": 1.0, "dst_type_max": 0.0}
    arguments |= {"group_list": torch.tensor(groups), "group_list_type": kind, "quant_scale": torch.ones(3)}
    arguments |= {"out": Holding(torch.ones(3, 5, 4, dtype=torch.uint8), "int4")}
    status, message, buffers = forms.in_c(KroneckerQuant.forms[-1], arguments)
    assert status == 0, message
    x[2] = 0
    out, scale = kronecker(x, p1, p2)
    assert torch.equal(buffers["out"].read(), out.view(torch.uint8))
    assert torch.equal(buffers["quant_scale"].read(), scale)

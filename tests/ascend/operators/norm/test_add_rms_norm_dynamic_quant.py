import pytest
import torch

from tests.ascend.codes_oracle import LARGEST, assert_codes
from tests.ascend.mx_oracle import (
    dirty_950,  # noqa: F401
    randn,
)
from uncann.ascend.dtypes import CONSTANTS

fused = torch.ops.npu.npu_add_rms_norm_dynamic_quant


@pytest.mark.parametrize(
    ("chip", "kind"),
    [("Ascend910B", "int8"), ("Ascend910B", "int4"), ("Ascend950", "float8_e4m3fn"), ("Ascend950", "hifloat8")],
)
def test_two_results(monkeypatch, chip, kind):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    (x1, x2), (gamma, beta, first, second) = randn(2, 2, 2, 16), randn(4, 16)
    options = {"smooth_scale1": first, "smooth_scale2": second, "beta": beta, "epsilon": 0.25}
    y1, y2, total, scale1, scale2 = fused(x1, x2, gamma, y_dtype=CONSTANTS[kind], **options)
    assert torch.equal(total, x1 + x2)
    exact = x1.double() + x2
    y = exact / (exact.square().mean(-1, keepdim=True) + 0.25).sqrt() * gamma + beta
    for codes, scale, values in ((y1, scale1, y * first), (y2, scale2, y * second)):
        expected = values.abs().amax(-1) / LARGEST[kind]
        torch.testing.assert_close(scale.double(), expected, rtol=2**-18, atol=0)  # as `assert_codes` explains
        assert_codes(codes, values / expected[..., None], kind)


def test_the_mask_chooses_the_results():
    tensors = randn(3, 16), randn(3, 16), randn(16)
    y, no_y, _, scale, no_scale = fused(*tensors)
    second = fused(*tensors, output_mask=[False, True])
    assert torch.equal(second[1], y) and torch.equal(second[4], scale)
    assert no_y.shape == no_scale.shape == second[0].shape == second[3].shape == ()
    for options in ({"output_mask": [False, False]}, {"output_mask": [False, True], "smooth_scale1": tensors[2]}):
        with pytest.raises(RuntimeError, match="output_mask must be two flags"):
            fused(*tensors, **options)

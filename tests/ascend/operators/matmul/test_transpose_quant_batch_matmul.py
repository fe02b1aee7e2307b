import pytest
import torch

from tests.ascend.mx_oracle import E4M3, assert_refused, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import assert_sums, mx_backend, operand, small_floats, ten_bits  # noqa: F401
from uncann.ascend.status import INVALID

matmul, pack = torch.ops.npu.npu_transpose_quant_batchmatmul, torch.ops.npu.npu_trans_quant_param
HIFLOAT8 = {"x1_dtype": 290, "x2_dtype": 290}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("mx_backend")
def test_mx(transposed):
    x, weight = operand((3, 2, 128), E4M3, -1), operand((2, 128, 5), E4M3, -2, transposed)
    for order, given in (([0, 1, 2], weight), ([0, 2, 1], weight.mT)):
        scales = {"x1_scale": x.scale.view(torch.float8_e8m0fnu), "x2_scale": given.scale.view(torch.float8_e8m0fnu)}
        y = matmul(x.codes, given.codes, torch.bfloat16, group_sizes=[0, 0, 32], perm_x2=order, **scales)
        assert_sums(y.transpose(0, 1), x.values.transpose(0, 1), weight.values)
    assert_refused(
        matmul, {"x1": x.codes, "x2": given.codes, "dtype": 5, "perm_x2": order} | scales, INVALID, "32 along K"
    )


def test_fp8_by_token_and_channel():
    (x1, x), (x2, weight) = small_floats(torch.float8_e5m2, 3, 2, 512), small_floats(torch.float8_e4m3fn, 2, 512, 128)
    given = {"x1": x1, "x2": x2, "dtype": torch.float16, "x1_scale": torch.rand(3), "x2_scale": torch.rand(128)}
    left = x.transpose(0, 1) * given["x1_scale"][:, None]
    assert_sums(matmul(**given).transpose(0, 1), left, weight * given["x2_scale"])
    assert_refused(matmul, given | {"x2": x2[..., :64]}, INVALID, "a K of 512 and an N of 128")
    assert_refused(matmul, given | {"dtype": 290}, INVALID, "dtype must be float16")


def test_hifloat8():
    (x1, x), (x2, weight), scale = small_floats("hifloat8", 3, 2, 9), small_floats("hifloat8", 2, 4, 9), torch.rand(4)
    y = matmul(x1, x2, torch.bfloat16, x2_scale=pack(scale), perm_x2=[0, 2, 1], **HIFLOAT8)
    assert_sums(y.transpose(0, 1), x.transpose(0, 1), weight.mT * ten_bits(scale))
    ones = torch.full((1, 2, 2), 8, dtype=torch.uint8)  # 2 * 0.53125 is halfway from 1 to 1.125, and goes up
    y = matmul(ones[:, :1], ones, 290, x2_scale=pack(torch.tensor([0.53125, -0.75])), **HIFLOAT8)
    assert (y.dtype, y.tolist()) == (torch.uint8, [[[9, 128 | 12]]])

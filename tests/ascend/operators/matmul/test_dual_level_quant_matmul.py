import pytest
import torch

from tests.ascend.mx_oracle import E2M1, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import assert_sums, mx_backend, operand, spread  # noqa: F401


@pytest.mark.parametrize("depth", [6, 1024, 610])
@pytest.mark.usefixtures("mx_backend")
def test_both_levels(depth):
    x, weight, blocks = operand((3, depth), E2M1, -1), operand((5, depth), E2M1, -1), -(-depth // 512)
    outer, bias = (torch.randn(3, blocks), torch.randn(blocks, 5)), torch.randn(5)
    given = (x.codes, weight.codes.view(torch.int8), *outer, x.scale, weight.scale)
    left = x.values * spread(outer[0], (3, depth), (1, 512))
    right = weight.values.T * spread(outer[1], (depth, 5), (512, 1))
    y = torch.ops.npu.npu_dual_level_quant_matmul(*given, bias=bias)
    assert y.dtype == torch.bfloat16
    assert_sums(y, left, right, bias)

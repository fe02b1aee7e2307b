import pytest
import torch

from tests.ascend.mx_oracle import E4M3, E5M2, assert_refused, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import E8M0, assert_sums, mx_backend, operand, small_floats  # noqa: F401
from uncann.ascend.status import INVALID

add, add_ = torch.ops.npu.npu_add_quant_matmul, torch.ops.npu.npu_add_quant_matmul_


@pytest.mark.usefixtures("mx_backend")
def test_mx_accumulates():
    grad, x, total = operand((3, 150), E5M2, -1, True), operand((150, 4), E4M3, -2), torch.randn(4, 3).T
    given = {"x1": grad.codes, "x2": x.codes, "x1_scale": grad.scale, "x2_scale": x.scale}
    given |= {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    before, y = total.clone(), add(total, **given)
    assert torch.equal(total, before)
    assert_sums(y, grad.values, x.values, before)
    assert add_(total, **given) is total and torch.equal(total, y)


def test_hifloat8_and_its_refusals():
    (x1, grad), (x2, x), total = small_floats("hifloat8", 9, 3), small_floats("hifloat8", 9, 4), torch.randn(3, 4)
    given = {"self": total, "x1": x1.T, "x2": x2, "x1_scale": torch.rand(1), "x2_scale": torch.rand(1)}
    given |= {"x1_dtype": 290, "x2_dtype": 290}
    assert_sums(add(**given), grad.T * given["x1_scale"], x * given["x2_scale"], total)
    for changes, message in (
        ({"x1_scale": None}, "x1_scale must be a tensor"),
        ({"x2_scale": torch.ones(4)}, "x2_scale shape must be [1]"),
        ({"x2": x2.T.contiguous().T}, "x2 must not be transposed"),
        ({"self": total.T}, "self shape must be [3, 4]"),
        ({"x1_dtype": 292}, "x1 dtype must be HIFLOAT8"),
    ):
        assert_refused(add, given | changes, INVALID, message)

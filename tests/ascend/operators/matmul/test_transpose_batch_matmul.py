import pytest
import torch

from tests.ascend.mx_oracle import assert_refused, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import assert_sums, ten_bits
from uncann.ascend import aclnn
from uncann.ascend.status import INVALID

matmul = torch.ops.npu.npu_transpose_batchmatmul


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_order_and_split(dtype):
    x, weight = torch.randn(4, 3, 16).to(dtype), torch.randn(4, 16, 5).to(dtype)
    flipped = {"weight": weight.mT.contiguous(), "perm_x2": [0, 2, 1]}
    for changes in ({}, {"input": x.transpose(0, 1).contiguous(), "perm_x1": [1, 0, 2]}, flipped):
        given = {"input": x, "weight": weight} | changes
        y, split = matmul(**given), matmul(**given, batch_split_factor=2)
        assert (y.shape, split.shape, y.dtype) == ((3, 4, 5), (2, 3, 10), dtype)
        for head in range(4):
            assert_sums(y[:, head], x[head], weight[head])
            assert torch.equal(split[head // 2, :, head % 2 * 5 :][:, :5], y[:, head])


def test_a_scale_gives_int8():
    x, weight, scale = torch.randint(-9, 9, (2, 3, 16)), torch.randint(-9, 9, (2, 16, 4)), torch.rand(8)
    words = torch.ops.npu.npu_trans_quant_param(scale, torch.tensor([3.0]))
    sums = torch.cat([x[0] @ weight[0], x[1] @ weight[1]], 1)
    expected = ((sums * ten_bits(scale)).round() + 3).clamp(-128, 127).to(torch.int8)
    assert torch.equal(matmul(x.half(), weight.half(), scale=words), expected[:, None])


@pytest.mark.parametrize(("math_type", "expected"), [(0, 1 + 2**-12), (3, 1 + 2**-11)])
def test_hf32_in_c(math_type, expected):
    x, weight, y = torch.full((1, 1, 1), 1 + 2**-12), torch.ones(1, 1, 1), torch.empty(1, 1, 1)
    size, executor, _ = aclnn.aclnnTransposeBatchMatMulGetWorkspaceSize(
        x, weight, None, None, [0, 1, 2], [0, 1, 2], [1, 0, 2], math_type, 1, y
    )
    assert (aclnn.aclnnTransposeBatchMatMul(None, size, executor, None), y.item()) == (0, expected)


REFUSALS = {
    "perm_x1 should be [0, 1, 2] or [1, 0, 2]": {"perm_x1": [1, 1, 2]},
    "perm_y should be [1, 0, 2]": {"perm_y": [0, 1, 2]},
    "once permuted, got [2, 3, 4] and [1, 4, 5]": {"weight": torch.ones(1, 4, 5)},
    "weight dtype must be FLOAT32": {"weight": torch.ones(2, 4, 5).half()},
    "bias must be None": {"bias": torch.ones(5)},
    "batch_split_factor must divide B": {"batch_split_factor": 0},
    "input dtype must be FLOAT16": {"scale": torch.ones(10).long()},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    assert_refused(
        matmul, {"input": torch.ones(2, 3, 4), "weight": torch.ones(2, 4, 5)} | REFUSALS[message], INVALID, message
    )


def test_the_910b_limits_k_unless_tokens_come_first(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    given = {"input": torch.ones(1, 1, 65536), "weight": torch.ones(1, 65536, 1)}
    assert_refused(matmul, given, INVALID, "a K of at most 65535")
    assert matmul(**given, perm_x1=[1, 0, 2]).item() == 65536

import pytest
import torch

from tests.ascend.forms import Buffer
from tests.ascend.mx_oracle import assert_refused, dirty_950  # noqa: F401
from tests.ascend.operators.matmul.operands import e2m1_values, in_words, int4
from uncann.ascend import aclnn
from uncann.ascend.contract import Holding
from uncann.ascend.status import INVALID

npu = torch.ops.npu
convert = npu.npu_convert_weight_to_int4pack


def test_integers_keep_their_low_bits():
    weight = torch.randint(-999, 999, (2, 3, 16), dtype=torch.int32)
    assert torch.equal(convert(weight, 1), in_words(weight))


def test_floats_become_e2m1():
    codes = torch.arange(16).view(2, 8)
    assert torch.equal(convert(e2m1_values(codes)).view(torch.int32), in_words(codes))
    others = torch.tensor([[0.6, -0.75, 0.25, -5.9, 7.9, -8, torch.inf, torch.nan]])
    assert torch.equal(convert(others).view(torch.int32), in_words(torch.tensor([[1, 0, 0, 14, 7, 0, 0, 0]])))


@pytest.mark.parametrize(("sizing", "expected"), [(None, 29), (torch.float16, 52), (torch.int8, 53)])
def test_tiles_get_narrower(sizing, expected):
    assert npu.get_npu_format(convert(npu.npu_format_cast(int4(2, 8).int(), 29, customize_dtype=sizing))) == expected


def test_c_writes_int4():
    aclnn.aclrtSetDevice(0)
    weight, out = Buffer(int4(4, 6).int()), Buffer(Holding(torch.zeros(4, 3, dtype=torch.uint8), "int4"))
    size, executor, _ = aclnn.aclnnConvertWeightToINT4PackGetWorkspaceSize(weight.handle, out.handle)
    assert aclnn.aclnnConvertWeightToINT4Pack(None, size, executor, None) == 0
    assert torch.equal(out.read().view(-1).view(torch.int32), in_words(weight.like.view(-1)))


def test_refusals(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert_refused(convert, {"weight": torch.ones(2, 8)}, INVALID, "weight dtype must be INT32")
    assert_refused(convert, {"weight": int4(2, 2, 8).int()}, INVALID, "weight dim must be 2")

import pytest
import torch

from tests.ascend.mx_oracle import dirty_950  # noqa: F401
from uncann.ascend import aclnn

anti_quant = torch.ops.npu.npu_anti_quant


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("shape", "spread"), [((1,), (1,)), ((4,), (4,)), ((3,), (3, 1)), ((1, 3, 1), (3, 1)), ((1, 1, 4), (4,))]
)
def test_values(dtype, shape, spread):
    x = torch.arange(-120, 120, 10.0).view(2, 3, 4).to(dtype)
    scale, offset = torch.randn(shape), torch.randn(shape)
    expected = (x.float() + offset.view(spread)) * scale.view(spread)
    assert torch.equal(anti_quant(x, scale, offset=offset, src_dtype=dtype), expected.half())
    assert torch.equal(anti_quant(x, scale, dst_dtype=torch.bfloat16), (x.float() * scale.view(spread)).bfloat16())


def test_int4_is_signed_and_starts_in_the_lowest_nibble():
    x, scale = torch.tensor([0x789F3210], dtype=torch.int32), torch.tensor([2.0]).bfloat16()
    assert anti_quant(x, scale, src_dtype=torch.quint4x2).tolist() == [0, 2, 4, 6, -2, -14, -16, 14]
    with pytest.raises(RuntimeError, match="src_dtype must be int4"):
        anti_quant(x, scale, src_dtype=torch.int8)


def test_uint8_is_hifloat8():
    assert anti_quant(torch.tensor([0, 0x08, 0x88], dtype=torch.uint8), torch.tensor([3.0])).tolist() == [0, 3, -3]


def test_sqrt_mode_squares_the_scale():
    x, three, y = torch.tensor([1, -5], dtype=torch.int8), torch.tensor([3.0]), torch.empty(2).half()
    size, executor, status = aclnn.aclnnAscendAntiQuantGetWorkspaceSize(x, three, three, 1, True, y)
    assert (status, aclnn.aclnnAscendAntiQuant(None, size, executor, None), y.tolist()) == (0, 0, [36, -18])

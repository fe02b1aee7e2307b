"""The private formats in C, where the memory is really tiled."""

import pytest
import torch

from tests.ascend.forms import GUARD, Buffer, in_tiles
from uncann.ascend import aclnn
from uncann.ascend.dtypes import GE_NUMBERS, torch_name
from uncann.ascend.status import INVALID, WRONG_CHIP

pytestmark = pytest.mark.usefixtures("c_memory")


def run(name, *arguments):
    size, executor, status = getattr(aclnn, f"{name}GetWorkspaceSize")(*arguments)
    return status or getattr(aclnn, name)(None, size, executor, None)


def describe(buffer, like, acl_format, storage=None):
    dtype = GE_NUMBERS[torch_name(like.dtype)]
    return aclnn.aclCreateTensor(like.shape, dtype, None, 0, acl_format, storage, buffer.address + GUARD)


def size_and_format(handle, additional):
    sizes, actual, status = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(handle, 29, additional)
    assert status == 0, aclnn.aclGetRecentErrMsg()
    return sizes, actual


@pytest.mark.parametrize(("additional", "width"), [(-1, 8), (GE_NUMBERS["float16"], 16)])
def test_there_and_back(additional, width, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x = torch.arange(1, 2 * 17 * 19 + 1, dtype=torch.int32).view(2, 17, 19)
    source, back = Buffer(x), Buffer(torch.zeros_like(x))
    storage, acl_format = size_and_format(source.handle, additional)
    assert (storage, acl_format) == ([2, -(-19 // width), 2, 16, width], 29)
    room, expected = Buffer(torch.ones(storage, dtype=x.dtype)), torch.zeros(storage, dtype=x.dtype)
    batch, row, column = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    expected[batch, column // width, row // 16, row % 16, column % width] = x
    tiled = describe(room, x, acl_format, storage)
    assert run("aclnnNpuFormatCast", source.handle, tiled) == 0 and torch.equal(room.read(), expected)
    assert run("aclnnNpuFormatCast", tiled, back.handle) == 0 and torch.equal(back.read(), x)


def test_the_950_names_the_width():
    assert size_and_format(Buffer(torch.ones(17, 40)).handle, GE_NUMBERS["float8_e4m3fn"]) == ([2, 2, 16, 32], 51)


def test_a_weight_is_tiled_in_place_and_multiplied():
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((2, 20), (20, 35)))
    size, status = aclnn.aclnnCalculateMatmulWeightSizeV2(aclnn.aclCreateIntArray(weight.shape), GE_NUMBERS["int8"])
    assert (size, status) == (32 * 64, 0) and aclnn.aclnnCalculateMatmulWeightSize([20, 35]) == (32 * 48, 0)
    room, y = Buffer(torch.cat([weight.flatten(), weight.new_ones(size - 700)])), Buffer(torch.zeros(2, 35).int())
    handle = describe(room, weight, 2)
    product = (x, handle, None, torch.ones(35), *[None] * 5, False, False, 0, y.handle)
    assert run("aclnnQuantMatmulWeightNz", *product) == INVALID
    assert "x2 must be in ACL_FORMAT_FRACTAL_NZ" in aclnn.aclGetRecentErrMsg()
    assert run("aclnnTransMatmulWeight", handle) == 0
    assert torch.equal(room.read().view(torch.uint8), in_tiles(weight).flatten())
    assert run("aclnnQuantMatmulWeightNz", *product) == 0 and torch.equal(y.read(), x.int() @ weight.int())
    assert run("aclnnTransMatmulWeight", handle) == INVALID


def test_tiles_need_room_and_whole_matrices():
    x = torch.ones(3, 5, dtype=torch.int8)
    small, room = Buffer(x), Buffer(torch.ones(2, 16, 32, dtype=torch.int8))
    assert run("aclnnTransMatmulWeight", small.handle) == INVALID and "mmWeightRef" in aclnn.aclGetRecentErrMsg()
    assert small.unchanged() and run("aclnnNpuFormatCast", small.handle, describe(room, x, 29)) == 0
    for offset, storage in ((1, None), (0, [1, 1, 16, 0]), (0, [1, 1, 16, 2**40])):
        tiled = aclnn.aclCreateTensor([3, 5], GE_NUMBERS["int8"], None, offset, 29, storage, room.address + GUARD)
        assert run("aclnnNpuFormatCast", tiled, small.handle) == INVALID and "srcTensor" in aclnn.aclGetRecentErrMsg()


def test_a_weight_is_tiled_where_its_descriptor_points_at_the_launch():
    first, second = (Buffer(torch.full((16, 32), value, dtype=torch.bfloat16)) for value in (1, 2))
    _, executor, _ = aclnn.aclnnTransMatmulWeightGetWorkspaceSize(first.handle)
    assert aclnn.aclSetTensorAddr(executor, 0, first.handle, second.address + GUARD) == 0
    assert aclnn.aclnnTransMatmulWeight(None, 0, executor, None) == 0
    assert first.unchanged() and second.unchanged()


@pytest.mark.parametrize(
    ("letters", "plain", "private"),
    [
        ("NCHW", 0, 3),
        ("NHWC", 1, 3),
        ("NCDHW", 30, 32),
        ("NDHWC", 27, 32),
        ("NCHW", 0, 4),
        ("HWCN", 16, 4),
        ("NCDHW", 30, 33),
    ],
)
def test_images_and_filters(letters, plain, private, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    sizes = {"N": 17, "C": 9, "D": 2, "H": 3, "W": 2}
    x = torch.randint(1, 999, [sizes[letter] for letter in letters], dtype=torch.int32)
    at = dict(zip(letters, torch.meshgrid(*map(torch.arange, x.shape), indexing="ij"), strict=True))
    n, c, d, h, w = (at.get(letter, 0) for letter in "NCDHW")
    row = ((d * 2 + c // 8) * 3 + h) * 2 + w
    shape, index = {
        3: ([17, 2, 3, 2, 8], (n, c // 8, h, w, c % 8)),
        32: ([17, 2, 2, 3, 2, 8], (n, d, c // 8, h, w, c % 8)),
        4: ([12, 2, 16, 8], (row, n // 16, n % 16, c % 8)),
        33: ([24, 2, 16, 8], (row, n // 16, n % 16, c % 8)),
    }[private]
    expected = torch.zeros(shape, dtype=x.dtype).index_put_(index, x)
    source, room, back = describe(Buffer(x), x, plain), Buffer(torch.ones_like(expected)), Buffer(torch.zeros_like(x))
    assert aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, private, -1) == (shape, private, 0)
    stored = describe(room, x, private, shape)
    assert run("aclnnNpuFormatCast", source, stored) == 0 and torch.equal(room.read(), expected)
    assert aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(stored, plain, -1) == (list(x.shape), plain, 0)
    assert run("aclnnNpuFormatCast", stored, describe(back, x, plain)) == 0 and torch.equal(back.read(), x)


def test_an_image_needs_its_storage_and_the_910b(monkeypatch):
    x, shape = torch.ones(1, 3, 2, 2), [1, 1, 2, 2, 8]
    source, small, room = describe(Buffer(x), x, 0), Buffer(torch.zeros_like(x)), Buffer(torch.zeros(shape))
    assert run("aclnnNpuFormatCast", source, describe(room, x, 3, shape)) == WRONG_CHIP
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    for storage in (None, [1, 1, 2, 2, 0], [1, 2, 2, 2, 8], [1, 1, 2, 2, 2**20], [1, 1, 2, 2, 2**62]):
        assert run("aclnnNpuFormatCast", source, describe(small, x, 3, storage)) == INVALID
        assert "dstTensor" in aclnn.aclGetRecentErrMsg() and small.unchanged()
    _, executor, _ = aclnn.aclnnNpuFormatCastGetWorkspaceSize(source, moved := describe(room, x, 3, shape))
    other = Buffer(torch.zeros(shape))
    assert aclnn.aclSetTensorAddr(executor, 1, moved, other.address + GUARD) == 0
    assert aclnn.aclnnNpuFormatCast(None, 0, executor, None) == 0
    assert room.unchanged() and other.read().sum() == 12

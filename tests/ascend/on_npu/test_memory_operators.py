"""The vendor's factories, and prefetching."""

import gc

import pytest
import torch
import torch_npu
from torch._subclasses import FakeTensorMode
from torch_npu import Format


@pytest.mark.parametrize(
    ("size", "asked", "expected"),
    [
        ((2, 3, 4, 5), Format.ND, Format.ND),
        ((2, 3), Format.FRACTAL_NZ, Format.FRACTAL_NZ),
        ((2, 3), Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_16),
        ((6,), Format.FRACTAL_NZ, Format.ND),
        ((2, 3), Format.NCHW, Format.ND),
        ((2, 3, 4, 5), Format.NCDHW, Format.NCHW),
        ((), Format.NC1HWC0, Format.ND),
    ],
)
def test_the_format_is_the_one_that_fits_the_rank(size, asked, expected):
    x = torch_npu.empty_with_format(size=size, dtype=torch.int8, layout=torch.strided, device="npu:1", acl_format=asked)
    assert (x.shape, x.dtype, str(x.device)) == (size, torch.int8, "npu:1")
    assert torch_npu.get_npu_format(x.fill_(3)) == expected and x.sum() == 3 * x.numel()


def test_an_aligned_tensor_is_counted_without_its_slack():
    gc.collect()
    before = torch.npu.memory_allocated()
    x = torch_npu.empty_with_format((4, 8), device="npu", acl_format=29, base_addr_aligned_kb=2048)
    assert x.data_ptr() % 2**21 == 0 and torch.npu.memory_allocated() - before == 512
    assert x.fill_(1).sum() == 32 and torch_npu.get_npu_format(x) == 29


@pytest.mark.parametrize("wrong", [{"acl_format": 7}, {"base_addr_aligned_kb": -1}, {"pin_memory": True}])
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(RuntimeError, match=f"{next(iter(wrong))} must be"):
        torch_npu.empty_with_format((2,), device="npu", **wrong)


def test_swapped_memory_is_not_the_devices_and_lives_as_long_as_its_views():
    gc.collect()
    before = torch.npu.memory_allocated(1)
    with torch.npu.device(1):
        x = torch_npu.empty_with_swapped_memory([64, 1024], dtype=torch.bfloat16)
    row = x.fill_(2).mul_(3)[5].detach()
    assert str(x.device) == "npu:1" and torch.npu.memory_allocated(1) == before
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(128, 1024)
    del x
    gc.collect()
    torch.zeros(64, 1024, dtype=torch.bfloat16)  # which would take its place
    assert (row + 1).tolist() == [7] * 1024
    assert torch_npu.empty_with_swapped_memory([0, 2]).shape == (0, 2)
    with pytest.raises(RuntimeError, match="negative"):
        torch_npu.empty_with_swapped_memory([-1])


def test_the_factories_have_fake_kernels():
    with FakeTensorMode():
        made = torch_npu.empty_with_format([2, 3], device="npu"), torch_npu.empty_with_swapped_memory([2, 3])
    assert all(x.shape == (2, 3) and x.device.type == "npu" and x.fake_mode for x in made)


def test_a_prefetch_may_start_in_the_padding_of_tiles():
    weight = torch.nn.Parameter(torch_npu.npu_format_cast(torch.ones(3, 3).half().npu(), 29))
    assert torch_npu.npu_prefetch(weight, weight, 1 << 40, 511) is None
    with pytest.raises(RuntimeError, match="tensor size: 512, offset: 512"):
        torch_npu.npu_prefetch(weight, None, 1, 512)

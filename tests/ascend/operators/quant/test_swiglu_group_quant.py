import math

import pytest
import torch

from tests.ascend.mx_oracle import dirty_950  # noqa: F401

swiglu = torch.ops._C_ascend.npu_swiglu_group_quant
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def inputs(weighted, clamp):
    """Gates of 20 or more, whose sigmoid is 1 in float32, so that the activation's bits are fixed."""
    generator = torch.Generator().manual_seed(0)
    a = (20 + 20 * torch.rand(4, 256, generator=generator)).bfloat16()
    g = (20 * torch.randn(4, 256, generator=generator)).bfloat16()
    g[1, :128], g[2, :128] = 0, g[2, :128] * 2.0**-132
    weight = torch.rand(4, 1, generator=generator) if weighted else None
    bound = clamp or math.inf
    values = a.float().clamp(max=bound) * g.float().clamp(-bound, bound)
    return torch.cat([a, g], -1), weight, values * weight if weighted else values


def assert_bytes(actual, expected):
    assert torch.equal(actual.view(torch.uint8).flatten(), expected.view(torch.uint8).flatten())


@pytest.mark.parametrize(("dtype", "emax"), [(E4M3, 8), (E5M2, 15)])
@pytest.mark.parametrize(("weighted", "clamp"), [(False, 0.0), (False, 30.0), (False, 30.1), (True, 0.0)])
def test_mx_blocks(dtype, emax, weighted, clamp):
    x, weight, values = inputs(weighted, clamp)
    y, scale, _ = swiglu(x, weight, None, dtype, 2, clamp_value=clamp)
    blocks, most = values.bfloat16().double().view(4, 8, 32), torch.finfo(dtype).max
    exponents = (blocks.abs().amax(-1, keepdim=True).log2().floor() - emax).clamp(min=-127)
    assert (scale.dtype, scale.shape) == (torch.float8_e8m0fnu, (4, 4, 2))
    assert_bytes(scale, (exponents + 127).byte())
    assert_bytes(y, (blocks / 2**exponents).clamp(-most, most).to(dtype))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_mode_1_divides_by_the_scale(dtype):
    x, weight, values = inputs(True, 30.1)
    y, scale, _ = swiglu(x, weight, None, dtype, clamp_value=30.1)
    blocks = values.view(4, 2, 128)
    expected = blocks.abs().amax(-1, keepdim=True) * torch.tensor(1 / torch.finfo(dtype).max)
    assert_bytes(scale, expected)
    assert_bytes(y, torch.where(expected == 0, blocks, blocks / expected).to(dtype))


@pytest.mark.parametrize(("rounded", "e8m0"), [(False, False), (True, False), (True, True)])
def test_mode_3_multiplies_by_the_inverse(rounded, e8m0):
    x, weight, values = inputs(True, 0.0)
    y, scale, origin = swiglu(x, weight, None, E5M2, 3, round_scale=rounded, ue8m0_scale=e8m0, output_origin=True)
    blocks = values.view(4, 2, 128) + 0.0
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    expected, inverse = amax * torch.tensor(1 / 448), torch.tensor(448.0) / amax
    if rounded:
        expected = (2 ** expected.double().log2().ceil()).float()
        inverse = 1 / expected
    assert_bytes(scale, expected.to(torch.float8_e8m0fnu) if e8m0 else expected)
    assert_bytes(y, (blocks * inverse).to(E5M2))
    assert_bytes(origin, blocks.bfloat16())


def test_the_first_half_is_the_gate():
    x = torch.linspace(-4, 3, 256).bfloat16()
    origin = swiglu(x, None, None, E4M3, 3, output_origin=True)[2]
    expected = torch.nn.functional.silu(x[:128].double()) * x[128:]
    torch.testing.assert_close(origin.double(), expected, rtol=2**-8, atol=0)  # one rounding to bfloat16


@pytest.mark.parametrize("mode", [1, 2, 3])
@pytest.mark.parametrize("counts", [[0], [1, 0, 2], [9]])
def test_rows_past_the_total_are_not_read(mode, counts):
    x, total = inputs(False, 0.0)[0], sum(counts)
    whole = swiglu(x, None, None, E4M3, mode)
    x[total:] = math.nan
    for part, expected in zip(swiglu(x, None, torch.tensor(counts), E4M3, mode), whole, strict=True):
        expected.view(torch.uint8)[total:] = 0
        assert_bytes(part, expected)


def test_the_default_dst_type_is_refused():
    with pytest.raises(RuntimeError, match="dst_type must be"):
        swiglu(torch.ones(1, 256).bfloat16(), None, None)

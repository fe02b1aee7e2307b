"""ATB's product, rotary embedding and write to caches, which all update their arguments."""

import pytest
import torch

from uncann.bench.compare import assert_close

atb = torch.ops.atb


@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_product_is_added_without_rounding_to_16_bits(batch):
    x, weight, total = torch.randn(*batch, 9, 3).half(), torch.randn(*batch, 9, 4).half(), torch.randn(*batch, 4, 3).mT
    expected = total.double() + x.double().mT @ weight.double()
    atb._npu_matmul_add_fp32(x, weight, total)
    assert_close(total, [expected])


@pytest.mark.parametrize("is_neox_style", [True, False])
def test_rotary_embedding_turns_each_pair_by_its_positions_angle(is_neox_style):
    fused, table, positions = torch.randn(3, 32).bfloat16(), torch.randn(6, 8).bfloat16(), torch.tensor([5, 0, 2])
    expected, turns = fused.double().view(3, 4, 8), torch.complex(*table[positions, None].double().chunk(2, -1))
    real, imaginary = (slice(4), slice(4, 8)) if is_neox_style else (slice(0, 8, 2), slice(1, 8, 2))
    turned = torch.complex(expected[:, :3, real], expected[:, :3, imaginary]) * turns
    expected[:, :3, real], expected[:, :3, imaginary] = turned.real, turned.imag
    atb._npu_rotary_embedding(positions, fused[:, :16], fused[:, 16:24], 8, table, is_neox_style)
    assert_close(fused, [expected.view(3, 32)])


@pytest.mark.parametrize("is_nz", [False, True])
def test_the_format_of_the_caches_decides_their_layout(is_nz):
    tokens, expected = torch.randn(2, 3, 2, 16).half(), torch.zeros(2, 3, 2, 2, 16).half()
    caches = [torch.ops.npu.npu_format_cast(cache.clone(), 29) if is_nz else cache.clone() for cache in expected]
    atb._npu_reshape_and_cache(*tokens, *caches, torch.tensor([5, -1, 2], dtype=torch.int32))
    expected[:, 2, 1], expected[:, 1, 0] = tokens[:, 0], tokens[:, 2]
    assert torch.equal(torch.stack(caches), expected.transpose(2, 3) if is_nz else expected)

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

from tests.ascend.mx_oracle import (
    E1M2,
    E2M1,
    E4M3,
    dirty_950,  # noqa: F401
    quantize,
    randn,
)

grouped = torch.ops.npu.npu_grouped_dynamic_mx_quant


def totals(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_bytes_are_torchaos():
    x = randn(128, 4)
    y, mxscale = grouped(x, totals(64, 128))
    scales, codes = to_mx(x.t().contiguous(), torch.float8_e5m2, 32)
    assert torch.equal(y.t().view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(mxscale[[0, 2]].transpose(0, 1).flatten(1), scales.view(torch.uint8))


@pytest.mark.parametrize(
    "options", [{"dst_type": E4M3, "scale_alg": 1}, {"dst_type": E2M1, "scale_alg": 2, "dst_type_max": 7.0}]
)
def test_blocks_start_with_each_group(options):
    x = randn(140, 2)
    y, mxscale = grouped(x, totals(5, 5, 71, 135), **options)
    expected = torch.full((6, 2, 2), 127, dtype=torch.uint8)
    for rows, entries in ((slice(0, 5), [0]), (slice(5, 71), [2, 3]), (slice(71, 135), [4])):
        codes, expected[entries] = quantize(x[rows], axis=0, **options)
        assert torch.equal(y[rows].view(torch.uint8), codes)
    assert torch.equal(mxscale, expected)
    assert not y[135:].view(torch.uint8).any()


@pytest.mark.parametrize(
    ("dst_type_max", "scales", "codes"), [(0.0, [127, 128], 0x47), (1.875, [127, 127], 0x77), (3.5, [126, 127], 0x77)]
)
def test_rule_2_for_e1m2(dst_type_max, scales, codes):
    x = torch.tensor([[1.6875, 1.875]]).bfloat16()
    y, mxscale = grouped(x, totals(1), dst_type=E1M2, scale_alg=2, dst_type_max=dst_type_max)
    assert (y.item(), mxscale[0, :, 0].tolist()) == (codes, scales)


@pytest.mark.parametrize("wrong", [(-1, 8), (5, 3), (4, 9)])
def test_totals_out_of_range(wrong):
    with pytest.raises(RuntimeError, match="group_index must hold running totals"):
        grouped(randn(8, 2), totals(*wrong))

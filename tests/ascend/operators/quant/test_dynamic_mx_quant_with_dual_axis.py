import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

from tests.ascend.mx_oracle import (
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    dirty_950,  # noqa: F401
    quantize,
    randn,
)

dual = torch.ops.npu.npu_dynamic_mx_quant_with_dual_axis


def test_bytes_are_torchaos():
    x = randn(64, 128)
    y1, mxscale1, y2, mxscale2 = dual(x, dst_type=E4M3)
    for y, mxscale, values in ((y1, mxscale1, x), (y2.t(), mxscale2.transpose(0, 1), x.t().contiguous())):
        scales, codes = to_mx(values, torch.float8_e4m3fn, 32)
        assert torch.equal(y.view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(mxscale.flatten(1), scales.view(torch.uint8))


@pytest.mark.parametrize(
    "options",
    [
        {"dst_type": E5M2, "scale_alg": 1},
        {"dst_type": E1M2, "round_mode": "floor"},
        {"dst_type": E2M1, "scale_alg": 2},
        {"dst_type": E2M1, "scale_alg": 2, "dst_type_max": 9.0},
    ],
)
def test_short_blocks_in_a_batch(options):
    x = randn(2, 2, 33).mT
    for found, expected in zip(
        dual(x, **options), (*quantize(x, **options), *quantize(x, axis=-2, **options)), strict=True
    ):
        assert torch.equal(found.view(torch.uint8), expected)

import itertools
import math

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

tiled = torch.ops.npu.npu_dynamic_block_mx_quant


def test_bytes_are_torchaos():
    x = randn(64, 64) * torch.tensor([[1, 4], [16, 64]]).kron(torch.ones(32, 32, dtype=torch.int64))
    y, scale1, scale2 = tiled(x, dst_type=E4M3)
    scales, codes = to_mx(x.view(2, 32, 2, 32).transpose(1, 2).reshape(4, 1024), torch.float8_e4m3fn, 1024)
    assert torch.equal(y.view(torch.uint8).view(2, 32, 2, 32).transpose(1, 2).reshape(4, -1), codes.view(torch.uint8))
    scales = scales.view(torch.uint8).view(2, 2)
    assert torch.equal(scale1[:, 0], scales.repeat_interleave(32, 0))
    assert torch.equal(scale2[0], scales.t().repeat_interleave(32, 0))


@pytest.mark.parametrize(
    "options", [{"dst_type": E1M2, "round_mode": "floor"}, {"dst_type": E2M1, "scale_alg": 2, "dst_type_max": 7.0}]
)
def test_tiles_at_the_edges(options):
    x = randn(2, 34, 35).mT
    x[0, 33, 2], x[1, 20, 33], x[1, :32, :32] = math.nan, -math.inf, 0
    y, scale1, scale2 = tiled(x, **options)
    for b, i, j in itertools.product(range(2), repeat=3):
        rows, columns = slice(32 * i, 32 * i + 32), slice(32 * j, 32 * j + 32)
        codes, scale = quantize(x[b, rows, columns].flatten(), block_size=1024, **options)
        assert torch.equal(y[b, rows, 16 * j : 16 * j + 16].flatten(), codes)
        assert (scale1[b, rows, 0, j] == scale[0, 0]).all() and (scale2[b, 0, columns, i] == scale[0, 0]).all()

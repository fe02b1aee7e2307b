import itertools

import pytest
import torch

from tests.ascend.codes_oracle import LARGEST, assert_codes, codes_of
from tests.ascend.mx_oracle import (
    dirty_950,  # noqa: F401
    randn,
)
from uncann.ascend.dtypes import CONSTANTS

blocks = torch.ops.npu.npu_dynamic_block_quant


@pytest.mark.parametrize(
    ("kind", "shape", "rows", "options"),
    [
        ("int8", (2, 2, 70), 1, {"min_scale": 100.0}),
        ("float8_e4m3fn", (1, 66, 66), 64, {}),
        ("float8_e5m2", (1, 3, 70), 512, {}),
        ("hifloat8", (1, 2, 70), 1, {"round_mode": "round", "dst_type_max": 56.0}),
    ],
)
def test_each_tile_has_its_scale(kind, shape, rows, options):
    x = randn(*shape)
    x[0, :rows, 64:] = 0
    y, scale = blocks(x, dst_type=CONSTANTS[kind], row_block_size=rows, col_block_size=64, **options)
    assert scale.shape == (shape[0], -(-shape[1] // rows), 2)
    for b, i, j in itertools.product(*map(range, scale.shape)):
        tile = (b, slice(rows * i, rows * i + rows), slice(64 * j, 64 * j + 64))
        expected = x[tile].abs().max().float() / options.get("dst_type_max", LARGEST[kind])
        assert scale[b, i, j] == expected.clamp(max=1 / options.get("min_scale", 1e-9))
        assert torch.equal(y[tile].view(torch.uint8), codes_of(x[tile].float() / scale[b, i, j], kind))


@pytest.mark.parametrize("min_scale", [0.0, 100.0])
def test_the_910b(monkeypatch, min_scale):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x = randn(2, 256)
    y, scale = blocks(x, min_scale=min_scale)
    expected = (x.view(2, 2, 128).double().abs().amax(-1) / 127).clamp(max=1 / (min_scale or 1e-9))
    torch.testing.assert_close(scale.double(), expected, rtol=2**-22, atol=0)  # a reciprocal and a product are rounded
    assert_codes(y, x / expected.repeat_interleave(128, 1), "int8")
    with pytest.raises(RuntimeError, match="row_block_size must be 1 on the Ascend910B"):
        blocks(x, row_block_size=128)

import math

import pytest
import torch

from tests.ascend.mx_oracle import (
    dirty_950,  # noqa: F401
    quantize,
    randn,
)

two_levels = torch.ops.npu.npu_dynamic_dual_level_mx_quant


@pytest.mark.parametrize(("round_mode", "smoothed"), [("rint", False), ("floor", True)])
def test_both_levels(round_mode, smoothed):
    x, smooth = randn(2, 546), randn(546) if smoothed else None
    x[0, 512:], x[1, 40], x[1, 520] = 0, math.inf, math.nan
    y, level0, level1 = two_levels(x, smooth_scale=smooth, round_mode=round_mode)
    scaled = x * smooth if smoothed else x.clone()
    for row, scales in zip(scaled, level0, strict=True):
        for run, scale in zip(row.split(512), scales, strict=True):
            assert scale == run[run.isfinite()].abs().max().float() * torch.tensor(1 / 6)
            run[run != 0] = (run[run != 0].float() / scale).bfloat16()
    codes, scales = quantize(scaled, round_mode=round_mode)
    assert torch.equal(y, codes) and torch.equal(level1, scales)

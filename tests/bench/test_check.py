import pytest
import torch

from uncann.bench.check import checks


@pytest.mark.parametrize("check", checks(), ids=lambda check: f"{check.operator}-{check.dtype}")
@pytest.mark.slow_if_interpreted(but=r"(quantize|add_rms_norm|mhc_post|mx_linear)-torch.bfloat16")
def test_self_check(check, kernels):
    check.run(torch.device("cpu"))

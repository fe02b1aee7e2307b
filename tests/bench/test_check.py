import pytest
import torch

from uncann.bench.check import checks


@pytest.mark.parametrize("check", checks(), ids=lambda check: f"{check.operator}-{check.dtype}")
def test_self_check(check, kernels):
    check.run(torch.device("cpu"))

import pytest
import torch

from uncann.bench.check import checks


def as_case(check):
    """The step takes seconds to compile for each dtype, and its float16 parts have checks of their own."""
    slow = (check.operator, check.dtype) == ("mhc_step", torch.float16)
    return pytest.param(check, id=f"{check.operator}-{check.dtype}", marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize("check", list(map(as_case, checks())))
@pytest.mark.slow_if_interpreted(but=r"(quantize|add_rms_norm|mhc_post|mx_linear)-torch.bfloat16")
def test_self_check(check, kernels):
    check.run(torch.device("cpu"))

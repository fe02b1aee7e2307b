"""FastGELU and its gradient."""

import pytest
import torch

from tests.ascend.layer_oracle import DTYPES, assert_follows, plain_950  # noqa: F401


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fast_gelu(dtype):
    for operator, x in [("npu_fast_gelu", 4 * torch.randn(5, 7).T), ("fast_gelu", torch.tensor(-0.5))]:
        assert_follows(getattr(torch.ops.npu, operator), lambda x: x / (1 + (-1.702 * x).exp()), x.to(dtype))

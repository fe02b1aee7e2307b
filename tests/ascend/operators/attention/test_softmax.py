"""`npu_scaled_masked_softmax` and its gradient, against float64."""

import pytest
import torch

from uncann.ascend.status import Refusal
from uncann.bench.compare import assert_close

softmax = torch.ops.npu.npu_scaled_masked_softmax


@pytest.mark.parametrize("at_once", [16, 100, 2**17])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_values_and_gradient(dtype, at_once, monkeypatch):
    monkeypatch.setattr("uncann.ascend.operators.attention.softmax._CPU_ELEMENTS", at_once)
    (x, upstream), mask = torch.randn(2, 2, 3, 5, 32).to(dtype), torch.rand(2, 1, 5, 32) < 0.4
    mask[0, 0, 1] = True
    y = softmax(x.requires_grad_(), mask, -0.7)
    weights = torch.where(mask, -10000, -0.7 * x.detach().double())
    weights = (weights - weights.amax(-1, keepdim=True)).exp()
    assert_close(y.detach(), (weights / weights.sum(-1, keepdim=True)).to(dtype))
    assert (y[0, :, 1] == 1 / 32).all()
    kept = y.detach().double()  # the backward pass has only the rounded result
    through = (torch.diag_embed(kept) - kept[..., None] * kept[..., None, :]) @ upstream.double()[..., None]
    assert_close(torch.autograd.grad(y, x, upstream)[0], (-0.7 * through[..., 0] * ~mask).to(dtype))


def test_only_the_910b_broadcasts_rows(monkeypatch):
    x, mask = torch.randn(2, 2, 32, 32), torch.rand(2, 1, 1, 32) < 0.4
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    assert torch.equal(softmax(x, mask), softmax(x, mask.expand_as(x)))
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")
    with pytest.raises(Refusal, match="mask shape must be"):
        softmax(x, mask)


def test_empty_rows_are_refused():
    with pytest.raises(Refusal, match="x must have a last dimension from 1 to"):
        softmax(torch.ones(1, 1, 32, 0), torch.ones(1, 1, 32, 0).bool())

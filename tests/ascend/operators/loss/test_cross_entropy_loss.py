"""Cross entropy and its gradient, against PyTorch's in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.ascend.layer_oracle import plain_950, randn  # noqa: F401
from uncann.bench.compare import assert_close

# ruff: noqa: F811 (the fixture)
npu = torch.ops.npu


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(randn, reduction):
    for classes, weighted, smoothing in [(5, False, 0.0), (64, True, 0.0), (77, True, 0.2), (77, False, 1.0)]:
        x, target = (3 * randn(classes, 6) - 20).T.requires_grad_(), torch.tensor([0, 4, 2, 3, 2, 1])
        options = {"weight": torch.rand(classes) if weighted else None, "reduction": reduction, "ignore_index": 2}
        loss, log_prob, *unused = npu.npu_cross_entropy_loss(x, target, label_smoothing=smoothing, **options)
        exact, options["weight"] = (
            x.detach().double().requires_grad_(),
            options["weight"].double() if weighted else None,
        )
        expected = F.cross_entropy(exact, target, label_smoothing=smoothing, **options).reshape(-1)
        assert_close([loss, log_prob], [expected, exact.log_softmax(1)])
        assert [(t.shape, t.dtype) for t in unused] == [((0,), x.dtype)] * 2 and not log_prob.requires_grad
        grad = randn(len(loss))
        loss.backward(grad), expected.backward(grad.double())
        # Backward starts from the rounded log-softmax, which puts an error of p |log p| eps / 2 < eps in each p.
        error = (torch.finfo(x.dtype).eps * 2 + 1e-6) * float(grad.abs().max())
        torch.testing.assert_close(x.grad.double(), exact.grad, rtol=0, atol=error)
        assert not x.grad[target == 2].any()


def test_cross_entropy_at_the_edges(randn):
    x = torch.tensor([[8, 0, 0], [0, -torch.inf, 0], [torch.nan, 0, 0]]).to(randn().dtype)
    loss = npu.npu_cross_entropy_loss(x, torch.tensor([0, 0, -100]), reduction="none")[0]
    assert_close(loss, [torch.tensor([2 * torch.e**-8, 1, 0], dtype=torch.float64).log1p()])
    assert npu.npu_cross_entropy_loss(x, torch.full((3,), -100))[0].isnan()  # as in PyTorch
    assert npu.npu_cross_entropy_loss(x[:0], torch.zeros(0).long(), reduction="sum")[0].tolist() == [0]
    for bad in (3, -1):
        with pytest.raises(RuntimeError, match=f"target must be from 0 to 2, got {bad}"):
            npu.npu_cross_entropy_loss(x, torch.tensor([0, bad, 1]))


def test_the_backward_operator_with_int32_targets_and_a_scalar_gradient():
    x, target, weight = torch.randn(4, 5, requires_grad=True), torch.tensor([0, 4, 2, 3]), torch.rand(5)
    expected = F.cross_entropy(x, target, weight, ignore_index=2, label_smoothing=0.25)
    loss, log_prob, *_ = npu.npu_cross_entropy_loss(x.detach(), target.int(), weight, "mean", 2, 0.25)
    grad, unused = torch.tensor(3.0), torch.ones(4)
    dx = npu.npu_cross_entropy_loss_backward(grad, log_prob, target.int(), weight, grad, unused, "mean", 2, 0.25)
    assert_close([loss, dx], [expected[None], *torch.autograd.grad(expected, x, grad)])


def test_z_loss_is_left_out_with_a_warning():
    logits, target = torch.randn(3, 5), torch.arange(3)
    with pytest.warns(UserWarning, match="leaves z-loss out, as the chip does"):
        found = torch.ops.npu.npu_cross_entropy_loss(logits, target, lse_square_scale_for_zloss=0.5, return_zloss=True)
    torch.testing.assert_close(found[0][0], torch.nn.functional.cross_entropy(logits, target))
    assert [unwritten.tolist() for unwritten in found[2:]] == [[0], [0] * 3]

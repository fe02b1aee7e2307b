import pytest
import torch
from torch.autograd import forward_ad

import uncann
from tests.support import DTYPES, OPS
from uncann.bench.compare import assert_close, assert_same_bits, leaves
from uncann.runtime.cpu import slabs


def trainable(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(70,), (3, 5, 33), (300, 1100), (0, 8), (2, 0)])
@pytest.mark.slow_if_interpreted(but=r"shape[0134].*dtype0")
def test_against_float64_autograd(shape, dtype, weights):
    x, residual, grad_y, grad_residual = torch.randn(4, *shape).to(dtype)
    ours = trainable(x, residual, torch.randn(shape[-1]).to(weights))
    exact = trainable(*(tensor.double() for tensor in ours))

    def norm(s):
        return s * (s.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * exact[2]

    s = exact[0] + exact[1]
    actual = torch.autograd.grad(uncann.add_rms_norm(*ours, eps=1e-3)[:2], ours, (grad_y, grad_residual))
    assert_close(actual, torch.autograd.grad((norm(s), s), exact, (grad_y.double(), grad_residual.double())))
    actual = torch.autograd.grad(uncann.rms_norm(*ours[::2], eps=1e-3).y, ours[::2], grad_y)
    assert_close(actual, torch.autograd.grad(norm(exact[0]), exact[::2], grad_y.double()))
    assert [gradient.dtype for gradient in actual] == [dtype, weights]


@pytest.mark.slow_if_interpreted
def test_gradients_depend_on_neither_threads_nor_strides(set_threads, monkeypatch, kernels):
    monkeypatch.setattr(slabs, "_SLAB_ELEMENTS", 30_000)
    tensors = trainable(*torch.randn(2, 3, 211, 700), torch.randn(700))
    y, total, _ = uncann.add_rms_norm(*tensors)
    expanded = torch.tensor(0.7).expand_as(y)
    set_threads(1)
    expected = torch.autograd.grad((y, total), tensors, (expanded.contiguous(),) * 2, retain_graph=True)
    set_threads(5)
    for grad in (expanded, expanded.contiguous()):
        assert_same_bits(torch.autograd.grad((y, total), tensors, (grad, grad), retain_graph=True), expected)


def test_the_residual_of_the_fused_operator_passes_its_gradient_on():
    x, residual, gamma = trainable(*torch.randn(2, 3, 64), torch.ones(64))
    upstream = torch.randn(3, 64)
    uncann.add_rms_norm_mx_quant(x, residual, gamma).residual.backward(upstream)
    assert torch.equal(x.grad, upstream) and torch.equal(residual.grad, upstream) and gamma.grad is None
    assert not uncann.add_rms_norm_mx_quant(x.detach(), residual.detach(), gamma).residual.requires_grad


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("op", OPS, ids=str)
def test_only_floats_like_x_carry_a_gradient(op):
    for tensor in leaves(op(*trainable(*op.arguments((2, 64))))):
        assert tensor.requires_grad == (tensor.dtype == torch.bfloat16)


def test_second_derivatives():
    def penalty_gradients(norm, tensors):
        (grad,) = torch.autograd.grad(norm(*tensors).sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), tensors)

    ours = trainable(*torch.randn(2, 3, 8), torch.randn(8))
    exact = trainable(*(tensor.double() for tensor in ours))
    assert_close(
        penalty_gradients(lambda *args: uncann.add_rms_norm(*args, eps=0.1).y, ours),
        penalty_gradients(lambda x, residual, gamma: torch.rms_norm(x + residual, [8], gamma, 0.1), exact),
    )


def test_forward_mode_raises():
    x, gamma = torch.randn(2, 8), torch.ones(8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative for x"):
        uncann.rms_norm(forward_ad.make_dual(x, torch.ones(2, 8)), gamma)

"""The CPU kernels of the vendor's layers against their formulas in float64, and their gradients against autograd's.

They are called directly, so no setting can route round them, and no npu device is installed. Each is imported by its
check, so that a broken Numba fails that check and leaves the report whole.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.bench import inputs
from uncann.bench.compare import On, assert_close

SHAPES = [(7, 6), (37, 2150)]  # less than a block; ragged, several tiles wide, and large enough for threads


def with_gradients(formula: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        y = formula(*exact)
    return [y.detach(), *torch.autograd.grad(y, exact, grad.double())]


def _gated(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate) * up


def _swiglu(dtype: torch.dtype, on: On) -> None:
    from uncann.ascend.operators.activation.cpu.swiglu import swiglu, swiglu_backward

    for rows, width in SHAPES:
        x, grad = 4 * inputs.normal(rows, 2 * width, dtype=dtype), inputs.normal(rows, width, dtype=dtype, seed=1)
        swiglu(x, 1, y := torch.empty_like(grad))
        swiglu_backward(grad, x, 1, dx := torch.empty_like(x))
        assert_close([y, dx], with_gradients(_gated, [x], grad))


def _geglu(dtype: torch.dtype, on: On) -> None:
    from uncann.ascend.operators.activation.cpu.geglu import geglu, geglu_backward

    for (rows, width), approximate, left in zip(SHAPES, ("none", "tanh"), (True, False), strict=True):
        x, grad = 2 * inputs.normal(rows, 2 * width, dtype=dtype), inputs.normal(rows, width, dtype=dtype, seed=1)
        order = 1 if left else -1
        gate, factor = x.double().chunk(2, 1)[::order]
        exact, grad_gate = with_gradients(partial(F.gelu, approximate=approximate), [gate], grad * factor)
        geglu(x, 1, approximate, left, y := torch.empty_like(grad), gelu := torch.empty_like(grad))
        geglu_backward(grad, x, gelu, 1, approximate, left, dx := torch.empty_like(x))
        expected = torch.cat([grad_gate, grad * gelu.double()][::order], 1)
        assert_close([y, gelu, dx], [exact * factor, exact, expected])


def _rotated(span: int, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding, whose rotation takes each pair (a, b), `span` apart, to (-b, a)."""
    place = torch.arange(x.shape[-1])
    sign = place // span % 2 * 2 - 1
    return x * cos + sign * x[..., place - sign * span] * sin


def _rotary(dtype: torch.dtype, on: On) -> None:
    from uncann.ascend.operators.rotary.cpu.rotation import rotate, table_gradients

    for tokens, width in ((3, 12), (67, 140)):
        x, grad = (inputs.normal(2, tokens, 5, width, dtype=dtype, seed=seed) for seed in (0, 1))
        cos, sin = (inputs.normal(1, tokens, 1, width, dtype=dtype, seed=seed) for seed in (2, 3))
        half, ours, ours_grad = width // 2, torch.empty_like(x), torch.empty_like(x)
        for span in (half, width // 4, 1):
            rotate(x, cos, sin, span, "plain", ours)
            rotate(grad, cos, sin, span, "transposed", ours_grad)
            found = [ours, ours_grad, *table_gradients(grad, x, cos.shape, span)]
            assert_close(found, with_gradients(partial(_rotated, span), [x, cos, sin], grad))
        evens_first = torch.cat([x[..., 0::2], x[..., 1::2]], -1).double()
        rotate(x, cos, sin, half, "deinterleaved", ours)
        assert_close(ours, [_rotated(half, evens_first, cos, sin)])


def _cross_entropy(dtype: torch.dtype, on: On) -> None:
    from uncann.ascend.operators.loss.cpu.softmax import log_softmax, softmax_less_shares

    for rows, width in SHAPES:
        x, target = 3 * inputs.normal(rows, width, dtype=dtype), torch.arange(rows)[:, None] * 101 % width
        x[1] -= 120  # without its own maximum, this row's exponentials would all be 0
        x[2, -1] = 100  # and this one's would overflow
        shares = inputs.norm_weight(width, torch.float32) / width
        exact = x.double().log_softmax(1)
        expected = [exact, exact.gather(1, target), (exact * shares).sum(1, keepdim=True)]
        y = torch.empty_like(x)
        assert_close([y, *log_softmax(x, target, shares, y)], expected)

        log_prob, (total, grad) = exact.to(dtype), inputs.normal(2, rows, 1, dtype=torch.float32, seed=1)
        expected = [log_prob.double().exp() * total - grad.double() * shares]
        softmax_less_shares(log_prob, total, grad, shares, y)
        assert_close(y, expected)


CHECKS = {
    "npu_swiglu": _swiglu,
    "npu_geglu": _geglu,
    "npu_rotary_mul": _rotary,
    "npu_cross_entropy_loss": _cross_entropy,
}

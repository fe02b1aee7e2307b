"""The clipped SwiGLU, and the gradient that C has for it."""

from functools import partial

import pytest
import torch

from tests.ascend.layer_oracle import assert_follows, plain_950  # noqa: F401
from uncann.ascend import aclnn
from uncann.bench.compare import assert_close

clipped = torch.ops.npu.npu_clipped_swiglu


def formula(x, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    rows = x.flatten(dim)
    a, b = rows.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else rows.chunk(2, -1)
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return (a / (1 + (-alpha * a).exp()) * (b + bias)).view(x.chunk(2, dim)[0].shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_splits_along_any_dimension(dtype):
    x = (6 * torch.randn(4, 2, 6)).to(dtype).permute(2, 1, 0)
    for options in [{}, {"dim": 1}, {"dim": 0, "interleaved": False, "alpha": 0.5, "limit": 2.0, "bias": -1.0}]:
        assert_follows(partial(clipped, **options), partial(formula, **options), x, gradients=False)


def test_groups_say_how_many_rows_are_used():
    x = torch.randn(2, 3, 4)
    whole = clipped(x).view(6, 2).tolist()
    assert clipped(x, group_index=torch.tensor([1, 0, 3])).view(6, 2).tolist() == whole[:4] + [[0, 0]] * 2
    assert clipped(x, group_index=torch.tensor([2**62] * 2)).view(6, 2).tolist() == whole
    with pytest.raises(RuntimeError, match=r"group_index .* got -1"):
        clipped(x, group_index=torch.tensor([3, -1]))


@pytest.mark.usefixtures("c_memory")
def test_c_clamps_after_silu_and_has_a_gradient():
    x, grad, y, dx = 3 * torch.randn(5, 8), torch.randn(5, 4), torch.zeros(5, 4), torch.ones(5, 8)
    aclnn.aclrtSetDevice(0)
    size, executor, status = aclnn.aclnnClippedSwigluV2GetWorkspaceSize(x, None, -1, 9.0, 2.0, 9.0, False, 1, y)
    assert status == 0 and aclnn.aclnnClippedSwigluV2(None, size, executor, None) == 0
    a, b = (exact := x.double().requires_grad_()).chunk(2, 1)
    assert_close(y, [(a / (1 + (-a).exp())).clamp(max=2) * b.clamp(-2, 2)])

    groups = torch.tensor([4])
    size, executor, status = aclnn.aclnnClippedSwigluGradGetWorkspaceSize(grad, x, groups, -1, 1.5, 2.0, 0.5, True, dx)
    assert status == 0 and aclnn.aclnnClippedSwigluGrad(None, size, executor, None) == 0
    formula(exact[:4], alpha=1.5, limit=2.0, bias=0.5).backward(grad[:4].double())
    assert_close(dx, [exact.grad])

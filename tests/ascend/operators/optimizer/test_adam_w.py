"""AdamW's step, against PyTorch's optimiser in float64."""

import pytest
import torch

from tests.ascend.layer_oracle import plain_950  # noqa: F401
from uncann.ascend import aclnn
from uncann.bench.compare import assert_close

step = torch.ops.npu.npu_apply_adam_w
NUMBERS = (0.125, 0.25, 0.5, 0.75, 0.0625)  # lr, weight decay, the betas and epsilon, which every dtype holds


def third_step(var, m, v, grad, largest=None, maximize=False):
    lr, decay, *betas, eps = NUMBERS
    var = var.detach().double()
    options = {"amsgrad": largest is not None, "maximize": maximize, "foreach": False}
    state = {"exp_avg": m.double(), "exp_avg_sq": v.double(), "step": torch.tensor(2.0)}
    optimizer = torch.optim.AdamW([var], lr, betas, eps, decay, **options)
    optimizer.state[var] = state | ({} if largest is None else {"max_exp_avg_sq": largest.double()})
    var.grad = grad.double()
    optimizer.step()
    return var, state["exp_avg"], state["exp_avg_sq"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("amsgrad", "maximize"), [(None, None), (True, True)])
def test_a_step_updates_the_tensors_in_place(dtype, amsgrad, maximize):
    var, m, grad = torch.randn(3, 5, 4).to(dtype).mT
    (v, largest), var = torch.rand(2, 4, 5).to(dtype), torch.nn.Parameter(var)
    expected = third_step(var, m, v, grad, largest if amsgrad else None, bool(maximize))
    found = step(0.5**2, 0.75**2, *NUMBERS, grad, largest, amsgrad, maximize, out=(var, m, v))
    assert_close([var, m, v], expected)
    assert [t.data_ptr() for t in found] == [t.data_ptr() for t in (var, m, v)]


@pytest.mark.usefixtures("c_memory")
def test_c_takes_the_numbers_as_tensors():
    var, m, v, grad = (torch.rand(6) for _ in range(4))
    expected, numbers = third_step(var, m, v, grad), [torch.tensor([n]) for n in (0.5**2, 0.75**2, *NUMBERS)]
    aclnn.aclrtSetDevice(0)
    size, executor, status = aclnn.aclnnApplyAdamWGetWorkspaceSize(var, m, v, *numbers, grad, None, False, False)
    assert status == 0 and aclnn.aclnnApplyAdamW(None, size, executor, None) == 0
    assert_close([var, m, v], expected)


def test_it_needs_three_tensors_apart():
    x = torch.ones(2)
    for out, message in [({}, "needs out="), ({"out": [x]}, "out must hold"), ({"out": [x] * 3}, "must not overlap")]:
        with pytest.raises(RuntimeError, match=message):
            step(1, 1, *NUMBERS, torch.ones(2), None, False, False, **out)
    assert x.tolist() == [1, 1]

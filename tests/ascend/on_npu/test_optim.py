"""`torch_npu.optim` against PyTorch's optimisers and the papers' formulas, and the vendor's `GradScaler`."""

import copy
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch_npu
from numpy.linalg import norm
from torch_npu import optim

SHAPES = [(3, 40), (5,), (2, 2, 30), ()]
STEPS = 4


def weights(device="npu", dtype=torch.float32):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=source).to(device, dtype).requires_grad_() for shape in SHAPES]


def gradient(param, step):
    """That of the first is normal to each of its rows, and that of the third only to the whole."""
    x = param.detach().cpu().float()
    grad = torch.randn(x.shape, generator=torch.Generator().manual_seed(step + 1))
    if x.ndim == 3:
        grad[0] += 3 * x[0]
    dims = {2: (1,), 3: (0, 1, 2)}.get(x.ndim)
    return grad - x * (x * grad).sum(dims, True) / x.square().sum(dims, True) if dims else grad


def train(optimizer, params, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        sum((param * gradient(param, step).to(param)).sum() for param in params).backward()
        optimizer.step()
    return [param.detach().cpu() for param in params]


def grouped(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.05}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
        ("AdamW", {}),
        ("Adadelta", {"weight_decay": 0.1}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_those_that_pytorch_has_also_after_resuming(name, options):
    ours, theirs, kind = weights(), weights("cpu"), getattr(optim, f"NpuFused{name}")
    first, second = (kind(grouped(ours), lr=0.1, **options) for _ in range(2))
    train(first, ours, range(2))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    expected = train(getattr(torch.optim, name)(grouped(theirs), lr=0.1, **options), theirs)
    torch.testing.assert_close(train(second, ours, range(2, STEPS)), expected)


def moments(s, g):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g * g
    return s["m"], s["v"]


def lamb(w, g, s, t, adam=False):
    m, v = moments(s, g)
    u = m / (v**0.5 + 1e-6) + 0.2 * w
    return w - 0.1 * u * (1 if adam else min(norm(w), 10) / norm(u))


def adam_p(w, g, s, t, nesterov=False):
    m, v = moments(s, g)
    u = (0.9 * m + 0.1 * g if nesterov else m) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8) / (1 - 0.9**t)
    if axes := {2: (1,), 3: (0, 1, 2)}.get(w.ndim):
        u = u - w * (w * u).sum(axes, keepdims=True) / (w * w).sum(axes, keepdims=True)
    return w * (1 - 0.1 * 0.2 * (0.1 if axes else 1)) - 0.1 * u


def bert_adam(w, g, s, t, schedule="warmup_linear", **_):
    m, v = moments(s, g / s["norm"])
    shares = {
        "warmup_linear": [1 / 0.6 * 0.5, 1 / 0.6 * 0.25],
        "warmup_poly": [0.5**0.5, 0.5],
        "warmup_constant": [1, 1],
    }
    return w - 0.1 * [0, 0.25 / 0.4, *shares[schedule]][t - 1] * (m / (v**0.5 + 1e-6) + 0.2 * w)


def rmsprop_tf(w, g, s, t, momentum=0, centered=False, decoupled_decay=False, lr_in_momentum=True):
    w, g = (0.8 * w, g) if decoupled_decay else (w, g + 0.2 * w)
    s["v"], s["m"] = 0.9 * s.get("v", 1) + 0.1 * g * g, 0.9 * s["m"] + 0.1 * g
    s["b"] = momentum * s["b"] + g / (s["v"] - centered * s["m"] ** 2 + 1e-10) ** 0.5
    return w - 0.1 * s["b"]


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("Lamb", lamb, {}),
        ("Lamb", lamb, {"adam": True}),
        ("AdamP", adam_p, {}),
        ("AdamP", adam_p, {"nesterov": True}),
        *(
            ("BertAdam", bert_adam, {"warmup": 0.4, "t_total": 4, "schedule": f"warmup_{kind}"})
            for kind in ("linear", "poly", "constant")
        ),
        ("RMSpropTF", rmsprop_tf, {}),
        ("RMSpropTF", rmsprop_tf, {"momentum": 0.5, "centered": True, "decoupled_decay": True}),
        ("RMSpropTF", rmsprop_tf, {"momentum": 0.5, "lr_in_momentum": False}),
    ],
)
def test_the_others_follow_their_formulas(name, formula, options):
    params = weights()
    found = train(getattr(optim, f"NpuFused{name}")(params, lr=0.1, weight_decay=0.2, **options), params)
    expected, states = [w.detach().double().numpy() for w in weights("cpu")], [defaultdict(float) for _ in SHAPES]
    for step in range(STEPS):
        grads = [gradient(torch.tensor(w), step).double().numpy() for w in expected]
        for place, state in enumerate(states):
            state["norm"] = norm(np.concatenate([g.ravel() for g in grads]))
            expected[place] = formula(expected[place], grads[place], state, step + 1, **options)
    torch.testing.assert_close(found, [torch.tensor(w).float() for w in expected], atol=2e-4, rtol=1e-4)


def test_a_replaced_gradient_is_not_read():
    weight = torch.zeros(2).npu().requires_grad_()
    optimizer = optim.NpuFusedSGD([weight], lr=1)
    for value in (1.0, 100.0):
        weight.grad = torch.full((2,), value).npu()
        optimizer.step()
    assert weight.tolist() == [-2, -2]


def test_each_parameter_keeps_its_storage_its_views_and_its_count():
    params = [*weights(), torch.ones(9).npu().half()[2:6].requires_grad_()]
    view, optimizer = params[0].detach()[1], optim.NpuFusedSGD(params, lr=1)
    for param in params:
        param.grad = torch.ones_like(param)
    before = torch.npu.memory_allocated()
    total = optimizer.clip_grad_norm_fused_(1).item()
    assert total == pytest.approx(250**0.5) and torch.npu.memory_allocated() <= before + 512  # the slice moves
    assert [grads.numel() for grads in optimizer.get_combined_grads()] == [246, 4]
    optimizer.step()
    assert torch.equal(view, params[0][1]) and all(p.untyped_storage().nbytes() == p.nbytes for p in params)
    assert params[-1].tolist() == pytest.approx([1 - 250**-0.5] * 4, abs=1e-3)
    assert torch_npu.utils.is_combined_tensor_valid(optimizer.get_combined_params()[0], params[:-1])


def test_changing_a_data_pointer():
    buffer, x = torch.arange(6.0).npu(), torch.zeros(2).npu()
    torch_npu.npu_change_data_ptr(x, buffer, 3)
    for index in (5, -1):
        with pytest.raises(RuntimeError, match="index must be from 0 to 4"):
            torch_npu.npu_change_data_ptr(x, buffer, index)
    with pytest.raises(RuntimeError, match="not resizable"):
        buffer.resize_(1000)
    buffer.neg_()
    del buffer
    assert x.tolist() == [-3, -4] and torch_npu.get_storage_size(x) == 2


def test_what_they_refuse():
    for params, error, message in (
        (weights(dtype=torch.bfloat16), TypeError, "float32 or float16, got torch.bfloat16"),
        (weights("cpu"), RuntimeError, "must be on the npu"),
    ):
        with pytest.raises(error, match=message):
            train(optim.NpuFusedAdamW(params), params)
    optimizer = optim.NpuFusedAdamW(params := weights())
    with pytest.raises(ValueError, match="set_to_none"):
        optimizer.zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match=r"betas\[1\] must"):
        optim.NpuFusedAdam(params, betas=(0.9, 1))
    train(optimizer, params[1:], range(1))
    assert type(optimizer.state[params[1]]["step"]) is int
    with pytest.raises(KeyError, match="had no gradient"):
        train(optimizer, params)


def scaled_step(scaler, optimizers, factors):
    for optimizer, factor in zip(optimizers, factors, strict=True):
        optimizer.zero_grad()
        scaler.scale(optimizer.param_groups[0]["params"][0].float().sum() * factor).backward()
        scaler.step(optimizer)
    scaler.update()
    return [optimizer.param_groups[0]["params"][0].item() for optimizer in optimizers], scaler.get_scale()


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda p: torch.optim.SGD(p, 1), torch.float32),
        (lambda p: torch.optim.SGD(p, 1, fused=True), torch.float32),
        (lambda p: optim.NpuFusedSGD(p, 1), torch.float16),
    ],
)
def test_the_scaler(make, dtype):
    optimizers = [make([torch.zeros(1, dtype=dtype).npu().requires_grad_()]) for _ in range(2)]
    scaler = torch.npu.amp.GradScaler(8.0, 2.0, 0.5, 1)
    assert scaled_step(scaler, optimizers, [1, 2]) == ([-1, -2], 16)
    assert scaled_step(scaler, optimizers, [torch.inf, 1]) == ([-1, -2], 8)
    scaler.load_state_dict(torch.npu.amp.GradScaler(4.0, 2.0, 0.5, 1, False).state_dict())
    assert scaled_step(scaler, optimizers, [torch.inf, 1]) == ([-torch.inf, -3], 4)
    scaler.load_state_dict(torch.amp.GradScaler("cpu", 2.0).state_dict())
    assert scaler.get_scale() == 2 and not torch.npu.amp.GradScaler(enabled=False).state_dict()

import pytest
import torch

from tests.ascend import forms
from tests.ascend.codes_oracle import LARGEST, assert_codes
from tests.ascend.mx_oracle import (
    dirty_950,  # noqa: F401
    randn,
)
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.quant.dequant_swiglu_quant import DequantSwigluQuant

fused = torch.ops.npu.npu_dequant_swiglu_quant


def activation(gate, up, mode=0, limit=1.5, alpha=1.2, bias=4.0):
    if mode == 0:
        return gate / (1 + (-gate).exp()) * up
    if mode == 3:
        return (gate / (1 + (-gate).exp())).clamp(max=limit) * up.clamp(-limit, limit)
    gate = gate.clamp(max=limit)
    return gate / (1 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + bias)


def assert_dynamic(results, values, kind="int8", mode=0):
    scale = values.abs().amax(-1) / LARGEST[kind]
    torch.testing.assert_close(results[1].double(), scale, rtol=2**-18, atol=0)  # as `assert_codes` explains
    assert_codes(results[0], values / scale[..., None], kind, mode)


@pytest.mark.parametrize("chip", ["Ascend950", "Ascend910B"])
@pytest.mark.parametrize("groups", [[2, 0, 1], [[2, 1], [0, 2], [7, 0]]])
@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.bfloat16])
def test_groups_have_their_own_scales(monkeypatch, chip, groups, bias_dtype):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    x, bias = torch.randint(0, 99, (4, 64)).int(), torch.randint(0, 9, (3, 64)).to(bias_dtype)
    weights, tokens, smooth = torch.rand(3, 64) / 20, torch.rand(4, 1), torch.randn(3, 32)
    y, scale = fused(
        x,
        weight_scale=weights,
        activation_scale=tokens,
        bias=bias,
        quant_scale=smooth,
        group_index=torch.tensor(groups),
        quant_mode=1,
    )
    rows = [0, 0, 2] if groups[0] == 2 else [2, 0, 0]
    factors = weights[rows].double() * tokens[:3]
    values = (x[:3] + bias[rows]) * factors if bias_dtype == torch.int32 else x[:3] * factors + bias[rows]
    assert_dynamic((y[:3], scale[:3]), activation(values[:, 32:], values[:, :32]) * smooth[rows])
    assert not y[3].any() and scale[3] == 0


@pytest.mark.parametrize(("mode", "dim"), [(0, 0), (1, -1), (1, 1), (2, -1)])
def test_activations(mode, dim):
    x, options = 2 * randn(2, 4, 8), {"clamp_limit": 1.5, "glu_alpha": 1.2, "glu_bias": 4.0}
    moved = x.double().movedim(dim, 0)
    gate, up = (moved[0::2], moved[1::2]) if mode == 1 else moved.split(len(moved) // 2)
    results = fused(x, activate_left=True, quant_mode=1, activate_dim=dim, swiglu_mode=mode, **options)
    assert_dynamic(results, activation(gate, up, mode).movedim(0, dim))


def test_the_clamp_after_the_activation_in_c(c_memory, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, form = 2 * randn(2, 64), DequantSwigluQuant.forms[-1]
    arguments = dict.fromkeys(form.names) | {"x": x, "activate_left": True, "quant_mode": "dynamic", "dst_type": 2}
    arguments |= {"activate_dim": -1, "swiglu_mode": 3, "clamp_limit": 1.5, "glu_alpha": 1.0, "glu_bias": 0.0}
    outputs = {"y": torch.zeros(2, 32, dtype=torch.int8), "scale": torch.zeros(2)}
    status, message, buffers = forms.in_c(form, arguments | outputs)
    assert status == 0, message
    assert_dynamic([buffers[role].read() for role in outputs], activation(*x.double().split(32, 1), 3))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("float8_e4m3fn", 0), ("hifloat8", 1), ("float4_e1m2fn_x2", 0), *(("float4_e2m1fn_x2", m) for m in range(5))],
)
def test_results_of_the_950(kind, mode):
    x = randn(3, 32)
    results = fused(x, activate_left=True, quant_mode=1, dst_type=CONSTANTS[kind], round_mode=mode)
    assert_dynamic(results, activation(*x.double().split(16, 1)), kind, mode)


@pytest.mark.parametrize("shape", [(1,), (16,)])
def test_static(shape):
    x, scales, offsets = randn(3, 32), torch.rand(shape) / 50 + 0.01, 9 * torch.randn(shape)
    y, scale = fused(x, quant_scale=scales, quant_offset=offsets, activate_left=True)
    assert_codes(y, activation(*x.double().split(16, 1)) / scales + offsets, "int8")
    assert scale.tolist() == [0] * 3


@pytest.mark.parametrize("groups", [[-1, 2], [2, 2], [[2, 1], [0, 1]], [[-1, 1]]])
def test_groups_out_of_range(groups):
    with pytest.raises(RuntimeError, match="group_index must describe at most the 3 tokens"):
        fused(randn(3, 8), group_index=torch.tensor(groups), quant_mode=1)


def test_no_tokens():
    assert [t.shape for t in fused(randn(0, 8), quant_mode=1)] == [(0, 4), (0,)]
    assert not any(t.any() for t in fused(randn(2, 8), group_index=torch.tensor([0]), quant_mode=1))

"""The everyday operators on npu tensors. Their values are tested on CPU tensors."""

import pytest
import torch
import torch_npu

from uncann.bench.compare import assert_same_bits


def step(device):
    torch.manual_seed(0)
    x, cos = (torch.randn(shape).to(device).requires_grad_() for shape in [(6, 16), (6, 16)])
    weights, ids, _ = torch_npu.npu_moe_gating_top_k(x, 2)
    rows, index = torch_npu.npu_moe_token_permute(torch_npu.npu_rotary_mul(x, cos, cos), ids)
    assert torch.equal(torch_npu.npu_moe_init_routing_v2(x, ids)[1], index)
    y = torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows), index, weights)
    torch_npu.npu_cross_entropy_loss(torch_npu.npu_geglu(y)[0], (torch.arange(6) % 4).to(device))[0].backward()
    query, key = x.grad.view(6, 2, 8), cos.grad.view(6, 2, 8)
    assert torch_npu.npu_apply_rotary_pos_emb(query, key, y.detach()[:, None], y.detach()[:, None], "TND")[0] is query
    return [x.grad.cpu(), cos.grad.cpu()]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_training_step_gives_the_cpus_bits(backend, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", backend)
    assert_same_bits(step("npu:1"), step("cpu"))


def test_a_weight_keeps_its_format():
    layer = torch.nn.Linear(4, 4).npu()
    assert torch_npu.get_npu_format(layer.weight) == 2
    layer.weight.data = torch_npu.npu_format_cast(layer.weight.data, 29)
    torch_npu.npu_format_cast_(layer.bias, 0)
    assert [torch_npu.get_npu_format(t) for t in layer.parameters()] == [29, 0]

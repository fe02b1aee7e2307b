"""Summing the experts' results, against a loop over the choices."""

import pytest
import torch

from tests.ascend.layer_oracle import assert_follows, plain_950, randn  # noqa: F401

# ruff: noqa: F811 (the fixture)
npu = torch.ops.npu


def test_unpermute(randn):
    def formula(permuted, rows, probs):
        return sum(probs[:, j, None] * permuted[rows[j::3]] for j in range(3))

    permuted = randn(15, 100)[:, :70]
    for rows in (torch.randperm(15).int(), torch.randint(4, (30,))[::2]):
        for probs in (randn(5, 3), torch.randn(3, 5).T):
            assert_follows(npu.npu_moe_token_unpermute, formula, permuted, rows, probs)
        assert_follows(npu.npu_moe_token_unpermute, lambda x, rows: x[rows], permuted, rows)
    assert_follows(npu.npu_moe_token_unpermute, lambda x, rows: x[rows], permuted, rows[:7])
    assert_follows(npu.npu_moe_token_unpermute, formula, permuted[:0], rows[:0], probs[:0])
    for bad in (-2, 15, 2**32):
        with pytest.raises(RuntimeError, match=f"sorted_indices must be from -1 to 14, got {bad}"):
            npu.npu_moe_token_unpermute(permuted, torch.tensor([0, bad]), randn(1, 2))


def test_only_the_950_skips_the_copies_of_another_devices_experts(monkeypatch):
    permuted, probs = (
        torch.tensor([[1.0], [torch.nan]], requires_grad=True),
        torch.tensor([[2.0, 3]], requires_grad=True),
    )
    (y := npu.npu_moe_token_unpermute(permuted, index := torch.tensor([-1, 0]).int(), probs)).backward()
    assert (y.item(), permuted.grad.tolist(), probs.grad.tolist()) == (3, [[3], [0]], [[0, 1]])
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    with pytest.raises(RuntimeError, match="sorted_indices must be from 0 to 1, got -1"):
        npu.npu_moe_token_unpermute(permuted, index, probs)


@pytest.mark.parametrize("probs", [None, torch.ones(2, 2)], ids=["without", "with"])
def test_the_rows_are_saved_only_for_probs(probs):
    permuted, saved = torch.randn(4, 3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = npu.npu_moe_token_unpermute(permuted, torch.randperm(4).int(), probs)
    y.sum().backward()
    assert any(tensor is permuted for tensor in saved) == (probs is not None)
    assert torch.equal(permuted.grad, torch.ones(4, 3))

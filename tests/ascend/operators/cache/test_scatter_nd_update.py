"""Replacing slices. It only moves bits."""

import pytest
import torch

npu = torch.ops.npu


@pytest.mark.parametrize("indices", [[[2], [-1], [0]], [[1, 3], [2, -1], [0, 0]], [[2, 3, 1]], [[0, 1, 1], [2, 0, 0]]])
def test_it_replaces_slices_and_skips_negative_indices(indices):
    whole = torch.randn(3, 2, 4, 2)
    x, expected = whole[:, 1], whole.clone()
    updates = torch.randn(len(indices), *x.shape[len(indices[0]) :])
    for index, update in zip(indices, updates, strict=True):
        if min(index) >= 0:
            expected[:, 1][tuple(index)] = update
    indices, before = torch.tensor([indices], dtype=torch.int32), whole.clone()
    assert torch.equal(npu.npu_scatter_nd_update(x, indices, updates[None]), expected[:, 1])
    assert torch.equal(whole, before)
    assert npu.npu_scatter_nd_update_(x, indices, updates[None]) is x
    assert torch.equal(whole, expected)


def test_an_index_past_its_own_dimension_writes_nothing():
    x = torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match="indices must be less than 2 in dimension 1, got 2"):
        npu.npu_scatter_nd_update_(x, torch.tensor([[0, 0], [0, 2]]), torch.ones(2))
    assert not x.any()

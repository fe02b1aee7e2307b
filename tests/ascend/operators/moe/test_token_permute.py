"""Sorting tokens by expert, against Python's `sorted`."""

import pytest
import torch

from tests.ascend.layer_oracle import assert_follows, plain_950, randn  # noqa: F401
from uncann.ascend import aclnn
from uncann.bench.compare import assert_same_bits

# ruff: noqa: F811 (the fixture)
npu = torch.ops.npu


def by_expert(ids):
    flat = ids.flatten().tolist()
    return sorted(range(len(flat)), key=flat.__getitem__)


@pytest.mark.parametrize("shape", [(9, 3), (9,), (0, 2), (3, 0)], ids=str)
def test_permute(randn, shape):
    tokens, ids, k = randn(70, shape[0]).T, torch.randint(4, shape), (*shape, 1)[1]
    order = by_expert(ids)
    assert_follows(npu.npu_moe_token_permute, lambda x, _: x[[source // k for source in order]], tokens, ids)
    _, rows = npu.npu_moe_token_permute(tokens, ids.int(), ids.numel())
    assert rows.dtype == torch.int32 and rows.tolist() == [order.index(source) for source in range(len(order))]


def test_the_first_backward_operator_reads_shapes():
    tokens, ids = torch.randn(3, 4), torch.tensor([[1, 0], [0, 2], [1, 1]])
    rows, index = npu.npu_moe_token_permute(tokens, ids)
    assert torch.equal(npu.npu_moe_token_permute_grad(tokens * 0, rows, ids * 0, index), 2 * tokens)
    with pytest.raises(RuntimeError, match="sorted_indices must be from 0 to 5, got 6"):
        npu.npu_moe_token_permute_grad(tokens, rows, ids, index + 1)


@pytest.mark.usefixtures("c_memory")
def test_c_quantises_as_routing_does():
    x, ids = torch.randn(3, 96).bfloat16(), torch.tensor([[1, 0], [0, 2], [1, 1]]).int()
    rows, index, _, scales = npu.npu_moe_init_routing_v2(x, ids, quant_mode=3)
    found = [torch.empty_like(tensor) for tensor in (rows, index, scales)]
    aclnn.aclrtSetDevice(0)
    size, executor, status = aclnn.aclnnMoeTokenPermuteV2GetWorkspaceSize(x, ids, 0, False, 3, *found)
    assert status == 0 and aclnn.aclnnMoeTokenPermuteV2(None, size, executor, None) == 0
    assert_same_bits(found, [rows, index, scales])


@pytest.mark.parametrize("asked", [4, -2])
def test_dropped_copies_add_nothing_and_get_no_gradient(asked):
    ids = torch.tensor([[1, 0], [2, 3], [1, 0]])  # the second token's copies come last

    def ours(tokens, probs):
        rows, index = npu.npu_moe_token_permute(tokens, ids, asked)
        assert len(rows) == 4 and index.tolist() == [2, 0, 4, 5, 3, 1]
        return npu.npu_moe_token_unpermute(rows, index, probs)

    def formula(tokens, probs):
        return tokens * (probs * (ids < 2)).sum(1, keepdim=True)

    assert_follows(ours, formula, torch.randn(3, 5), torch.rand(3, 2))

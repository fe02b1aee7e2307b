"""The gating by a softmax, the first two routings and their finalising, against loops."""

import itertools

import pytest
import torch

from tests.ascend.layer_oracle import plain_950  # noqa: F401
from uncann.ascend import aclnn
from uncann.bench.compare import assert_close, assert_same_bits

npu = torch.ops.npu
IDS = torch.tensor([[2, 0], [3, 2], [0, 2]], dtype=torch.int32)
ORDER = [1, 4, 0, 3, 5, 2]  # the copies, by expert
TOKENS = [copy // 2 for copy in ORDER]


def test_softmax_gating():
    x, finished = torch.tensor([[[0.0, 2, 2, 1], [5, 1, 0, 3], [0, 0, 0, 1]]]), torch.tensor([[False, False, True]])
    softmax, chosen = x.double().exp() / x.double().exp().sum(2, keepdim=True), torch.tensor([[[1, 2], [0, 3], [3, 0]]])
    weights, marked = softmax.gather(2, chosen), [[[1, 2], [0, 3], [4, 4]]]
    y, experts, row_idx = npu.npu_moe_gating_top_k_softmax(x.bfloat16(), finished, 2)
    assert (y.dtype, experts.tolist(), row_idx.tolist()) == (torch.bfloat16, marked, [[[0, 3], [1, 4], [2, 5]]])
    assert_close(y, [weights])
    assert_close(npu.npu_moe_gating_top_k_softmax_v2(x, k=2, output_softmax=True)[::2], [weights, softmax])
    y, experts, unused = npu.npu_moe_gating_top_k_softmax_v2(x, k=2, finished=finished, renorm=1, output_softmax=True)
    assert experts.tolist() == marked and unused.shape == (0,)
    assert_close(y, [weights / weights.sum(2, keepdim=True)])
    assert [t.shape for t in npu.npu_moe_gating_top_k_softmax(x[0], k=0)] == [(3, 0)] * 3


def test_the_first_routing_numbers_copies_by_choice():
    x, row_idx = torch.randn(3, 4), torch.tensor([[0, 3], [1, 4], [2, 5]]).int()
    rows, index, experts = npu.npu_moe_init_routing(x, row_idx, IDS, 2)
    assert torch.equal(rows, x[TOKENS[:4]]) and experts.tolist() == [0, 0, 2, 2, 2, 3]
    assert index.tolist() == [ORDER.index(2 * token + choice) for choice in range(2) for token in range(3)]
    assert npu.npu_moe_compute_expert_tokens(experts, 3).tolist() == [2, 2, 5]
    assert [len(t) for t in npu.npu_moe_init_routing(x[:0], row_idx[:0], IDS[:0], 2)] == [0] * 3
    with pytest.raises(RuntimeError, match="row_idx must be from 0 to 5, got 6"):
        npu.npu_moe_init_routing(x, row_idx + 1, IDS, 3)


def test_quantised_routing():
    x, smoothing, options = torch.randn(3, 8), torch.rand(4, 8), {"expert_num": 4}
    wide = (x[TOKENS] * smoothing[[0, 0, 2, 2, 2, 3]])[:5]
    scales = wide.abs().amax(1) / 127
    found = npu.npu_moe_init_routing_quant(x, IDS, scale=smoothing, active_num=5, expert_tokens_num_mode=1, **options)
    assert_same_bits(found[::4], [(wide / scales[:, None]).round().to(torch.int8), scales])
    assert (found[1].argsort().tolist(), found[2].tolist(), found[3]) == (ORDER, [2, 2, 5, 6], None)

    options |= {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_before_capacity_flag": True, "quant_mode": 0}
    x, scale, offset = torch.tensor([[1.0001], [-2], [0]]), torch.tensor([100.0]), torch.tensor([0.5])
    rows, index, counts, before, scales = npu.npu_moe_init_routing_quant(x, IDS, scale=scale, offset=offset, **options)
    assert rows[..., 0].tolist() == [[100, 0], [0, 0], [100, -128], [-128, 0]]  # float32 would give 101
    assert (index.tolist(), counts, before.tolist(), scales) == ([4, 0, 6, 5, 1, -1], None, [2, 0, 3, 1], None)


@pytest.mark.parametrize("mode", range(4))
def test_finalizing(mode):
    rows, skip1, skip2, bias = (torch.randn(count, 5).bfloat16() for count in (4, 3, 3, 4))
    dropped, scales = -1 if mode % 2 else 5, torch.randn(3, 2)
    index = torch.tensor([[2, 0], [dropped, 3], [1, 1]]).int()
    given = rows.view(2, 2, 5) if mode % 2 else rows, (index if mode > 1 else index.T).flatten()
    full, plain = skip1.double() + skip2, torch.zeros(3, 5).double()
    for t, j in itertools.product(range(3), range(2)):
        if index[t, j] != dropped:
            full[t] += scales[t, j] * (rows[index[t, j]].double() + bias[IDS[t, j]])
            plain[t] += rows[index[t, j]]
    finalize = npu.npu_moe_finalize_routing
    assert_close(finalize(given[0], skip1, skip2, bias, scales, given[1], IDS, mode), [full])
    assert_close(finalize(given[0], None, None, None, None, given[1], None, mode, 2), [plain])
    for offset in (-2, 4):
        with pytest.raises(RuntimeError, match="expanded_src_to_dst_row must be from"):
            finalize(given[0], None, None, None, scales, given[1] + offset, None, mode)
    with pytest.raises(RuntimeError, match="export_for_source_row must be from 0 to 1, got 2"):
        finalize(given[0], None, None, bias[:2], scales, given[1], IDS, mode)


@pytest.mark.parametrize(("chip", "expected"), [("Ascend950", 0), ("Ascend910B", 1)])
def test_only_the_910b_adds_a_dropped_copys_bias(monkeypatch, chip, expected):
    monkeypatch.setenv("UNCANN_CHIP", chip)
    one, index = torch.ones(1, 1), torch.tensor([-1]).int()
    assert npu.npu_moe_finalize_routing(5 * one[None], None, None, one, one, index, index[None] + 1, 1) == expected


@pytest.mark.usefixtures("c_memory")
def test_zero_copy_and_constant_experts():
    rows, x, bias, alpha1, alpha2, v = (torch.randn(count, 3) for count in (4, 1, 5, 2, 2, 2))
    index, experts, scales, y = torch.arange(4).int(), torch.tensor([[0, 1, 2, 4]]).int(), torch.rand(1, 4), x * 0
    aclnn.aclrtSetDevice(0)
    special = x, alpha1, alpha2, v, 2, [1, 2], [2, 3], [3, 5]
    first = aclnn.aclnnMoeFinalizeRoutingV3GetWorkspaceSize
    size, executor, status = first(rows, index, None, None, bias, scales, experts, *special, y)
    assert status == 0 and aclnn.aclnnMoeFinalizeRoutingV3(None, size, executor, None) == 0
    results = torch.stack([rows[0], x[0], alpha1[1] * x[0] + alpha2[1] * v[1]]).double() + bias[[0, 2, 4]]
    assert_close(y, [scales[:, [0, 2, 3]].double() @ results])


@pytest.mark.parametrize(("experts", "came"), [([0, 2, 1], "1 at 2"), ([-1, 0], "-1 at 0")])
def test_experts_that_are_not_sorted_are_not_counted(experts, came):
    with pytest.raises(RuntimeError, match=f"must be 0 or more, and never fall, got {came}"):
        npu.npu_moe_compute_expert_tokens(torch.tensor(experts).int(), 3)

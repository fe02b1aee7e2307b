"""The operators that are fused with a collective, beside the calls that they fuse. Every rank runs these, in step.

Values are small integers, so that every sum is exact in any order.
"""

import pytest
import torch
import torch.distributed as dist
import torch_npu

from tests.ascend.programs.world import DEVICE, LAST, RANK, SIZE, ones
from uncann.ascend import aclnn

TOKENS, WIDTH, LOCAL = 5, 1024, 2
EXPERTS = LOCAL * SIZE


@pytest.fixture(autouse=True)
def _own_values(_seed_from_name):
    torch.manual_seed(torch.initial_seed() + RANK)


def name_of(group=None):
    """As vllm-ascend asks for it."""
    group = group or dist.group.WORLD
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank(group))


def whole(*shape, dtype=torch.bfloat16, most=2):
    return torch.randint(-most, most + 1, shape).to(dtype).npu()


def choices(experts=EXPERTS):
    return torch.rand(TOKENS, experts).argsort(1)[:, :2].int().npu()


def exchanged(rows, sent, received):
    dist.all_to_all_single(came := rows.new_empty(sum(received), *rows.shape[1:]), rows, received, sent)
    return came


def unfused_dispatch(x, ids):
    """The rows for this rank's experts, their counts by rank and expert, and a function that sends results back."""
    rows, copies = torch_npu.npu_moe_token_permute(x, ids)
    sent = torch.bincount(ids.flatten().cpu(), minlength=EXPERTS).npu()
    came = exchanged(sent, [LOCAL] * SIZE, [LOCAL] * SIZE)
    to_ranks, from_ranks = (counts.view(SIZE, LOCAL).sum(1).tolist() for counts in (sent, came))
    order = torch.arange(LOCAL).repeat(SIZE).repeat_interleave(came.cpu()).argsort(stable=True).npu()

    def back(results, weights):
        returned = exchanged(results[order.argsort()], from_ranks, to_ranks)
        return torch_npu.npu_moe_token_unpermute(returned, copies, weights.to(x.dtype))

    return exchanged(rows, to_ranks, from_ranks)[order], came.view(SIZE, LOCAL), back


def through_experts(x, ids, weights, mask=None, group=None):
    """With the keywords that vllm-ascend passes. Each rank's experts add its number."""
    name = name_of(group)
    common = {"expert_ids": ids, "expert_shard_type": 0, "shared_expert_rank_num": 0, "global_bs": 0, "comm_alg": ""}
    common |= {"group_ep": name, "ep_world_size": dist.get_world_size(group), "ep_rank_id": dist.get_rank(group)}
    common |= {"group_tp": name, "tp_world_size": 1, "tp_rank_id": 0, "x_active_mask": mask, "moe_expert_num": EXPERTS}
    rows, _, assist, nums, counts, tp_counts, scales = torch_npu.npu_moe_distribute_dispatch_v2(
        x=x, scales=None, quant_mode=0, expert_token_nums_type=1, **common
    )
    passed = {"assist_info_for_combine": assist, "ep_send_counts": counts, "tp_send_counts": tp_counts}
    y = torch_npu.npu_moe_distribute_combine_v2(
        expand_x=rows + RANK, expert_scales=weights, expand_scales=scales, comm_quant_mode=0, **passed, **common
    )
    return rows, nums, y


def test_dispatch_and_combine():
    x, ids, weights = whole(TOKENS, WIDTH), choices(), whole(TOKENS, 2, dtype=torch.float32)
    expected, counts, back = unfused_dispatch(x, ids)
    pending = dist.all_reduce(total := ones(1), async_op=True)
    rows, nums, y = through_experts(x, ids, weights)
    assert pending.is_completed() and total.item() == SIZE
    assert torch.equal(rows[: len(expected)], expected) and torch.equal(nums, counts.sum(0))
    assert y.device == DEVICE and torch.equal(y, back(expected + RANK, weights))

    group = (name_of(), SIZE, RANK, EXPERTS)
    rows, _, indices, _, running, *_ = torch_npu.npu_moe_distribute_dispatch(x, ids, *group)
    assert torch.equal(torch_npu.npu_moe_distribute_combine(rows + RANK, ids, indices, running, weights, *group), y)


def test_the_grouped_products_around_an_all_to_all():
    x, ids, up, down = whole(TOKENS, 8), choices(), whole(LOCAL, 8, 4), whole(LOCAL, 4, 8, most=1)
    rows, counts, back = unfused_dispatch(x, ids)
    by_expert = {"group_list": counts.sum(0), "group_list_type": 1, "group_type": 0, "split_item": 2}
    (hidden,) = torch_npu.npu_grouped_matmul([rows], [up], **by_expert)
    (results,) = torch_npu.npu_grouped_matmul([hidden], [down], **by_expert)

    permuted, copies = torch_npu.npu_moe_token_permute(x, ids)
    lists = torch.bincount(ids.flatten().cpu(), minlength=EXPERTS).tolist(), counts.flatten().tolist()
    found, _, came = torch_npu.npu_alltoallv_gmm(permuted, up, name_of(), SIZE, *lists, permute_out_flag=True)
    assert torch.equal(found, hidden) and torch.equal(came, rows)
    returned, _ = torch_npu.npu_gmm_alltoallv(found, down, name_of(), SIZE, *lists[::-1])
    weights = ones(TOKENS, 2, dtype=x.dtype)
    assert torch.equal(torch_npu.npu_moe_token_unpermute(returned, copies, weights), back(results, weights))


def gathered(tensor):
    parts = torch.empty(SIZE * len(tensor), *tensor.shape[1:], dtype=tensor.dtype, device=DEVICE)
    dist.all_gather_into_tensor(parts.view(torch.uint8), tensor.view(torch.uint8))
    return parts


def scattered(tensor):
    dist.reduce_scatter_tensor(share := tensor.new_empty(len(tensor) // SIZE, tensor.shape[1]), tensor)
    return share


def test_the_products_of_tensor_parallelism():
    x, weight, name = whole(8, 256, dtype=torch.float16), whole(6, 256, dtype=torch.float16).T, name_of()
    y, rows = torch_npu.npu_all_gather_base_mm(x, weight, name, SIZE)
    assert torch.equal(rows, gathered(x)) and torch.equal(y, rows @ weight)
    assert torch.equal(torch_npu.npu_mm_reduce_scatter_base(x, weight, name, SIZE), scattered(x @ weight))
    dist.all_reduce(total := x[:1] @ weight + weight[0])
    assert torch.equal(torch_npu.npu_mm_all_reduce_base(x[:1], weight, name, bias=weight[0]), total)


def test_the_products_of_mxfp8(monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")  # so that the ranks do not each compile the kernels
    (x, x_scale), (weight, scale) = (
        torch_npu.npu_dynamic_mx_quant(whole(rows, 256) * 2**RANK, dst_type=torch.float8_e4m3fn) for rows in (8, 6)
    )
    weight, scale, e8m0 = weight.T, scale.transpose(0, 1), torch_npu.float8_e8m0fnu

    def unfused(x, x_scale):
        dtypes = {"scale_dtype": e8m0, "pertoken_scale_dtype": e8m0, "output_dtype": torch.float32}
        return torch_npu.npu_quant_matmul(x, weight, scale, pertoken_scale=x_scale, **dtypes)

    options = {"x1_scale": x_scale, "x2_scale": scale, "x1_scale_dtype": e8m0, "x2_scale_dtype": e8m0}
    options |= {"y_dtype": torch.float32, "group_sizes": [1, 1, 32]}
    y, _, _ = torch_npu.npu_all_gather_quant_mm(x, weight, name_of(), SIZE, gather_output=False, **options)
    assert torch.equal(y, unfused(gathered(x), gathered(x_scale)))
    y, _ = torch_npu.npu_quant_mm_reduce_scatter(x, weight, name_of(), SIZE, **options)
    assert torch.equal(y, scattered(unfused(x, x_scale)))


def test_a_c_function_takes_the_groups_name():
    x, weight = whole(8, 256, dtype=torch.float16), whole(256, 6, dtype=torch.float16)
    y, stream = x.new_empty(8 // SIZE, 6), torch.npu.current_stream().npu_stream
    size, executor, status = aclnn.aclnnMatmulReduceScatterGetWorkspaceSize(x, weight, None, name_of(), "sum", 0, 1, y)
    assert (status, aclnn.aclnnMatmulReduceScatter(None, size, executor, stream)) == (0, 0)
    assert torch.equal(y, scattered(x @ weight))


def test_a_subgroup_numbers_its_own_ranks():
    group, _ = dist.new_subgroups_by_enumeration([list(range(first, SIZE, SIZE // 2)) for first in range(SIZE // 2)])
    x, ids = whole(TOKENS, WIDTH), choices()
    holders = torch.tensor(dist.get_process_group_ranks(group)).npu()[ids // (EXPERTS // 2)]
    assert torch.equal(through_experts(x, ids, ones(TOKENS, 2), group=group)[2], 2 * x + holders.sum(1, keepdim=True))
    name = name_of(group)
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="of a live group"):
        torch_npu.npu_moe_distribute_dispatch_v2(x, ids, name, 2, 0, EXPERTS)


def test_a_graph_replays_them_on_new_values():
    x, ids, weights, mask = whole(TOKENS, WIDTH), choices(), ones(TOKENS, 2), ones(TOKENS, dtype=torch.bool)
    columns = torch.eye(WIDTH, 3).bfloat16().npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        _, nums, y = through_experts(x, ids, weights, mask)
        share = torch_npu.npu_mm_reduce_scatter_base(y[:4], columns, name_of(), SIZE)
        if RANK == LAST:  # which makes the capture try out the steps before it, on this rank alone
            torch.bincount(nums * 0)
    for active in (TOKENS, RANK):
        x.copy_(whole(TOKENS, WIDTH)), ids.copy_(choices()), mask.copy_(torch.arange(TOKENS) < active)
        graph.replay()
        assert torch.equal(y, (2 * x + (ids // LOCAL).sum(1, keepdim=True)) * mask[:, None])
        assert torch.equal(share, scattered(y[:4, :3].contiguous()))


def test_one_ranks_mistake_is_an_error_on_all():
    x, ids = whole(TOKENS, WIDTH), choices()
    elsewhere = "" if RANK == LAST else f"rank {LAST} of the group failed: "
    with pytest.raises(RuntimeError, match=f"{elsewhere}expert_ids must be from 0 to {EXPERTS - 1}"):
        through_experts(x, ids + EXPERTS * (RANK == LAST), ones(TOKENS, 2))
    with pytest.raises(dist.DistBackendError, match=f"dispatch_v2, but rank {LAST} called barrier"):
        dist.barrier() if RANK == LAST else through_experts(x, ids, ones(TOKENS, 2))
    dist.all_reduce(total := ones(1))
    assert total.item() == SIZE

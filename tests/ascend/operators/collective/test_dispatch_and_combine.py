import pytest
import torch

from tests.ascend import mx_oracle
from tests.ascend.mx_oracle import E2M1, E4M3, E5M2, dirty_950, randn  # noqa: F401
from tests.ascend.operators.collective.threads import errors_on_ranks, names, on_ranks
from uncann.ascend.dtypes import CONSTANTS
from uncann.ascend.operators.quant import hifloat8
from uncann.bench.compare import assert_same_bits

npu = torch.ops.npu
dispatch, combine = npu.npu_moe_distribute_dispatch_v2, npu.npu_moe_distribute_combine_v2


def choices(tokens, experts, k=2):
    return torch.rand(tokens, experts).argsort(1)[:, :k].int()


def assert_rounded_once(found, exact):
    """Half a step of bfloat16, and the error of a few float32 sums of terms near 10."""
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-5)


def arrivals(ids, masks, size, rank, per_rank, shared=0, shared_ranks=0):
    """By a rank's expert, and by sender: the (sender, token, choice) that come. A shared one has no choice."""
    if rank < shared_ranks:
        replicas = shared_ranks // shared
        tokens = [[(s, t, None) for t, row in enumerate(masks[s]) if row.any()] for s in range(size)]
        return [[found * (s % replicas == rank % replicas) for s, found in enumerate(tokens)]]
    own = range((rank - shared_ranks) * per_rank, (rank - shared_ranks + 1) * per_rank)
    return [[[(s, t, j) for t, j in ((ids[s] == e) & masks[s]).nonzero().tolist()] for s in range(size)] for e in own]


LAYOUTS = {
    "plain": {"size": 2, "experts": 6},
    "first version": {"size": 4, "experts": 8, "first": True},
    "uneven batches": {"size": 3, "experts": 3, "tokens": [1, 5, 3]},
    "token mask": {"size": 2, "experts": 4, "mask": lambda rank, n: torch.arange(n) < 3 * rank},
    "choice mask": {"size": 2, "experts": 4, "mask": lambda rank, n: torch.rand(n, 2) < 0.6, "special": (1, 2, 2)},
    "replicas": {"size": 4, "experts": 4, "shared": (1, 2), "mask": lambda rank, n: torch.rand(n, 2) < 0.5},
    "two shared": {"size": 3, "experts": 3, "shared": (2, 2)},
    "lost rank": {"size": 4, "experts": 8, "left": [3, 0, 2]},
}


@pytest.mark.parametrize("case", LAYOUTS.values(), ids=LAYOUTS)
def test_tokens_reach_their_experts_and_come_back_weighted(case):
    """Routed expert e multiplies by 2^(e % 3), and shared expert e by -2^e, which bfloat16 does exactly."""
    whole, (shared, shared_ranks), special = case["size"], case.get("shared", (0, 0)), case.get("special", (0, 0, 0))
    per_rank, members = case["experts"] // (whole - shared_ranks), case.get("left", range(whole))
    size = len(members)
    experts, counts = per_rank * (size - shared_ranks), case.get("tokens", [5] * size)
    x, ids = [randn(n, 8) for n in counts], [choices(n, experts + sum(special)) for n in counts]
    weights, constants = [torch.rand(n, 2) for n in counts], randn(3, 2, 8)
    given = [case["mask"](rank, n) if "mask" in case else None for rank, n in enumerate(counts)]
    masks = [(i >= 0) if m is None else m.view(len(i), -1).expand_as(i) for i, m in zip(ids, given, strict=True)]
    ids = [i.masked_fill(~m, -7) for i, m in zip(ids, masks, strict=True)]
    common = {"shared_expert_num": shared, "shared_expert_rank_num": shared_ranks, "global_bs": 5 * whole}
    if any(special):
        common |= dict(zip(("zero_expert_num", "copy_expert_num", "const_expert_num"), special, strict=True))
    if "left" in case:
        common["elastic_info"] = torch.tensor([1, 3, 0, 6, 1, -1, 2, 0, 3, 0, 2, -1]).int()
    first = (npu.npu_moe_distribute_dispatch, npu.npu_moe_distribute_combine)
    send, bring = first if "first" in case else (dispatch, combine)

    def run(member, name):
        rank = members.index(member)
        group, options = (name, whole, member, case["experts"]), common | {"x_active_mask": given[rank]}
        sent = send(x[rank], ids[rank], *group, expert_scales=weights[rank], expert_token_nums_type=rank % 2, **options)
        rows, _, assist, nums, running, _, row_weights = sent

        by_expert = arrivals(ids, masks, size, rank, per_rank, shared, shared_ranks)
        came = [copy for senders in by_expert for copies in senders for copy in copies]
        assert rows.tolist() == [x[s][t].tolist() for s, t, _ in came] + [[0] * 8] * (len(rows) - len(came))
        assert row_weights[: len(came)].tolist() == [1 if j is None else weights[s][t, j] for s, t, j in came]
        table = torch.tensor([[len(copies) for copies in senders] for senders in by_expert])
        assert running[: table.numel()].tolist() == table.flatten().cumsum(0).tolist()
        assert nums.tolist() == (table.sum(1) if rank % 2 else table.sum(1).cumsum(0)).tolist()

        results = torch.full_like(rows, torch.nan)
        for row, (s, t, j) in enumerate(came):
            factor = -(2 ** (rank * shared // shared_ranks)) if j is None else 2 ** (ids[s][t, j] % 3)
            results[row] = rows[row] * factor
        if any(special):
            options |= {"ori_x": x[rank], "shared_expert_x": x[rank][None], "const_expert_v": constants[2]}
            options |= {"const_expert_alpha_1": constants[0], "const_expert_alpha_2": constants[1]}
        return bring(results, ids[rank], assist, running, weights[rank], *group, **options)

    for rank, found in enumerate(on_ranks(whole, run, members)):
        own = x[rank].double()
        exact = own * any(special) - own * (2**shared - 1) * masks[rank].any(1, keepdim=True)
        for t, j in masks[rank].nonzero().tolist():
            if (e := int(ids[rank][t, j])) < experts:
                exact[t] += weights[rank][t, j] * own[t] * 2 ** (e % 3)
            elif (c := e - experts - special[0] - special[1]) >= 0:
                exact[t] += weights[rank][t, j] * (constants[0, c] * own[t] + constants[1:, c].double().prod(0))
            elif e >= experts + special[0]:
                exact[t] += weights[rank][t, j] * own[t]
        assert_rounded_once(found, exact)


def test_a_pair_of_ranks_shares_its_rows_and_adds_its_results(found):
    """Thread `2 * ep + tp`. Rank `tp` of a pair multiplies by `1 + 2 * tp`, so their sum is four times the row."""
    x, ids = torch.randint(-8, 8, (4, 5, 8)).bfloat16(), [choices(5, 2, 1) for _ in range(4)]
    ep_names, tp_names = ([names(2, f"{kind}{index}") for index in range(2)] for kind in ("ep", "tp"))

    def run(thread, _):
        ep, tp = divmod(thread, 2)
        group = (ep_names[tp][ep], 2, ep, 2)
        pair = {"group_tp": tp_names[ep][tp], "tp_world_size": 2, "tp_rank_id": tp}
        rows, _, assist, nums, running, told, _ = dispatch(x[thread], ids[thread], *group, **pair)
        halves = [torch.cat([x[s][ids[s][:, 0] == ep] for s in (half, half + 2)]) for half in range(2)]
        assert told.tolist() == [len(half) for half in halves] and nums.tolist() == [told.sum()]
        assert len(rows) == 20 and torch.equal(rows[: told.sum()], torch.cat([halves[tp], halves[1 - tp]]))
        results = rows * (1 + 2 * tp)
        return combine(results, ids[thread], assist, running, torch.ones(5, 1), *group, tp_send_counts=told, **pair)

    assert torch.equal(torch.stack(on_ranks(4, run)), 4 * x)
    ids[3] = ids[3] + 2
    assert all("expert_ids must be from 0 to 1" in error for error in errors_on_ranks(4, run))


def sent_alone(x, experts=1, **options):
    """Token t chooses expert `t % experts`."""
    return dispatch(x, (torch.arange(len(x))[:, None] % experts).int(), "alone", 1, 0, experts, **options)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.int8, 127), (torch.float8_e5m2, 57344)], ids=str)
def test_a_scale_for_each_token_after_its_experts_smoothing(dtype, largest):
    x, smoothing = randn(3, 40), torch.rand(3, 40)
    x[2] = 0
    rows, scales, *_ = sent_alone(x, 3, scales=smoothing, quant_mode=2, y_dtype=dtype)
    values = x[:2].float() * smoothing[:2]
    ratios = (largest / values.abs().amax(1, keepdim=True).double()).float()
    assert_same_bits(rows[:2], ((values * ratios).round() if dtype == torch.int8 else values * ratios).to(dtype))
    assert scales.tolist() == [*(1 / ratios[:, 0].double()).float().tolist(), 0] and not rows[2].float().any()


def test_shared_experts_come_first_in_the_smoothing():
    x, smoothing = torch.ones(1, 4).bfloat16(), torch.tensor([[1.0], [2], [3]]).expand(3, 4)
    options = {"scales": smoothing, "quant_mode": 1, "shared_expert_rank_num": 1}
    found = on_ranks(2, lambda rank, name: dispatch(x, torch.tensor([[1 - rank]]).int(), name, 2, rank, 2, **options))
    assert [results[0][:, 0].tolist() for results in found] == [[1, 1], [2, 3]]


def test_static_scales_groups_and_hifloat8():
    x = randn(2, 160)
    for scales in (torch.tensor([50.0]), 90 * torch.rand(160)):
        assert_same_bits(sent_alone(x, scales=scales, quant_mode=1)[0], (x * scales).round().clamp(-128, 127).char())
    assert_same_bits(sent_alone(x, y_dtype=CONSTANTS["hifloat8"])[0], hifloat8.encode(x))
    rows, scales, *_ = sent_alone(x, quant_mode=3, y_dtype=torch.float8_e4m3fn)
    for index, group in enumerate(x.float().split(128, 1)):
        amax = group.abs().amax(1, keepdim=True)
        assert_same_bits(rows.split(128, 1)[index], (group * (448 / amax.double()).float()).to(torch.float8_e4m3fn))
        assert_same_bits(scales[:, index], amax[:, 0] * torch.tensor(1 / 448))


@pytest.mark.parametrize(("mode", "dtype"), [(4, E4M3), (4, E2M1), (5, E4M3)])
def test_mx_tokens_and_those_that_come_quantised(mode, dtype):
    x = randn(2, 96) * torch.tensor([[1], [1e-6]]).bfloat16()
    rule = {"scale_alg": 1, "max_low_bound": 1e-4} if mode == 5 else {}
    codes, pairs = mx_oracle.quantize(x, dst_type=dtype, **rule)
    quantised = sent_alone(x, quant_mode=mode, y_dtype=dtype)
    again = sent_alone(codes, scales=pairs.flatten(1), x_dtype=dtype, scales_dtype=CONSTANTS["float8_e8m0fnu"])
    for rows, scales, *_ in (quantised, again):
        assert torch.equal(rows.view(torch.uint8), codes)
        assert_same_bits(scales, pairs.flatten(1).view(torch.float8_e8m0fnu))


def test_the_910b_passes_packed_int4_through(monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    x, scales = torch.randint(-(2**31), 2**31, (3, 32), dtype=torch.int32), torch.rand(3)
    rows, found, *_ = sent_alone(x, 2, scales=scales)
    assert torch.equal(rows, x[[0, 2, 1]]) and torch.equal(found, scales[[0, 2, 1]])


@pytest.mark.parametrize("mode", [2, 3, 4])
def test_results_are_quantised_for_the_way_back(mode):
    rows, _, assist, _, running, *_ = sent_alone(x := randn(2, 64))
    ids = torch.zeros(2, 1).int()
    found = combine(rows, ids, assist, running, torch.empty(0), "alone", 1, 0, 1, comm_quant_mode=mode)
    if mode == 2:
        blocks = x.float().view(-1, 8)
        scales = blocks.abs().amax(1, keepdim=True) * torch.tensor(1 / 127)
        expected = (blocks / scales).half().round().float() * scales.bfloat16().float()
    else:
        codes, pairs = mx_oracle.quantize(x, dst_type=E5M2 if mode == 3 else E4M3)
        values = codes.view(torch.float8_e5m2 if mode == 3 else torch.float8_e4m3fn).float()
        expected = values.view(-1, 32) * 2.0 ** (pairs.view(-1, 1).float() - 127)
    assert torch.equal(found, expected.view(2, 64).bfloat16())


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


FAULTS = [
    (dispatch, {"expert_ids": integers([0, 2], [0, 1])}, "expert_ids must be from 0 to 1, got 2"),
    (dispatch, {"expert_ids": integers([0, -1], [0, 1])}, "expert_ids must be from 0 to 1, got -1"),
    (dispatch, {"expert_ids": integers([1, 1], [1, 1])}, "must send at most 4 rows to a rank"),
    (dispatch, {"x_active_mask": torch.tensor([False, True])}, "every True before any False"),
    (dispatch, {"ep_rank_id": 0}, "ep_rank_id must be this process's rank in group_ep, 1, got 0"),
    (dispatch, {"global_bs": 2}, "global_bs must be 0, or at least BS times W, 4, got 2"),
    (dispatch, {"moe_expert_num": 4}, "moe_expert_num must be the same on all ranks, got 2 on rank 0 and 4 on rank 1"),
    (dispatch, {"x": torch.ones(2, 9).bfloat16()}, "the rows that are sent must be the same on all ranks"),
    (combine, {"ep_send_counts": integers(2, 5)}, "ep_send_counts must be a running sum of at most the 4 rows"),
    (combine, {"ep_send_counts": integers(3, 2)}, "ep_send_counts must be a running sum"),
    (combine, {"ep_send_counts": integers(2, 3)}, "must choose expert 0 of rank 1 for the 1 rows"),
    (combine, {"assist_info_for_combine": integers(0, 0, 1, 2)}, "assist_info_for_combine must be what dispatch gave"),
]


def test_one_ranks_mistake_is_an_error_on_all_and_the_group_goes_on():
    x, ids = torch.ones(2, 8).bfloat16(), integers([0, 1], [0, 1])
    back = {"expand_x": x.repeat(2, 1), "assist_info_for_combine": integers(0, 0, 1, 1)}
    own = {dispatch: {"x": x}, combine: back | {"ep_send_counts": integers(2, 4), "expert_scales": torch.ones(2, 2)}}

    def call(operator, rank, name, changes):
        group = {"group_ep": name, "ep_world_size": 2, "ep_rank_id": rank, "moe_expert_num": 2}
        return operator(**own[operator] | group | {"expert_ids": ids} | (changes if rank else {}))

    for operator, changes, message in FAULTS:
        errors = errors_on_ranks(2, lambda rank, name, o=operator, c=changes: call(o, rank, name, c))
        assert all(message in error for error in errors), errors
    errors = errors_on_ranks(2, lambda rank, name: call((dispatch, combine)[rank], rank, name, {}))
    assert all("but rank 1 called npu_moe_distribute_combine_v2" in error for error in errors)
    waits = torch.full((2,), 5)
    results = on_ranks(2, lambda rank, name: call(combine, rank, name, {"performance_info": waits}))
    assert all(torch.equal(result, 2 * x) for result in results) and waits[0] > 5 == waits[1]


def test_a_name_or_a_numbering_that_no_group_has():
    with pytest.raises(RuntimeError, match="group_ep must be a name from get_hccl_comm_name"):
        dispatch(randn(1, 8), integers([0]), "unknown", 2, 0, 2)
    for info in ([1, 1, 0, 1, 0, 3], [1, 2, 0, 1, 0, 0], [1, 1, 0, 2, 0, 0], [1, 1, 1, 1, 0, 0]):
        with pytest.raises(RuntimeError, match="elastic_info must"):
            sent_alone(randn(1, 8), elastic_info=integers(*info))

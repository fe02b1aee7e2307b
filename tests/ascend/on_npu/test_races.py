"""Races under `--strict`: each is found with both of its accesses, and its cure gives no alarm."""

import copy
import itertools
import os
import pickle
import random
import sys
import tracemalloc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.ascend.aclnn import calls
from uncann import ascend
from uncann.ascend import aclnn
from uncann.ascend.device.races import accesses, clocks

npu = torch.npu


@pytest.fixture(autouse=True)
def strict(be_strict):
    x = torch.ones(2, device="npu")
    (x + x).mul_(2).add_(1).sum()  # so that the fast path has them
    be_strict()


def race(rule):
    return pytest.raises(RuntimeError, match=rf"(?s)races with.*rule race\.{rule}")


def ready(*shape):
    x = torch.ones(*shape, device="npu")
    npu.synchronize()
    return x


def test_the_error_has_both_accesses_and_the_missing_wait():
    x, side = ready(4), npu.Stream()
    y, line = x + x, sys._getframe().f_lineno
    with race("streams") as error, npu.stream(side):
        y.sum()
    text, stream = str(error.value), f"stream {side.npu_stream:#x} of npu:0"
    assert f"aten.add.Tensor writes bytes 0 to 16 on the default stream of npu:0, at {__file__}:{line}\n" in text
    assert f"aten.sum.default reads bytes 0 to 16 on {stream}, at {__file__}:{line + 2}\n" in text
    assert f"to make {stream} wait for the default stream" in text


def by_item(first, second):
    with npu.stream(first):
        torch.ones(1, device="npu").item()


def through_a_third(first, second):
    (third := npu.Stream()).wait_stream(first)
    second.wait_stream(third)


CURES = [
    lambda first, second: second.wait_stream(first),
    lambda first, second: second.wait_event(first.record_event()),
    lambda first, second: first.record_event().synchronize(),
    lambda first, second: first.record_event().query(),
    lambda first, second: first.synchronize(),
    lambda first, second: first.query(),
    lambda first, second: npu.synchronize(),
    by_item,
    through_a_third,
]


@pytest.mark.parametrize("from_default", [False, True])
@pytest.mark.parametrize("uses", ["rw", "wr", "ww"])
def test_streams_need_a_wait(uses, from_default):
    first, second = (npu.default_stream(), npu.Stream())[:: 1 if from_default else -1]
    before, after = ({"r": torch.sum, "w": lambda x: x.mul_(2)}[use] for use in uses)
    for cure in CURES:
        x, early = ready(4), first.record_event()
        with npu.stream(first):
            before(x)
        second.wait_event(early)
        with race("streams"), npu.stream(second):
            after(x)
        cure(first, second)
        with npu.stream(second):
            after(x)


def test_what_touches_other_bytes_or_only_reads_is_no_race(found):
    x, shared, rows, norm = ready(4, 6), ready(2, 3), torch.arange(4).npu(), torch.nn.BatchNorm1d(3).npu().eval()
    uses = [
        lambda half: x.chunk(2)[half].add_(1),
        lambda half: x.chunk(2, 1)[half].add_(1),
        lambda half: x[:, half::2].add_(1),
        lambda half: x.index_fill_(0, rows[half::2], 1),
        lambda half: torch.zeros_like(x) if half else x.add_(1),
        lambda half: norm(shared),
    ]
    for use, order in itertools.product(uses * 2, (1, -1)):
        npu.synchronize()
        for half, stream in enumerate((npu.default_stream(), npu.Stream())[::order]):
            with npu.stream(stream), torch.no_grad():
                use(half)
    assert not found()


def test_extents_overlap_exactly_when_two_matrices_do():
    choose, cells = random.Random(0), torch.arange(48).view(6, 8)

    def part():
        return cells[
            tuple(
                slice(choose.randrange(n), choose.randint(1, n), step)
                for n, step in zip((6, 8), (choose.randint(1, 2), 1), strict=True)
            )
        ]

    for a, b in ((part(), part().T) for _ in range(1000)):
        if a.numel() and b.numel():
            assert accesses.extent_of(a).overlaps(accesses.extent_of(b)) == torch.isin(a, b.flatten()).any()


def test_a_resized_storage_is_other_memory(found):
    x = ready(4).add_(1)
    x.untyped_storage().resize_(0)
    with npu.stream(npu.Stream()):
        x.untyped_storage().resize_(16)
        x.fill_(1)
    assert not found()


READS = [
    torch.Tensor.tolist,
    lambda t: t.numpy().tolist(),
    lambda t: t.numpy()[1],
    lambda t: t.numpy().sum(),
    lambda t: t[1].item(),
    lambda t: int(t.view(2, 2)[0, 0]),
    lambda t: torch.cat([torch.ones(1), t]),
    lambda t: t.detach() + 1,
    lambda t: [each.item() for each in t],
    lambda t: t.double(),
    copy.deepcopy,
    repr,
]


def test_an_array_may_be_taken_before_the_wait_and_used_after_it(found):
    array = (ready(4) * 0 + 2).to("cpu", non_blocking=True).numpy()
    part = array[:2]
    npu.current_stream().synchronize()
    assert (array + 1).tolist() == [3] * 4 and part.tolist() == [2] * 2 and not found()


@pytest.mark.parametrize("read", READS)
def test_the_host_must_wait_for_a_non_blocking_copy(read):
    x, buffer = ready(4), torch.zeros(8).pin_memory()
    for copied in (lambda: x.to("cpu", non_blocking=True), lambda: buffer[:4].copy_(x, non_blocking=True)):
        target = copied()
        assert target.shape == (4,) and buffer[4:].tolist() == [0] * 4
        with race("host"):
            read(target)
        npu.current_stream().synchronize()
        read(target)
        assert type(target) is type(buffer) is torch.Tensor


def test_a_pinned_source_may_be_read_and_not_overwritten():
    source = torch.ones(8).pin_memory()
    x = source[:4].to("npu", non_blocking=True)
    source[4:] = source.sum()
    assert type(pickle.loads(pickle.dumps(source))) is torch.Tensor
    with race("host"):
        source[0] = 2
    assert x.sum().item() == 4
    source[0] = 2


def test_copies_that_wait_or_keep_their_order_are_no_race(found):
    x, pageable, gaps = ready(4), torch.zeros(4), torch.zeros(8).pin_memory()[::2]
    assert pageable.copy_(x, non_blocking=True).tolist() == gaps.copy_(x, non_blocking=True).tolist() == [1] * 4
    x.copy_(pageable, non_blocking=True)
    pageable.zero_()
    assert x.to("cpu", non_blocking=True).to("npu", non_blocking=True).tolist() == [1] * 4
    assert (x + x).to(f"npu:{npu.device_count() - 1}").tolist() == [2] * 4 and not found()


@pytest.mark.parametrize("waits", [True, False])
def test_a_prefetching_loader(waits):
    model, side = torch.nn.Linear(4, 1).npu(), npu.Stream()

    def train():
        for batch in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2, pin_memory=True):
            with npu.stream(side):
                batch = batch.to("npu", non_blocking=True)
            if waits:
                npu.current_stream().wait_stream(side)
            model(batch).sum().backward()

    if waits:
        train()
        assert model.bias.grad.item() == 8
    else:
        with race("streams"):
            train()


def test_backward_runs_on_the_streams_of_its_forward():
    weight, side = ready(4).requires_grad_(), npu.Stream()
    with npu.stream(side):
        loss = (weight * 2).exp().sum()
    loss.backward()
    with npu.stream(side):
        assert weight.grad.sum().item() > 0


@pytest.fixture
def world():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_collective_needs_its_wait_on_the_stream_that_goes_on(world):
    x, out = ready(4), ready(4)
    work = dist.all_gather([out], x, async_op=True)
    x.sum()
    for use in (out.sum, x.zero_):
        with race("collective"):
            use()
    with npu.stream(npu.Stream()):
        work.wait()
        out.sum()
    with race("collective"):
        out.sum()
    work.wait()
    assert out.sum().item() == 4


def test_other_ways_to_wait_for_a_collective(world):
    x = ready(4)
    dist.all_reduce(x)
    dist.all_reduce(x.add_(1), async_op=True).get_future().wait()
    assert (functional.all_reduce(x + 1, "sum", world) + 1).tolist() == [4] * 4
    with npu.stream(npu.Stream()):
        x.add_(1)
    with race("streams"):
        dist.all_reduce(x)


def test_a_copy_back_through_aclnn():
    aclnn.aclrtSetDevice(0)
    (stream, _), (other, _), host = aclnn.aclrtCreateStream(), aclnn.aclrtCreateStream(), torch.zeros(2, 8)
    x, y = calls.OnDevice(torch.ones(2, 16)), calls.OnDevice(torch.zeros(2, 8))
    back = host.data_ptr(), 64, y.address, 64, 2

    def launch():
        *_, executor, status = aclnn.aclnnSwiGluGetWorkspaceSize(x.handle, -1, y.handle)
        assert status == aclnn.aclnnSwiGlu(0, 0, executor, stream) == 0

    launch()
    for early in (lambda: aclnn.aclrtMemcpy(*back), lambda: aclnn.aclrtMemcpyAsync(*back, other)):
        assert early() != 0 and "races with aclnnSwiGlu" in aclnn.aclGetRecentErrMsg()
    assert aclnn.aclrtSynchronizeStream(stream) == aclnn.aclrtMemcpy(*back) == 0
    launch()
    assert aclnn.aclrtMemcpyAsync(*back, stream) == aclnn.aclrtMemcpy(*back) == 0 and host.all()
    assert aclnn.aclrtFree(x.address) == aclnn.aclrtFree(y.address) == 0


@pytest.mark.parametrize(("allowed", "is_strict"), [("race.*", True), ("race.streams", True), ("", False)])
def test_races_can_be_allowed(allowed, is_strict, monkeypatch, found):
    monkeypatch.setitem(os.environ, "UNCANN_ALLOW", allowed)
    ascend.install(strict=is_strict)
    x = ready(4).add_(1)
    with npu.stream(npu.Stream()):
        x.add_(1)
    assert not found() and clocks.on == (allowed == "race.streams")


@pytest.mark.slow
def test_memory_stays_flat():
    x, source, sizes = ready(4096), torch.ones(1).pin_memory(), []
    tracemalloc.start()
    for _ in range(2):
        for place in range(1500):
            (side := npu.Stream()).wait_stream(npu.current_stream())
            with npu.stream(side):
                x[place : place + 1].copy_(source, non_blocking=True)
            npu.current_stream().wait_stream(side)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000


@pytest.mark.filterwarnings("ignore:CAUTION")
@pytest.mark.parametrize(
    "wait",
    [lambda x: npu.empty_cache(), lambda x: torch.hypot(x, x), torch.compile(lambda x: (x + 1).cpu())],
    ids=["empty_cache", "a fallback", "a compiled copy"],
)
def test_what_else_makes_the_host_wait(wait):
    x = ready(4)
    wait(x)  # to compile it
    copied = x.to("cpu", non_blocking=True)
    with race("host"):
        copied.tolist()
    wait(x)
    assert copied.tolist() == [1] * 4

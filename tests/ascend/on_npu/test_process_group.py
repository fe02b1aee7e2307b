"""Starting a group, in a world of one. ../programs/ranks.py has the collectives."""

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from uncann.ascend.device.distributed import calls, rules

NPU = torch.device("npu")


@pytest.mark.parametrize(("backend", "devices"), [(None, ["npu", "cpu"]), ("hccl", ["npu:1"]), ("gloo", ["cpu"])])
def test_each_backend_serves_its_devices(backend, devices, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for group in (None, dist.new_group([0])):
            for device in devices:
                dist.all_gather_into_tensor(x := torch.zeros(2, device=device), x + 1, group)
                assert x.tolist() == [1, 1]
            dist.barrier(group)
    finally:
        dist.destroy_process_group()
    assert dist.is_hccl_available() and dist.get_default_backend_for_device("npu") == dist.Backend.HCCL == "hccl"


@pytest.fixture
def world():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_communicator_has_a_name_once_it_is_used(world):
    backend = world._get_backend(NPU)
    assert isinstance(backend, ProcessGroupHCCL) and backend.get_hccl_comm_name(0, init_comm=False) == ""
    dist.barrier()
    assert backend.get_hccl_comm_name(0, init_comm=False) == f"group_name_{world.group_name}"
    with pytest.raises(RuntimeError, match="already named"):
        backend._set_hccl_comm_name("late")
    with pytest.raises(RuntimeError, match="Invalid rank -1"):
        backend.get_hccl_comm_name(-1)

    backend = dist.new_group()._get_backend(NPU)
    for name in ("", "x" * 128):
        with pytest.raises(RuntimeError, match="must have 1 to 127 bytes"):
            backend._set_hccl_comm_name(name)
    backend._set_hccl_comm_name("experts")
    assert backend.get_hccl_comm_name(0) == "experts"


def test_groups_that_a_program_constructs_have_names_of_their_own():
    groups = [ProcessGroupHCCL(dist.HashStore(), 0, 1) for _ in range(2)]
    first, second = (group.get_hccl_comm_name(0) for group in groups)
    x = torch.ones(2, 2).half().npu()
    assert first != second and torch.equal(torch.ops.npu.npu_mm_all_reduce_base(x, x, second), 2 * x)


def test_a_group_keeps_a_copy_of_its_options(world):
    (options := ProcessGroupHCCL.Options()).hccl_config = {"hccl_buffer_size": 300}
    kept = dist.new_group(pg_options=options)._get_backend(NPU).options
    options.hccl_config.clear()
    assert kept.hccl_config == {"hccl_buffer_size": 300} and kept.global_ranks_in_group == [0]


def test_a_graph_does_not_replay_a_collective_on_a_freed_tensor(world):
    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_held_memory_is_held_once_and_only_while_it_is_needed():
    """A bucket goes through a collective on every step."""
    call = calls.GroupCall("all_reduce", [x := torch.arange(4.0).npu()], [])
    first, second = (calls.held(call, calls.on_host(call))[0][0] for _ in range(2))
    owner = StorageWeakRef(first.untyped_storage())
    assert owner == StorageWeakRef(second.untyped_storage()) and first.data_ptr() == x.data_ptr()
    x.untyped_storage().resize_(0)
    assert first.tolist() == [0, 1, 2, 3]
    del first, second
    assert owner.expired()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, device="npu").to(dtype)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: dist.all_reduce(ones(2, 3).T), "contiguous"),
        (lambda: dist.broadcast(ones(4)[::2], 0), "contiguous"),
        (lambda: dist.all_gather([ones(4)[::2]], ones(2)), "contiguous"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.float64)), "reduced_dtype"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.float8_e4m3fn)), "reduced_dtype"),
        (lambda: dist.reduce_scatter(ones(2, dtype=torch.uint8), [ones(2, dtype=torch.uint8)]), "reduced_dtype"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.int32), dist.ReduceOp.BOR), "operation"),
        (lambda: dist.broadcast(ones(2, dtype=torch.uint8).view(torch.float8_e8m0fnu), 0), "dtype"),
        (lambda: rules.check(calls.GroupCall("recv", [ones(2)], [])), "any_source"),
    ],
)
def test_what_hccl_refuses_is_a_finding(call, rule, world, found, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend910B")
    monkeypatch.setenv("UNCANN_ALLOW", "aten.*")
    call()
    assert found() == [f"hccl.{rule}"]
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.raises(RuntimeError, match=f"hccl.{rule}"):
        call()


def test_what_hccl_takes_is_no_finding(world, found, monkeypatch):
    monkeypatch.setenv("UNCANN_CHIP", "Ascend950")
    monkeypatch.setenv("UNCANN_ALLOW", "aten.*")
    for dtype in (torch.float64, torch.bool, torch.int16):
        dist.all_reduce(ones(2, dtype=dtype))
    dist.broadcast(ones(2, dtype=torch.float8_e5m2), 0)
    dist.all_gather([ones(3, 2).T], ones(2, 3))
    assert found() == []

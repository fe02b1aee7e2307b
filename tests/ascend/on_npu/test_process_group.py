"""Starting a group, in a world of one. ../programs/ranks.py has the collectives."""

import pytest
import torch
import torch.distributed as dist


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


def test_ranks_on_another_machine_are_refused():
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    (store := dist.HashStore()).set("host", "another machine")
    with pytest.raises(RuntimeError, match="ranks of one machine"):
        ProcessGroupHCCL(store, 1, 2, dist.default_pg_timeout)

"""With CUDA as the npu's backing, "hccl" is NCCL."""

import pytest
import torch

from tests.support import run_python

pytestmark = [pytest.mark.triton, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

PROGRAM = """
import copy, uncann
uncann.ascend.install(device="cuda")
import torch, torch.distributed as dist, torch_npu

torch.npu.set_device(0)
options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
options.hccl_config = {"hccl_buffer_size": 200}
dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1, pg_options=options)
assert dist.get_backend() == "nccl"
x = torch.arange(4.0).npu()
dist.all_gather_into_tensor(y := torch.zeros(4, device="npu:0"), x)
dist.all_reduce(y, group=dist.new_group([0], backend="cpu:gloo,npu:hccl"), async_op=True).wait()
assert y.is_cuda and torch.equal(x, y)

plain = torch.nn.Linear(4, 2)
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain).to("npu:0"), device_ids=[0])
for module, data in ((plain, x.cpu()), (model, x)):
    module(data).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
torch.testing.assert_close(model.module.weight.cpu(), plain.weight)
dist.destroy_process_group()
"""


def test_a_collective_and_a_ddp_step_over_nccl():
    run_python(PROGRAM, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")

"""A program that knows only CUDA, but for one import."""

import io
import threading

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint

EARLY = torch.device("cuda:1")

from torch_npu.contrib import transfer_to_npu  # noqa: E402, F401

assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and "Ascend" in torch.cuda.get_device_name("cuda:0")
torch.cuda.set_device("cuda:1")
torch.cuda.manual_seed_all(0)
torch.save(torch.ones(2), file := io.BytesIO())
tensors = [torch.ones(2).cuda(), torch.ones(2).cuda(EARLY), torch.ones(2).to("cuda"), torch.ones(2).to(EARLY)]
tensors += [torch.ones(2, device="cuda:1"), torch.rand(2, generator=torch.Generator("cuda"), device=EARLY)]
tensors += [nn.Linear(2, 2).cuda().bias, nn.Linear(2, 2).to("cuda").bias, nn.Linear(2, 2, device="cuda").bias]
tensors += [torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in ("cuda:1", EARLY)]
torch.save(torch.ones(2).cuda(0), file := io.BytesIO())
tensors.append(torch.load(io.BytesIO(file.getvalue()), map_location={"cuda:0": "cuda:1"}))
thread = threading.Thread(target=lambda: tensors.append(torch.ones(2, device=torch.device("cuda", 1))))
thread.start(), thread.join()
assert [(str(t.device), t.is_cuda) for t in tensors] == [("npu:1", True)] * 13, tensors
assert not torch.ones(2).is_cuda and torch.cuda.memory_allocated() > 0
assert torch.cuda.is_initialized()
with pytest.warns(UserWarning, match="no compute capability"):
    assert torch.cuda.get_device_capability() is None and "npu:1" in torch.cuda.memory_summary()
assert str(torch.cuda.FloatTensor([1]).device) == "npu:1" and torch.cuda.DoubleTensor(2).dtype == torch.float32
assert tensors[0].untyped_storage().is_cuda and torch.cuda.default_generators[1].initial_seed() == 0
assert nn.LazyLinear(2).cuda()(tensors[0]).is_cuda and torch.get_device_module("cuda") is torch.npu
assert torch.profiler.schedule(wait=0, active=1)(0) == torch.profiler.ProfilerAction.RECORD_AND_SAVE


@torch.jit.script
def names_cuda(x):
    return x + torch.ones(2, device="cuda")


@torch.jit.script
def doubled(x):
    return x * 2


assert doubled(names_cuda(tensors[0])).tolist() == [4, 4] and isinstance(doubled, torch.jit.ScriptFunction)


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x @ x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return grad * torch.full((), 2.0, device="cuda")


x = torch.ones(1, 1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
with torch.cuda.amp.autocast(dtype=torch.bfloat16):
    assert torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == torch.bfloat16
    y = Square.apply(x)
assert y.dtype == torch.float32 and torch.autograd.grad(y, x)[0].item() == 2 and not torch.is_autocast_enabled()
for reentrant in (False, True):
    checkpoint(lambda x: x * torch.tensor(3).to("cuda"), x, use_reentrant=reentrant).backward()
assert x.grad.item() == 6

with torch.cuda.stream(side := torch.cuda.Stream(device="cuda")), torch.cuda.device(EARLY):
    assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream) and torch.cuda.current_stream() is side
    torch.cuda.Event().record()

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=EARLY)
assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "hccl"
assert dist.init_device_mesh("cuda", (1,)).device_type == "npu"
model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[1])
optimizer, data = torch.optim.AdamW(model.parameters(), lr=0.1), torch.ones(32, 2)
scalers = torch.cuda.amp.GradScaler(64), torch.amp.GradScaler("cuda", 64)
for scaler, autocast in zip(scalers, (torch.cuda.amp.autocast, lambda: torch.autocast("cuda")), strict=True):
    before = model.module.bias.item()
    for batch in torch.utils.data.DataLoader(data, 8, pin_memory=True):
        with autocast():
            y = model(batch.cuda(non_blocking=True))
        optimizer.zero_grad()
        scaler.scale(y.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert y.dtype == torch.float16 and scaler.is_enabled() and model.module.bias.item() < before - 0.3
torch.cuda.synchronize()
dist.destroy_process_group()

activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
with torch.profiler.profile(activities=activities) as profile:
    tensors[0].relu()
assert "aten::relu" in profile.key_averages().table()
compiled = torch.compile(lambda x: x + torch.ones(2, device="cuda") * torch.cuda.is_available(), fullgraph=True)
y = compiled(tensors[0])
assert y.device.type == "npu" and y.tolist() == [2, 2]


def _count(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.arange(0, BLOCK))


count = triton.autotune([triton.Config({"BLOCK": 4}, warps) for warps in (1, 2)], key=[])(triton.JITFunction(_count))
count[(1,)](y := torch.zeros(4, dtype=torch.int32, device="cuda"))
assert y.tolist() == [0, 1, 2, 3] and triton.runtime.driver.active.get_current_target().backend == "npu"
print("transferred")

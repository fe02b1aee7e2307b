"""Compiles code that calls its device by another name: "cuda" for the npu, or "npu" for the CPU."""

import sys

import torch

import uncann
from uncann.ascend.device import private

if (name := sys.argv[1]) == "npu":  # as with `--device cuda`, which needs a GPU
    private._storage_fields = lambda: None
uncann.ascend.install()
if name == "cuda":
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

module = getattr(torch, name)
module.init()


def product(x, autocast):
    with autocast:
        return x[None] @ x[:, None]


CASES = {
    "len": lambda x: x * len(x),
    "to": lambda x: x.cpu().to(name),
    "method": lambda x: getattr(x.cpu(), name)(),
    "factory": lambda x: x + torch.ones(3, device=name),
    "state": lambda x: x + module.is_available() + module.is_initialized() + module.current_device(),
    "is_npu": lambda x: x + x.is_npu + 2 * (x + 1).is_npu + 4 * x.cpu().is_npu,
    "is_cuda": lambda x: x + x.is_cuda + 2 * (x + 1).is_cuda + 4 * x.cpu().is_cuda,
    "autocast": lambda x: product(x, torch.autocast(name, torch.bfloat16)),
    "amp.autocast": lambda x: product(x, module.amp.autocast(dtype=torch.bfloat16)),
}
x = torch.ones(3, device=name)
for case, function in CASES.items():
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for _ in range(2):  # the second call goes through the guards
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0, msg=case)
print("compiled")

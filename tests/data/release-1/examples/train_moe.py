"""Train a small mixture-of-experts language model that is written for Ascend, beside its twin in plain PyTorch.

    uncann run torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_moe.py

Each rank trains on its share of a batch, on its own npu. The twin, on rank 0's CPU, starts from the same weights and
sees the whole batch. Nothing here imports uncann.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu
from torch import Tensor, nn

HIDDEN, HEADS, KV_HEADS, HEAD, LAYERS = 64, 4, 2, 16, 2
EXPERTS, CHOSEN, EXPERT_WIDTH = 4, 2, 64
CONTEXT, BATCH_PER_RANK, EPS = 32, 4, 1e-6


def grouped_matmul(x: Tensor, weight: Tensor, ends: Tensor, group_type: int) -> Tensor:
    return torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, split_item=2, group_type=group_type)[0]


class GroupedLinear(torch.autograd.Function):
    """Each expert's rows times its weight. On an NPU, the operator has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        return grouped_matmul(x, weight, ends, group_type=0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = ctx.saved_tensors
        return grouped_matmul(grad, weight.mT, ends, group_type=0), grouped_matmul(x.T, grad, ends, group_type=2), None


class Ascend:
    """The model's steps, on torch_npu."""

    def __init__(self, device: str) -> None:
        self.future = torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)  # True hides a position

    def norm(self, x: Tensor, gamma: Tensor) -> Tensor:
        return torch_npu.npu_rms_norm(x, gamma, EPS)[0]

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch_npu.npu_rotary_mul(x, cos, sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = {"atten_mask": self.future, "scale": HEAD**-0.5, "sparse_mode": 2}
        return torch_npu.npu_fusion_attention(q, k, v, HEADS, "BSND", **options)[0]

    def mix(self, x: Tensor, experts: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        rows, places = torch_npu.npu_moe_token_permute(x, experts.int())
        ends = torch.bincount(experts.flatten(), minlength=EXPERTS).cumsum(0)
        rows = GroupedLinear.apply(torch_npu.npu_swiglu(GroupedLinear.apply(rows, up, ends)), down, ends)
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=shares)


class Plain:
    """The same steps, in plain PyTorch."""

    def norm(self, x: Tensor, gamma: Tensor) -> Tensor:
        return F.rms_norm(x, gamma.shape, gamma, EPS)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def mix(self, x: Tensor, experts: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = (x @ up).chunk(2, -1)  # every expert, on every token
        weights = x.new_zeros(len(x), EXPERTS).scatter(1, experts, shares)
        return torch.einsum("te,eth->th", weights, (F.silu(gate) * value) @ down)


class Layer(nn.Module):
    def __init__(self, steps: Ascend | Plain) -> None:
        super().__init__()
        self.steps, self.gammas = steps, nn.Parameter(torch.ones(2, HIDDEN))
        self.qkv, self.out = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD), nn.Linear(HEADS * HEAD, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 2 * EXPERT_WIDTH) * HIDDEN**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, EXPERT_WIDTH, HIDDEN) * EXPERT_WIDTH**-0.5)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        steps = self.steps
        heads = self.qkv(steps.norm(x, self.gammas[0])).unflatten(-1, (-1, HEAD))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 2)
        x = x + self.out(steps.attend(steps.rotate(q, cos, sin), steps.rotate(k, cos, sin), v).flatten(2))
        tokens = steps.norm(x, self.gammas[1]).flatten(0, 1)
        scores, experts = self.router(tokens).topk(CHOSEN)
        return x + steps.mix(tokens, experts, scores.softmax(-1), self.up, self.down).view_as(x)


class Model(nn.Module):
    """From a batch of bytes to its loss."""

    def __init__(self, steps: Ascend | Plain) -> None:
        super().__init__()
        self.steps, self.layers = steps, nn.ModuleList(Layer(steps) for _ in range(LAYERS))
        self.bytes, self.head = nn.Embedding(256, HIDDEN), nn.Linear(HIDDEN, 256)
        self.gamma = nn.Parameter(torch.ones(HIDDEN))
        angles = torch.outer(torch.arange(CONTEXT), 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD))
        self.angles = nn.Buffer(angles.repeat(1, 2).view(1, CONTEXT, 1, HEAD))

    def forward(self, batch: Tensor) -> Tensor:
        x, cos, sin = self.bytes(batch[:, :-1]), self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.steps.norm(x, self.gamma)).flatten(0, 1), batch[:, 1:].flatten())


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> Tensor:
    optimizer.zero_grad()
    (loss := model(batch)).backward()
    optimizer.step()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40, help="default: 40")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")

    local_rank = int(os.environ["LOCAL_RANK"])
    torch.npu.set_device(local_rank)
    dist.init_process_group("hccl")
    device, rank, ranks = f"npu:{local_rank}", dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model, twin = Model(Ascend(device)).to(device), Model(Plain())
    twin.load_state_dict(model.state_dict())
    model = nn.parallel.DistributedDataParallel(model, device_ids=[local_rank])
    optimizer, twins_optimizer = (torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, twin))
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, CONTEXT + 1, 1)  # it learns its own source

    if rank == 0:
        print(f"{'Step':>5} {'npu':>9} {'PyTorch':>9}   (loss)")
    gap = 0.0
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (ranks, BATCH_PER_RANK))]
        loss = train(model, optimizer, batch[rank].to(device))
        dist.all_reduce(loss)
        if rank == 0:
            ours, plain = loss.item() / ranks, train(twin, twins_optimizer, batch.flatten(0, 1)).item()
            gap = max(gap, abs(ours - plain))
            if step in (1, steps) or step % 10 == 0:
                print(f"{step:5} {ours:9.5f} {plain:9.5f}", flush=True)
    if rank == 0:
        print(f"Largest difference in loss: {gap:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

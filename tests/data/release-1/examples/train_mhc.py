"""Train a small byte-level transformer with mHC twice, side by side: on uncann's operators, and in plain PyTorch.

Both start from the same weights and see the same batches. Run it with `python examples/train_mhc.py`.
"""

import argparse
import copy
import statistics
import time
from importlib import resources

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import uncann

HIDDEN, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 3, 64, 8


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def mlp() -> nn.Module:
    return nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        sublayers = [make() for _ in range(LAYERS) for make in (Attention, mlp)]
        self.blocks = nn.Sequential(
            uncann.ExpandStreams(),
            *(uncann.HyperConnection(sublayer, HIDDEN) for sublayer in sublayers),
            uncann.CollapseStreams(HIDDEN),
        )
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.bytes(tokens) + self.positions.weight))


class Plain(nn.Module):
    """A `HyperConnection` or `CollapseStreams`, with the same parameters, in plain PyTorch."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self.ours = ours

    def forward(self, x: Tensor) -> Tensor:
        p, n, eps = self.ours, x.shape[-2], self.ours.hc_eps
        v = x.flatten(-2)
        m = F.linear(v, p.phi) * torch.rsqrt(v.square().mean(-1, keepdim=True) + p.norm_eps)
        h_pre = torch.sigmoid(m[..., :n] * p.alpha[0] + p.bias[:n]) + eps
        h_in = (h_pre[..., None] * x).sum(-2)
        if isinstance(p, uncann.CollapseStreams):
            return h_in
        h_post = 2 * torch.sigmoid(m[..., n : 2 * n] * p.alpha[1] + p.bias[n : 2 * n])
        h_res = (m[..., 2 * n :] * p.alpha[2] + p.bias[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + eps
        for step in range(1, 2 * p.iters):
            h_res = h_res / (h_res.sum(-2 if step % 2 else -1, keepdim=True) + eps)
        return h_res.mT @ x + h_post[..., None] * p.sublayer(h_in)[..., None, :]


class Run:
    """A model in training."""

    def __init__(self, model: nn.Module) -> None:
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]  # alpha and bias must not decay
        self.model, self.optimizer = model, torch.optim.AdamW(groups, lr=1e-3, fused=True)
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> float:
        start = time.perf_counter()
        loss = F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.seconds.append(time.perf_counter() - start)
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="default: 400")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")

    torch.manual_seed(0)
    text = torch.tensor(list(resources.files("uncann").joinpath("models/prose.txt").read_bytes()))
    windows = text.unfold(0, CONTEXT + 1, 1)
    model = Transformer()
    twin = copy.deepcopy(model)
    twin.blocks = nn.Sequential(twin.blocks[0], *map(Plain, twin.blocks[1:]))
    runs = [Run(model), Run(twin)]

    print(f"{'Step':>5} {'uncann':>9} {'PyTorch':>9}   (loss; the first step compiles the kernels)")
    gap = 0.0
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        ours, plain = (run.step(batch) for run in runs)
        gap = max(gap, abs(ours - plain))
        if step in (1, steps) or step % 50 == 0:
            print(f"{step:5} {ours:9.5f} {plain:9.5f}", flush=True)
    ours, plain = (1e3 * statistics.median(run.seconds) for run in runs)
    print(f"Largest difference in loss: {gap:.1e}")
    print(f"Median step: {ours:.0f} ms with uncann, {plain:.0f} ms in plain PyTorch ({plain / ours:.2f}x)")


if __name__ == "__main__":
    main()

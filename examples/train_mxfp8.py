"""Train a small language model with dense and expert layers in MXFP8, as on an Ascend 950, beside its bfloat16 twin.

    uncann run python examples/train_mxfp8.py

All three products of each hidden layer take MXFP8 operands: the result, the input's gradient and the weight's. A block
of 32 values must lie along the dimension that a product sums over, so each tensor is quantised along both of its axes.
The twin, in plain PyTorch on the CPU, starts from the same weights and sees the same batches. Both keep float32 master
weights, and leave the router and the head unquantised. Nothing here imports uncann.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor, nn

CONTEXT, EMBEDDING, HIDDEN, WIDTH = 8, 16, 128, 64
EXPERTS, CHOSEN, BATCH = 4, 2, 192

FP8 = {"dst_type": torch.float8_e4m3fn, "scale_alg": 1}  # a scale that is rounded up, so that nothing saturates
E8M0 = torch_npu.float8_e8m0fnu


class MX(NamedTuple):
    """A matrix, or one for each expert. Its scales come in pairs, which are their last dimension."""

    codes: Tensor
    scales: Tensor

    def transposed(self) -> "MX":
        return MX(self.codes.mT, self.scales.transpose(-3, -2))


def along_both_axes(x: Tensor) -> tuple[MX, MX]:
    """With blocks along each row, for the left of a product, and down each column, for the right."""
    results = torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, **FP8)
    return MX(*results[:2]), MX(*results[2:])


def along_rows(x: Tensor) -> MX:
    return MX(*torch_npu.npu_dynamic_mx_quant(x, **FP8))


def down_each_group(x: Tensor, ends: Tensor) -> MX:
    """No block holds tokens of two experts."""
    return MX(*torch_npu.npu_grouped_dynamic_mx_quant(x, ends.int(), **FP8))


def matmul(left: MX, right: MX) -> Tensor:
    options = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    return torch_npu.npu_quant_matmul(
        left.codes, right.codes, right.scales, pertoken_scale=left.scales, output_dtype=torch.bfloat16, **options
    )


def grouped_matmul(left: MX, right: MX, ends: Tensor, group_type: int) -> Tensor:
    """The groups cut the rows for a `group_type` of 0, and the dimension that is summed over for 2."""
    scales = {"scale": [right.scales], "per_token_scale": [left.scales]}
    dtypes = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": torch.bfloat16}
    return torch_npu.npu_grouped_matmul(
        [left.codes], [right.codes], group_list=ends, split_item=2, group_type=group_type, **scales, **dtypes
    )[0]


class Linear(torch.autograd.Function):
    """`x @ weight`. Only 8-bit codes and their scales are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        (x_rows, x_columns), (weight_rows, weight_columns) = along_both_axes(x), along_both_axes(weight)
        ctx.save_for_backward(*x_columns, *weight_rows)
        return matmul(x_rows, weight_columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = MX(*ctx.saved_tensors[:2]), MX(*ctx.saved_tensors[2:])
        grad_rows, grad_columns = along_both_axes(grad)
        return matmul(grad_rows, weight.transposed()), matmul(x.transposed(), grad_columns)


class GroupedLinear(torch.autograd.Function):
    """Each expert's rows times its weight. `ends` holds the running totals of their rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        weight_rows, weight_columns = along_both_axes(weight)
        ctx.save_for_backward(*down_each_group(x, ends), *weight_rows, ends)
        return grouped_matmul(along_rows(x), weight_columns, ends, group_type=0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = MX(*ctx.saved_tensors[:2]), MX(*ctx.saved_tensors[2:4]), ctx.saved_tensors[4]
        grad_x = grouped_matmul(along_rows(grad), weight.transposed(), ends, group_type=0)
        return grad_x, grouped_matmul(x.transposed(), down_each_group(grad, ends), ends, group_type=2), None


class Ascend:
    """The hidden layers, in MXFP8 on torch_npu."""

    def dense(self, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return Linear.apply(torch_npu.npu_swiglu(Linear.apply(x, up)), down)

    def mix(self, x: Tensor, experts: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        rows, places = torch_npu.npu_moe_token_permute(x, experts.int())
        ends = torch.bincount(experts.flatten(), minlength=EXPERTS).cumsum(0)
        rows = GroupedLinear.apply(torch_npu.npu_swiglu(GroupedLinear.apply(rows, up, ends)), down, ends)
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=shares)


class Plain:
    """The same layers, in bfloat16 and plain PyTorch."""

    def dense(self, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = (x @ up).chunk(2, -1)
        return (F.silu(gate) * value) @ down

    def mix(self, x: Tensor, experts: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
        weights = x.new_zeros(len(x), EXPERTS).scatter(1, experts, shares)
        return (weights.T[..., None] * self.dense(x, up, down)).sum(0)  # every expert, on every token


def weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * shape[-2] ** -0.5)


def norm(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class Model(nn.Module):
    """From windows of bytes to the loss of predicting the last of each."""

    def __init__(self, layers: Ascend | Plain) -> None:
        super().__init__()
        self.layers, self.bytes, self.head = layers, nn.Embedding(256, EMBEDDING), nn.Linear(HIDDEN, 256)
        self.dense = nn.ParameterList([weights(HIDDEN, 2 * WIDTH), weights(WIDTH, HIDDEN)])
        self.experts = nn.ParameterList([weights(EXPERTS, HIDDEN, 2 * WIDTH), weights(EXPERTS, WIDTH, HIDDEN)])
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)

    def forward(self, batch: Tensor) -> Tensor:
        x = self.bytes(batch[:, :-1]).flatten(1)
        scores, experts = self.router(tokens := norm(x)).topk(CHOSEN)
        shares = scores.softmax(-1).bfloat16()
        x = x + self.layers.mix(tokens.bfloat16(), experts, shares, *(weight.bfloat16() for weight in self.experts))
        x = x + self.layers.dense(norm(x).bfloat16(), *(weight.bfloat16() for weight in self.dense))
        return F.cross_entropy(self.head(norm(x)), batch[:, -1])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> float:
    optimizer.zero_grad()
    (loss := model(batch)).backward()
    optimizer.step()
    return loss.item()


def gradient_error(model: nn.Module, twin: nn.Module) -> float:
    """The largest relative error of any parameter's gradient."""
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    return max(float((ours.grad.cpu() - plain.grad).norm() / plain.grad.norm()) for ours, plain in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")

    torch.manual_seed(0)
    model, twin = Model(Ascend()).npu(), Model(Plain())
    twin.load_state_dict(model.state_dict())
    optimizer, twins_optimizer = (torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, twin))
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, CONTEXT + 1, 1)  # it learns its own source

    print(f"{'Step':>5} {'MXFP8':>9} {'bfloat16':>9}   (loss)")
    gap = error = 0.0
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        ours, plain = train(model, optimizer, batch.npu()), train(twin, twins_optimizer, batch)
        gap = max(gap, abs(ours - plain))
        if step == 1:
            error = gradient_error(model, twin)
        if step in (1, steps) or step % 10 == 0:
            print(f"{step:5} {ours:9.5f} {plain:9.5f}", flush=True)
    print(f"Largest relative error in the first gradients: {error:.1e}")
    print(f"Largest difference in loss: {gap:.1e}")


if __name__ == "__main__":
    main()

"""Seeded inputs for the benchmark, the self-check and the tests."""

import torch
from torch import Tensor


def normal(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(torch.get_default_device()).manual_seed(seed)).to(dtype)


def norm_weight(width: int, dtype: torch.dtype, seed: int = 2) -> Tensor:
    return (1 + 0.1 * normal(width, dtype=torch.float32, seed=seed)).to(dtype)


def mhc_parameters(n: int, width: int, *, head: bool = False, spread: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """Random phi, alpha and bias, for logits whose standard deviation is about `spread`."""
    logits = n if head else n * n + 2 * n
    phi = normal(logits, n * width, dtype=torch.float32, seed=4) / max(n * width, 1) ** 0.5
    alpha = spread * torch.tensor([0.7] if head else [0.7, 0.8, 0.9])
    return phi, alpha, spread / 2 * normal(logits, dtype=torch.float32, seed=5)


def post_operands(leading: tuple[int, ...], n: int, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Random x, h_res, h_out and h_post."""
    h_res = normal(*leading, n, n, dtype=torch.float32, seed=6).softmax(-2)
    h_post = 2 * normal(*leading, n, dtype=torch.float32, seed=7).sigmoid()
    return normal(*leading, n, width, dtype=dtype), h_res, normal(*leading, width, dtype=dtype, seed=1), h_post


def every_pattern(dtype: torch.dtype) -> Tensor:
    """All 65536 values of a 16-bit dtype. For float32: those of bfloat16, and the two neighbours of each."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        return torch.cat([patterns * 2**16 + step for step in (0, 1, 2**16 - 1)]).view(dtype)
    return patterns.to(torch.int16).view(dtype)


def hard_blocks(dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Rows of 32 in which every pattern meets its neighbours, values from nearby binades, and any value at all.

    The last rows are signed zeros, some with one other value.
    """
    values = every_pattern(dtype)
    generator = torch.Generator().manual_seed(seed)
    octaves = values.float().abs().log2().nan_to_num(nan=200, posinf=200, neginf=-200)
    noise = torch.rand(len(values), generator=generator)
    zeros = torch.tensor([0.0, -0.0], dtype=dtype).repeat(64, 16)
    zeros[::8, 0] = torch.tensor([torch.inf, torch.nan, -torch.inf, 1, 1e-38, 1e-7, 6e4, -1], dtype=dtype)
    mixed = [values[(octaves + spread * noise).argsort()] for spread in (3, 8, 24, 400)]
    return torch.cat([values, *mixed, zeros.flatten()]).view(-1, 32)


def hard_rows(rows: int, width: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Normal rows of many sizes, with outliers. The first five hold a NaN, an Inf, zeros, tiny values and huge ones."""
    x = normal(rows, width, dtype=torch.float32, seed=seed)
    x *= (2 * normal(rows, 1, dtype=torch.float32, seed=seed + 1)).exp()
    x[:, 5::97] *= 300
    limits = torch.finfo(dtype)
    x[0:1, -1], x[1:2, 0], x[2:3] = torch.nan, -torch.inf, -0.0
    x[3:4] = x[3:4].sign() * limits.smallest_normal / 4
    x[4:5] = x[4:5].sign() * limits.max
    return x.to(dtype)

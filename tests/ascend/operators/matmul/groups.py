"""Operands of the grouped products, with the values that they stand for."""

import torch

from tests.ascend.mx_oracle import E4M3
from tests.ascend.operators.matmul.operands import Operand, stored, ten_bits

COUNTS = [2, 0, 3, 1]
EXPERT_OF_ROW = [0, 0, 2, 2, 2, 3]


def by_row(x, weight):
    """In float64, each row of `x` by its expert's weight."""
    return torch.einsum("mk,mkn->mn", x.double(), weight.double()[EXPERT_OF_ROW])


def words(nibbles):
    """Eight to an int32, the first in the lowest bits."""
    return ((nibbles.long() & 15).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def int4(*shape):
    values = torch.randint(-8, 8, shape)
    return words(values), values


def packed(*shape):
    """Scales as int64, and their values."""
    values = ten_bits(torch.rand(shape) / 99 + 1e-3)
    return values.view(torch.int32).long(), values


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return torch.randn(shape).to(dtype)


def hifloat8(*shape):
    """Codes from the format's table: the prefix 0001 with three bits of mantissa is 1 to 1.875."""
    mantissa, sign = torch.randint(8, shape), torch.randint(2, shape)
    return (sign << 7 | 8 | mantissa).to(torch.uint8), (1 - 2 * sign) * (1 + mantissa / 8)


def quantised_in_groups(counts, width, dst_type=E4M3):
    """`[K, width]`, with blocks that start afresh in each group. Scales that no group owns are NaN."""
    scale = torch.full((sum(counts) // 64 + len(counts), width, 2), 255, dtype=torch.uint8)
    parts, start = [], 0
    for group, count in enumerate(counts):
        if count:
            parts.append(part := stored((count, width), dst_type, -2))
            scale[start // 64 + group :][: len(part.scale)] = part.scale
        start += count
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(parts[0].codes.dtype)
    return Operand(codes, scale, torch.cat([part.values for part in parts]))

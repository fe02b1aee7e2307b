"""Operands for the samples of the products."""

import torch
from torch import Tensor

from uncann.ascend.contract import Holding


def int8(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def int4(*shape: int) -> Tensor:
    """Random int4 codes. `shape` counts words of eight."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def int32(*shape: int) -> Tensor:
    return torch.randint(-999, 999, shape, dtype=torch.int32)


def scales(*shape: int) -> Tensor:
    return torch.rand(shape) / 99


def e4m3(*shape: int) -> Tensor:
    return torch.randn(shape).to(torch.float8_e4m3fn)


def e2m1(*shape: int) -> Tensor:
    """Random E2M1 codes. `shape` counts bytes."""
    return torch.randint(256, shape, dtype=torch.uint8)


def as_e2m1(codes: Tensor) -> Holding:
    return Holding(codes, "float4_e2m1fn_x2")


def e8m0(*shape: int) -> Tensor:
    return torch.randint(125, 129, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

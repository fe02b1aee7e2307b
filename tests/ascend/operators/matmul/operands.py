"""MX operands as the vendor's callers make them, with the values that they stand for."""

from typing import NamedTuple

import pytest
import torch

from tests.ascend.mx_oracle import E2M1, VALUES

E8M0 = 293


@pytest.fixture(params=["reference", pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.ci])])
def mx_backend(request, monkeypatch):
    """Layouts are undone above the kernels, whose many variants take long to compile."""
    monkeypatch.setenv("UNCANN_BACKEND", request.param)


class Operand(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    values: torch.Tensor

    @property
    def mT(self):
        return Operand(self.codes.mT, self.scale.transpose(-3, -2), self.values.mT)


def stored(shape, dst_type, axis):
    """Contiguous, with blocks along `axis`. They differ in size, so that a scale in the wrong place shows."""
    x = (torch.randn(shape) * 2.0 ** torch.randint(-6, 3, shape)).bfloat16()
    codes, scale = torch.ops.npu.npu_dynamic_mx_quant(x, axis=axis, dst_type=dst_type)
    scale = scale + torch.randint_like(scale, 3)
    values = e2m1_values(torch.stack([codes & 15, codes >> 4], -1).flatten(-2)) if dst_type == E2M1 else codes.float()
    powers = 2.0 ** (scale.movedim(axis - 1, -2).flatten(-2).float() - 127)
    return Operand(codes, scale, values * powers.repeat_interleave(32, -1)[..., : shape[axis]].movedim(-1, axis))


def operand(shape, dst_type, k_dim, transposed=False):
    if transposed:
        return stored((*shape[:-2], shape[-1], shape[-2]), dst_type, -3 - k_dim).mT
    return stored(shape, dst_type, k_dim)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def ten_bits(scale):
    """What is left of a scale once it is packed."""
    mantissa, exponent = scale.double().frexp()
    return ((mantissa * 2048).trunc() / 2048 * 2.0**exponent).float()


def scaled(x, weight, scale, token_scale=None, bias=None, dtype=torch.int8):
    """The int8 contract, with sums in int64."""
    is_integer = bias is not None and bias.dtype == torch.int32
    y = (x.long() @ weight.long() + (bias if is_integer else 0)).float() * scale.float()
    y = y if token_scale is None else y * token_scale[:, None]
    y = y if bias is None or is_integer else y + bias.float()
    return (y.round().clamp(-128, 127) if dtype == torch.int8 else y).to(dtype)


def in_words(codes):
    """Eight 4-bit codes to an int32, along the last dimension, the first in the lowest bits."""
    return sum((codes[..., i::8].long() & 15) << 4 * i for i in range(8)).int()


def int4(*shape):
    return torch.randint(-8, 8, shape)


def e2m1_values(codes):
    return torch.tensor(VALUES[E2M1] + [-float(value) for value in VALUES[E2M1]])[codes.long()]


def small_floats(kind, *shape):
    """Codes, and their values in float64. Those of hifloat8 are the ones from 1 to 1.875, and their negatives."""
    if kind != "hifloat8":
        codes = torch.randn(shape).to(kind)
        return codes, codes.double()
    sign, mantissa = torch.randint(2, shape), torch.randint(8, shape)
    return (sign << 7 | 8 | mantissa).to(torch.uint8), (1 - 2 * sign) * (1 + mantissa.double() / 8)


def spread(scale, shape, block):
    """A scale for each value, from one for each block."""
    rows, columns = (torch.arange(size) // step for size, step in zip(shape, block, strict=True))
    return scale.double()[..., rows[:, None], columns]


def assert_sums(y, left, right, bias=0):
    """`y` is `left @ right + bias`, but for float32's error in K terms and their scales, and its own rounding."""
    left, right, bias = left.double(), right.double(), torch.as_tensor(bias).double()
    expected, size = left @ right + bias, left.abs() @ right.abs() + bias.abs()
    slack = size * (left.shape[-1] + 4) * 2.0**-24
    finest = torch.finfo(y.dtype).smallest_normal
    bound = slack + (expected.abs() + slack).clamp(min=finest) * torch.finfo(y.dtype).eps / 2
    assert y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound).all(), (y.double() - expected).abs().max()

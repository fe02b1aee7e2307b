"""The MX element formats, as data, and the shapes that they give a tensor."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch

from uncann.runtime.checks import check_choice
from uncann.runtime.definition import Spec

FormatName = Literal["e4m3", "e5m2", "e2m1", "e1m2"]
ScaleRule = Literal["floor", "rceil", "even"]
Rounding = Literal["rint", "round", "floor"]

SCALE_RULES: tuple[ScaleRule, ...] = get_args(ScaleRule)
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)

BLOCK = 32
"""How many consecutive values share a scale."""

ROTATION_GAIN = 0.1767766922712326
"""1 / sqrt(32), rounded to float32: what makes the Hadamard matrix of a block orthogonal."""

NAN_SCALE = 255
"""The scale byte of a block that held a NaN or an Inf."""


class Format(NamedTuple):
    """An element format: a sign, an exponent field and a mantissa, with subnormals where the exponent field is 0."""

    bits: int
    mantissa_bits: int
    bias: int
    largest_code: int
    """Greater magnitudes are NaN, except that the next one is Inf where its mantissa is zero."""
    dtype: torch.dtype
    """The dtype of `MXTensor.codes`."""

    @property
    def emax(self) -> int:
        """The exponent of the largest value."""
        return (self.largest_code >> self.mantissa_bits) - self.bias

    @property
    def largest(self) -> float:
        return self.magnitude(self.largest_code)

    def magnitude(self, code: int) -> float:
        """The value of a code without its sign bit."""
        field, mantissa = divmod(code, 2**self.mantissa_bits)
        if code > self.largest_code:
            return float("nan" if mantissa else "inf")
        return (min(field, 1) + mantissa / 2**self.mantissa_bits) * 2.0 ** (max(field, 1) - self.bias)


FORMATS: dict[str, Format] = {
    "e4m3": Format(bits=8, mantissa_bits=3, bias=7, largest_code=0x7E, dtype=torch.float8_e4m3fn),
    "e5m2": Format(bits=8, mantissa_bits=2, bias=15, largest_code=0x7B, dtype=torch.float8_e5m2),
    "e2m1": Format(bits=4, mantissa_bits=1, bias=1, largest_code=7, dtype=torch.uint8),
    "e1m2": Format(bits=4, mantissa_bits=2, bias=1, largest_code=7, dtype=torch.uint8),
}


def check_rounding(name: str, rounding: Any, fmt: str) -> None:
    check_choice(name, rounding, ROUNDINGS)
    if FORMATS[fmt].bits == 8 and rounding != "rint":
        raise ValueError(f"{name} must be 'rint' for the FP8 format {fmt!r}, got {rounding!r}")


def scales_shape(shape: Sequence[int], axis: int) -> list[int]:
    sizes = list(shape)
    sizes[axis] = (sizes[axis] + BLOCK - 1) // BLOCK
    return sizes


def logical_shape(codes_shape: Sequence[int], fmt: str) -> torch.Size:
    return torch.Size([*codes_shape[:-1], codes_shape[-1] * (8 // FORMATS[fmt].bits)])


def plan_codes(name: str, shape: Sequence[int], axis: int, fmt: Any, scale_rule: Any, rounding: Any) -> list[Spec]:
    """Check the quantiser's options for the tensor `name`, and describe its codes and its scales.

    Operators take and give codes as uint8, since `torch.library.opcheck` and much else cannot handle float8.
    """
    check_choice("fmt", fmt, FORMATS)
    check_choice("scale_rule", scale_rule, SCALE_RULES)
    check_rounding("rounding", rounding, fmt)
    per_byte = 8 // FORMATS[fmt].bits
    if shape[-1] % per_byte:
        raise ValueError(f"{name} must have an even last dimension to pack {fmt!r} codes in pairs, got {shape[-1]}")
    return [
        Spec((*shape[:-1], shape[-1] // per_byte), torch.uint8),
        Spec(scales_shape(shape, axis), torch.uint8),
    ]

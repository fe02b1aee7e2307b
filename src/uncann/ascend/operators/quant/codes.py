"""Narrow codes without their scales: the kinds that there are, rounding to them, and reading them back."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import Operands, Packed, Spec
from uncann.ascend.dtypes import CONSTANTS, GE_NUMBERS
from uncann.ascend.operators.quant import fp4, hifloat8
from uncann.ascend.settings import ASCEND_950
from uncann.runtime.checks import either

FP8 = ("float8_e4m3fn", "float8_e5m2")
EIGHT_BIT_FLOATS = (*FP8, "hifloat8")
INT4_PER_WORD = 8

RANGES = {
    "int4": (-8, 7),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int32": (-(2**31), 2**31 - 1),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
    "hifloat8": (-32768, 32768),
}
"""The least and the largest value of each kind of code."""

NIBBLES: dict[str, list[float]] = {
    "int4": [*range(8), *range(-8, 0)],
    **{kind: [*sizes, *(-size for size in sizes)] for kind, sizes in fp4.MAGNITUDES.items()},
}
"""The values of the 4-bit kinds, by code."""

ROUNDINGS = {"round": Tensor.round_, "floor": Tensor.floor_, "ceil": Tensor.ceil_, "trunc": Tensor.trunc_}

QINT32 = 14
# By PyTorch's numbers for qint8, quint8, qint32 and quint4x2. The vendor reads the last as signed.
_QUANTIZED = {12: "int8", 13: "uint8", QINT32: "int32", 16: "int4"}


def check_kind(given: Operands, role: str, name: str | None, integers: Collection[str]) -> str:
    """Check that `name`, which `role` gave, is one of `integers` or, on the 950, FP8 or hifloat8."""
    choices = [*integers, *(EIGHT_BIT_FLOATS if given.chip == ASCEND_950 else ())]
    if name is not None and name in choices:
        return name
    where = f" on the {given.chip}" if name in EIGHT_BIT_FLOATS else ""
    if isinstance(given[role], Tensor):
        raise given.refusal(role, f"must have dtype {either(choices)}{where}", name)
    numbers = GE_NUMBERS if given.in_c else CONSTANTS
    expected = either(f"{choice} ({numbers[choice]})" for choice in choices)
    raise given.refusal(role, f"must be {expected}{where}", f"{name} ({given[role]})" if name else given[role])


def choose_kind(given: Operands, role: str, integers: Collection[str]) -> str:
    """What a dtype argument names. PyTorch's quantised dtypes stand for plain integers."""
    quantized = None if given.in_c else _QUANTIZED.get(given[role])
    return check_kind(given, role, quantized or given.dtype_name(role), integers)


def described(
    given: Operands, shape: Sequence[int], kind: str, *, in_words: bool = True, of: str = "x"
) -> Spec | Packed:
    """The spec of the codes of the role `of`.

    int4 comes eight to an int32 or, for a C tensor of that type, two to a byte.
    """
    if kind == "hifloat8":
        return Packed(shape, torch.uint8, kind)
    if kind != "int4":
        return Spec(shape, getattr(torch, kind))
    count = INT4_PER_WORD if in_words else 2
    if not shape or shape[-1] % count:
        expected = f"must have a last dimension that is a multiple of {count} for int4"
        raise given.refusal(of, expected, f"shape {list(shape)}")
    packed = (*shape[:-1], shape[-1] // count)
    return Spec(packed, torch.int32) if in_words else Packed(packed, torch.uint8, "int4")


def widened(x: Tensor) -> Tensor:
    """A contiguous float32 copy."""
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def over(dividend: float, divisors: Tensor) -> Tensor:
    """`dividend / divisors`, rounded once. PyTorch would multiply a Python number by the reciprocals."""
    return torch.full_like(divisors, dividend).div_(divisors)


def divided(dividends: Tensor, divisor: float) -> Tensor:
    """`dividends / divisor`, rounded once. On a GPU, PyTorch would multiply by the reciprocal of a Python number."""
    return dividends / dividends.new_full((), divisor)


def largest_magnitudes(values: Tensor) -> Tensor:
    """The largest magnitude along the last dimension, which is kept, and is not empty."""
    return torch.maximum(values.amax(-1, keepdim=True), values.amin(-1, keepdim=True).neg_()).abs_()


def round_into(out: Tensor, values: Tensor, kind: str, round_mode: str = "round") -> None:
    """Round contiguous float32 `values`, which are overwritten, and saturate them. NaN becomes 0.

    "round" gives ties to even, except that hifloat8 rounds them away from zero.
    """
    if kind == "hifloat8":
        out.copy_(hifloat8.encode(values, round_mode, saturate=True))
        return
    if kind == "int32":  # whose largest value float32 lacks
        values = values.double()
    values.nan_to_num_(0).clamp_(*RANGES[kind])
    if kind not in FP8:
        ROUNDINGS[round_mode](values)
    if kind == "int4":
        pack_into(out, values)
    else:
        out.copy_(values)


def encode(values: Tensor, kind: str) -> Tensor:
    """`round_into` a new tensor, for a kind that has one code in each element. `values` are overwritten."""
    out = torch.empty_like(values, dtype=torch.uint8 if kind == "hifloat8" else getattr(torch, kind))
    round_into(out, values, kind)
    return out


def pack_into(out: Tensor, codes: Tensor) -> None:
    """Fill contiguous `out` with the low 4 bits of each of `codes`. The first of a pair takes the low nibble."""
    if codes.numel():
        pairs = codes.to(torch.int8, memory_format=torch.contiguous_format, copy=True).view(-1).view(torch.int16)
        out.view(-1).view(torch.uint8).copy_((pairs & 0xF) | ((pairs >> 4) & 0xF0))


def in_bytes(codes: Tensor) -> Tensor:
    """The codes as uint8. Words that hold eight codes become four bytes each, along the last dimension."""
    if codes.itemsize == 1:
        return codes.view(torch.uint8)
    return codes.contiguous().view(-1).view(torch.uint8).view(*codes.shape[:-1], codes.shape[-1] * codes.itemsize)


def decode(codes: Tensor, kind: str) -> Tensor:
    """The values of codes, as a new, contiguous float32 tensor.

    Codes of 4 bits are unpacked along the last dimension, low nibble first.
    """
    if kind == "hifloat8":
        return hifloat8.decode(codes)
    if kind not in NIBBLES:
        return widened(codes.view(getattr(torch, kind)))
    values = torch.tensor(NIBBLES[kind], dtype=torch.float32, device=codes.device)
    return F.embedding(in_bytes(codes).int(), torch.cartesian_prod(values, values).flip(1)).flatten(-2)

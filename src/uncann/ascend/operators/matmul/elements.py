"""The values of an operand's codes. All here take `[..., K, N]`, so an `x` comes transposed."""

from collections.abc import Callable

import torch
from torch import Tensor

from uncann.ascend.operators.matmul.factors import E2M1, FP8, HIFLOAT8, PACKED, Matrix
from uncann.ascend.operators.matmul.trans_quant_param import unpack_scales
from uncann.ascend.operators.quant import hifloat8
from uncann.ascend.operators.quant.codes import in_bytes


def _nibbles(codes: Tensor) -> Tensor:
    """The nibbles as int8 from 0 to 15, unpacked along the last dimension. The first of a pair has the low nibble."""
    pairs = in_bytes(codes).to(torch.int16, memory_format=torch.contiguous_format)
    pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F)
    return pairs.view(-1).view(torch.int8).view(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _e2m1(nibbles: Tensor) -> Tensor:
    """The values of E2M1 codes.

    As float16 with the same sign, exponent and mantissa bits, a code is 2^-14 of its value, subnormal or not.
    """
    bits = nibbles.to(torch.int16)
    return ((bits & 8) << 12).bitwise_or_(bits.bitwise_and_(7) << 9).view(torch.float16).float().mul_(2.0**14)


def decoded(codes: Tensor, matrix: Matrix) -> Tensor:
    """The values of codes: int8 for integers, which may be `codes` itself, and a new float32 tensor for the rest."""
    if matrix.kind in ("int4", E2M1):
        nibbles = _nibbles(codes.mT if matrix.along_k else codes)
        values = _e2m1(nibbles) if matrix.kind == E2M1 else nibbles.bitwise_xor_(8).sub_(8)
        return values.mT if matrix.along_k else values
    if matrix.kind == HIFLOAT8:
        return hifloat8.decode(codes.view(torch.uint8))
    return codes.view(getattr(torch, str(matrix.kind))).float() if matrix.kind in FP8 else codes.view(torch.int8)


def apply_in_blocks(
    step: Callable[[Tensor, Tensor], Tensor], values: Tensor, factors: Tensor, block: tuple[int, int] | None
) -> None:
    """Apply the factors by `step`, which works in place.

    `factors` has one for each `block`, along N and along K, or without one it broadcasts.
    """
    if block is None:
        step(values, factors)
        return
    (depth, size), (across, down) = values.shape[-2:], block
    factors, whole = factors if across == 1 else factors.repeat_interleave(across, -1)[..., :size], depth // down
    step(values[..., : whole * down, :].unflatten(-2, (whole, down)), factors[..., :whole, None, :])
    if depth % down:
        step(values[..., whole * down :, :], factors[..., whole : whole + 1, :])


def antiquantized(
    codes: Tensor, scale: Tensor | None, offset: Tensor | None, matrix: Matrix, dtype: torch.dtype
) -> Tensor:
    """`(codes + offset) * scale`, with each step rounded to `dtype`. Scales may be packed words, or bytes of E8M0."""
    values = decoded(codes, matrix).to(dtype)
    if offset is not None:
        apply_in_blocks(Tensor.add_, values, offset.to(dtype), matrix.block)
    if scale is not None:
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        scale = unpack_scales(scale) if scale.dtype in PACKED else scale
        apply_in_blocks(Tensor.mul_, values, scale.to(dtype), matrix.block)
    return values

"""One matrix product, of floats or of any codes, written into a given tensor. The arguments have been checked."""

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES
from uncann.ascend.operators.matmul.elements import antiquantized, decoded
from uncann.ascend.operators.matmul.factors import PACKED, Matrix
from uncann.ascend.operators.matmul.trans_quant_param import unpack_offsets, unpack_scales
from uncann.ascend.operators.quant.codes import in_bytes
from uncann.mx.formats import BLOCK
from uncann.mx.linear import linear_raw, mx_matmul
from uncann.mx.tensor import dequantize_raw

# Products of int8 are at most 2^14, so a sum of 2^10 of them is exact in float32. TF32 and bfloat16 hold int8 too.
_EXACT_DEPTH = 1 << 10


def _packed(codes: Tensor, pairs: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Codes and scales as an `MXTensor` has them, from `[..., size, K]`. That is `[..., K, size]` unless `along_k`."""
    codes, pairs = in_bytes(codes), pairs.view(torch.uint8)
    blocks = (matrix.depth + BLOCK - 1) // BLOCK
    if matrix.along_k:
        return codes, pairs.flatten(-2)[..., :blocks]
    # Two copies of long rows, which are several times as fast as one that gathers pairs.
    return codes.mT, torch.stack([half.mT for half in pairs.unbind(-1)], -2).flatten(-3, -2)[..., :blocks, :]


def activations(x: Tensor, scale: Tensor | None, matrix: Matrix) -> Tensor:
    """The left operand, `[..., M, K]`, with the scales in it if they change along K. int4 becomes int8.

    Other codes become float32, also those of MX, since `dequantize` would lose a NaN on the way to 16 bits.
    """
    if matrix.kind is not None:
        if matrix.block is None or scale is None:
            return decoded(x.mT, matrix).mT
        return antiquantized(x.mT, scale.mT, None, matrix, torch.float32).mT
    if matrix.fmt is None or scale is None:
        return x
    (values,) = dequantize_raw(_packed(x, scale, matrix), (matrix.fmt, -1 if matrix.along_k else -2, torch.float32))
    return values if matrix.along_k else values.mT


def _multiply_mx(x: Tensor, weight: Tensor, scale: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> None:
    packed = _packed(weight.mT, scale.transpose(-3, -2), matrix)
    if matrix.along_k:
        linear_raw.fill((x, None, *packed, bias), (None, matrix.fmt, out.dtype), (out,))
    else:
        (total,) = mx_matmul((x, *packed), (matrix.fmt, 0, torch.float32))
        out.copy_(total if bias is None else total.add_(bias))


def _has_int8_product() -> bool:
    """Whether `torch._int_mm` is fast. Without AVX-512's int8 dot products it is tens of times slower than float32."""
    from uncann.runtime.cpu import target

    return target.INT8_DOTS and target.REGISTER_LANES == 16


def _integer_sums(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, exactly, as int32."""
    is_matrix = min(weight.shape) > 1 and (weight.is_contiguous() or weight.mT.is_contiguous())
    if x.is_cpu and x.numel() and is_matrix and _has_int8_product():
        return torch._int_mm(x.contiguous().view(-1).view(-1, len(weight)), weight).view(*x.shape[:-1], -1)
    parts = zip(x.split(_EXACT_DEPTH, -1), weight.split(_EXACT_DEPTH), strict=True)
    sums = ((left.float() @ right.float()).int() for left, right in parts)
    total = next(sums)
    for part in sums:
        total += part
    return total


def finish(total: Tensor, token_scale: Tensor | None, scale: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """total * scale * token_scale + bias, in float32. `total` is overwritten. Packed words bring an int8's offset."""
    total = total.float()
    if scale is not None:
        total *= unpack_scales(scale) if scale.dtype in PACKED else scale
    if token_scale is not None:
        total *= token_scale.reshape(-1, 1)
    if bias is not None:
        total += bias
    if out.dtype == torch.int8:
        total.nan_to_num_(0).round_()
        if scale is not None and scale.dtype in PACKED:  # the chip has 9 bits before it adds the offset
            total.clamp_(-256, 255).add_(unpack_offsets(scale))
        total.clamp_(-128, 127)
    out.copy_(total)


def _multiply_codes(
    x: Tensor, token_scale: Tensor | None, weight: Tensor, scale: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    """A product of codes.

    The sums start from a bias of int32, and for FP8 from one beside packed words. Any other is added last.
    """
    is_integer, is_packed = x.dtype == torch.int8, scale is not None and scale.dtype in PACKED
    total = _integer_sums(x, weight) if is_integer else x @ weight
    if bias is not None and (bias.dtype == torch.int32 if is_integer else is_packed):
        total, bias = total.add_(bias), None
    if out.dtype == torch.int32:
        out.copy_(total)
    else:
        finish(total, token_scale, scale, bias, out)


def multiply_int8_by_int4(
    x: Tensor,
    token_scale: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    matrix: Matrix,
    correction: Tensor | None,
    out: Tensor,
) -> None:
    """((x - 8) @ (weight * scale) + correction) * token_scale.

    The chip splits x into two int4, of which the lower has 8 taken off. The caller makes up for that with a
    `correction` of 8 * (weight * scale).sum(K).
    """
    total = x.float().sub_(8) @ antiquantized(weight, scale, None, matrix, torch.float32)
    finish(total if correction is None else total.add_(correction), token_scale, None, None, out)


def multiply_e4m3_by_e2m1(
    x: Tensor, weight: Tensor, scale: Tensor, matrix: Matrix, out_scale: Tensor, out: Tensor
) -> None:
    """(x @ e4m3(weight * scale)) * out_scale, where `scale` has 16 bits. The chip multiplies only FP8 by FP8."""
    values = antiquantized(weight, scale, None, matrix, scale.dtype).to(torch.float8_e4m3fn)
    finish(x @ values.float(), None, out_scale, None, out)


def multiply_floats(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """A product of floats. Where the dtypes differ it is in float32, so that the result is still rounded once.

    An `out` of more than two dimensions is contiguous.
    """
    if x.dtype == weight.dtype == out.dtype and (bias is None or bias.dtype == x.dtype):
        x, out = x.flatten(0, -2), out.flatten(0, -2)
        torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)
    else:
        total = x.float() @ weight.float()
        out.copy_(total if bias is None else total.add_(bias))


def multiply(
    x: Tensor,
    token_scale: Tensor | None,
    weight: Tensor,
    scale: Tensor | None,
    matrix: Matrix,
    bias: Tensor | None,
    out: Tensor,
    offset: Tensor | None = None,
) -> None:
    """Any product with a weight of codes. `x` is from `activations`, `weight` is one `matrix`, and `bias` is `[N]`.

    `token_scale` is `[M]`, `[M, 1]` or `[1]`. It is None if `activations` took the scales in, though MX ignores it.
    `scale` is `[N]` or `[1]`, or `[K blocks, N blocks]` if `matrix` has a `block`. `offset` has its shape, and is added
    to the codes of a weight that has a `block` or meets a float `x`.
    """
    if matrix.fmt is not None and scale is not None:
        _multiply_mx(x, weight, scale, matrix, bias, out)
    elif matrix.kind is None and x.dtype != torch.int8:
        multiply_floats(x, weight, bias, out)
    elif x.dtype in HALVES and scale is not None and scale.dtype in PACKED:
        total = x.float() @ antiquantized(weight, None, offset, matrix, x.dtype).float()
        finish(total, None, unpack_scales(scale).to(x.dtype), bias, out)
    elif x.dtype in HALVES:
        multiply_floats(x, antiquantized(weight, scale, offset, matrix, x.dtype), bias, out)
    elif matrix.block is not None:
        finish(x.float() @ antiquantized(weight, scale, offset, matrix, torch.float32), token_scale, None, bias, out)
    else:
        _multiply_codes(x, token_scale, decoded(weight, matrix), scale, bias, out)

"""One matrix product, of floats, int8 or MX codes, written into a given tensor. The arguments have been checked."""

import torch
from torch import Tensor

from uncann.ascend.operators.quantize import saturate
from uncann.ascend.rules.matmul import Factor, Layout
from uncann.mx.formats import BLOCK
from uncann.mx.linear import linear_raw, mx_matmul
from uncann.mx.tensor import dequantize_raw

# Products of int8 are at most 2^14, so a sum of 2^10 of them is exact in float32. TF32 and bfloat16 hold int8 too.
_EXACT_DEPTH = 1 << 10


def _packed(factor: Factor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Codes and scales as an `MXTensor` has them, in memory's order: `[..., size, K]`, or else `[..., K, size]`."""
    assert factor.scale is not None
    codes, pairs = factor.values.view(torch.uint8), factor.scale.view(torch.uint8)
    if factor.k_dim == -2:
        codes, pairs = codes.mT, pairs.transpose(-3, -2)
    blocks = (layout.depth + BLOCK - 1) // BLOCK
    if layout.along_k:
        return codes, pairs.flatten(-2)[..., :blocks]
    # Two copies of long rows, which are several times as fast as one that gathers pairs.
    return codes.mT, torch.stack([half.mT for half in pairs.unbind(-1)], -2).flatten(-3, -2)[..., :blocks, :]


def activations(x: Factor, layout: Layout) -> Tensor:
    """`[..., M, K]`. MX codes become float32, since `dequantize` would lose a NaN on the way to 16 bits."""
    if layout.fmt is None:
        return x.values
    (values,) = dequantize_raw(_packed(x, layout), (layout.fmt, -1 if layout.along_k else -2, torch.float32))
    return values if layout.along_k else values.mT


def _multiply_mx(x: Tensor, weight: Factor, layout: Layout, bias: Tensor | None, out: Tensor) -> None:
    packed = _packed(weight, layout)
    if layout.along_k:
        linear_raw((x, None, *packed, bias), (None, layout.fmt, out.dtype), (out,))
    else:
        (total,) = mx_matmul((x, *packed), (layout.fmt, 0, torch.float32))
        out.copy_(total if bias is None else total.add_(bias))


def _has_int8_product() -> bool:
    """Without AVX-512's int8 dot products, `torch._int_mm` is a plain loop, tens of times slower than float32."""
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


def _multiply_int8(x: Tensor, token_scale: Tensor | None, weight: Factor, bias: Tensor | None, out: Tensor) -> None:
    """(x @ weight + int32 bias) * scale * token_scale + float bias, in float32 from the bracket on."""
    scale = weight.scale
    assert scale is not None
    if not scale.is_floating_point():  # a float32 in the low half
        scale = scale.view(torch.int64).int().view(torch.float32)
    total = _integer_sums(x, weight.values)
    if bias is not None and bias.dtype == torch.int32:
        total, bias = total.add_(bias), None
    total = total.float().mul_(scale)
    if token_scale is not None:
        total *= token_scale[:, None]
    if bias is not None:
        total += bias
    out.copy_(saturate(total, "int8") if out.dtype == torch.int8 else total)


def multiply_floats(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Where the dtypes differ, in float32, so that the result is still rounded once.

    An `out` of more than two dimensions is contiguous.
    """
    if x.dtype == weight.dtype == out.dtype and (bias is None or bias.dtype == x.dtype):
        x, out = x.flatten(0, -2), out.flatten(0, -2)
        torch.mm(x, weight, out=out) if bias is None else torch.addmm(bias, x, weight, out=out)
    else:
        total = x.float() @ weight.float()
        out.copy_(total if bias is None else total.add_(bias))


def multiply(
    x: Tensor, token_scale: Tensor | None, weight: Factor, layout: Layout, bias: Tensor | None, out: Tensor
) -> None:
    """`x` is from `activations`, `weight` is one matrix, and `bias` is `[N]`. Only int8 reads `token_scale`."""
    if layout.fmt is not None:
        _multiply_mx(x, weight, layout, bias, out)
    elif x.dtype == torch.int8:
        _multiply_int8(x, token_scale, weight, bias, out)
    else:
        multiply_floats(x, weight.values, bias, out)

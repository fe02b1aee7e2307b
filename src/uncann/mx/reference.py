"""The MX operators in plain PyTorch: the definition that every kernel is tested against.

Codes are found by searching the list of a format's values, so nothing here shares a bit trick with a kernel.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.mx.formats import BLOCK, FORMATS, NAN_SCALE, ROTATION_GAIN, Format


def _power_of_two(exponent: Tensor) -> Tensor:
    """Exactly 2^exponent in float32, from -127 to 127."""
    return torch.tensor([2.0**e for e in range(-127, 128)], dtype=torch.float32, device=exponent.device)[exponent + 127]


def _magnitudes(element: Format, count: int, device: torch.device) -> Tensor:
    return torch.tensor([element.magnitude(code) for code in range(count)], dtype=torch.float32, device=device)


def fields(x: Tensor) -> tuple[Tensor, Tensor]:
    """The biased exponent and the 23-bit fraction of non-negative float32 values."""
    bits = x.view(torch.int32)
    return bits // 2**23, bits % 2**23


def scale_bytes(amax: Tensor, element: Format, scale_rule: str) -> Tensor:
    if scale_rule == "rceil":
        exponent, fraction = fields(amax * amax.new_tensor(1 / element.largest))
        return exponent + torch.where(exponent == 0, fraction > 2**22, (exponent < 254) & (fraction > 0))
    exponent, fraction = fields(amax)
    if scale_rule == "even":
        exponent = exponent + (fraction >= 2**23 - 2 ** (22 - element.mantissa_bits))
    return (exponent - element.emax).clamp(0, 254)


def _round(p: Tensor, element: Format, rounding: str) -> Tensor:
    """The code of each float32 value, saturating."""
    values = _magnitudes(element, element.largest_code + 1, p.device)
    size = p.abs().contiguous()
    below = (torch.searchsorted(values, size, right=True) - 1).clamp(max=element.largest_code - 1)
    middle = (values[below] + values[below + 1]) / 2
    if rounding == "rint":
        up = (size > middle) | ((size == middle) & (below % 2 == 1))
    elif rounding == "round":
        up = size >= middle
    else:
        up = torch.where(p < 0, size > values[below], size >= values[below + 1])
    return below + up + p.signbit() * 2 ** (element.bits - 1)


def quantize_blocks(
    x: Tensor, element: Format, rounding: str, axis: int, size: int, rule: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Quantise in blocks of `size`.

    `rule(amax)` gives each block's scale byte, and whether its values become signed zeros.
    """
    length = x.shape[axis]
    padded = F.pad(x.float().movedim(axis, -1), (0, -length % size))
    blocks = padded.unflatten(-1, (padded.shape[-1] // size, size))
    finite = blocks.isfinite().all(-1, keepdim=True)
    blocks = torch.where(finite, blocks, 0)

    scales, flushed = rule(blocks.abs().amax(-1, keepdim=True))
    p = blocks * torch.where(flushed, 0, _power_of_two(127 - scales))
    if x.dtype == torch.bfloat16:
        p = p.bfloat16().float()  # changes only products that underflow

    codes = _round(p, element, rounding).flatten(-2)[..., :length].movedim(-1, axis)
    if element.bits == 4:
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    scales = torch.where(finite, scales, NAN_SCALE).squeeze(-1).movedim(-1, axis)
    return codes.to(torch.uint8), scales.to(torch.uint8)


def mx_rotate(x: Tensor) -> tuple[Tensor]:
    """Rotate each block.

    Sylvester's matrix is H(2n) = [[H(n), H(n)], [H(n), -H(n)]], so each stage joins two halves that are done.
    """
    y = x.float()
    for half in (1, 2, 4, 8, 16):
        a, b = y.unflatten(-1, (x.shape[-1] // (2 * half), 2, half)).unbind(-2)
        y = torch.cat([a + b, a - b], -1).flatten(-2)
    return ((y * ROTATION_GAIN).to(x.dtype),)


def mx_quantize(
    x: Tensor, fmt: str, scale_rule: str, rounding: str, axis: int, rotate: bool = False, *, size: int = BLOCK
) -> tuple[Tensor, Tensor]:
    def rule(amax: Tensor) -> tuple[Tensor, Tensor]:
        scales = scale_bytes(amax, FORMATS[fmt], scale_rule)
        return scales, (scales == 0) & (scale_rule != "rceil")

    if rotate:
        x = mx_rotate(x.movedim(axis, -1))[0].movedim(-1, axis)
    return quantize_blocks(x, FORMATS[fmt], rounding, axis, size, rule)


def mx_dequantize(codes: Tensor, scales: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> tuple[Tensor]:
    element = FORMATS[fmt]
    index = codes.view(torch.uint8).int()
    if element.bits == 4:
        index = torch.stack([index % 16, index // 16], -1).flatten(-2)
    magnitudes = _magnitudes(element, 2 ** (element.bits - 1), codes.device)
    scale = torch.where(scales == NAN_SCALE, math.nan, _power_of_two(scales.int().clamp(max=254) - 127))
    y = torch.cat([magnitudes, -magnitudes])[index] * scale.repeat_interleave(BLOCK, axis).narrow(
        axis, 0, index.shape[axis]
    )

    if dtype == torch.float32 or (dtype == torch.bfloat16 and element.bits == 4):
        return (y.to(dtype),)
    # The Ascend 950's saturating cast. From FP8 it also loses the sign of zero.
    y = torch.where(y.isnan(), 0, y).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    return (torch.where(y == 0, 0, y) if element.bits == 8 else y,)


def _row_sum(terms: Tensor) -> Tensor:
    """The sum over the last dimension, in the Ascend 950's order."""
    width = max(128, 2 ** (terms.shape[-1] - 1).bit_length())
    sums = F.pad(terms, (0, width - terms.shape[-1]))
    while (count := sums.shape[-1]) > 1:
        if count == width or (width == 16384 and count == 128):
            sums = sums[..., : count // 2] + sums[..., count // 2 :]
        else:
            sums = sums[..., 0::2] + sums[..., 1::2]
    return sums


def _norm(s: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """y and rstd of the float32 rows `s`, with every operation rounded to float32."""
    inverse_width, epsilon = torch.tensor(
        [1 / s.shape[-1] if s.shape[-1] else math.inf, eps], dtype=s.dtype, device=s.device
    )
    variance = _row_sum(s * s) * inverse_width + epsilon
    rstd = (1 / variance.double().sqrt()).float()
    y = s * rstd * gamma.float()
    return y if beta is None else y + beta.float(), rstd


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, rstd = _norm(x.float(), gamma, None, eps)
    return y.to(x.dtype), rstd


def add_rms_norm(x: Tensor, residual: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    s = x.float() + residual.float()
    y, rstd = _norm(s, gamma, None, eps)
    return y.to(x.dtype), s.to(x.dtype), rstd


def rms_norm_backward(
    x: Tensor, residual: Tensor | None, gamma: Tensor, rstd: Tensor, grad_y: Tensor, grad_residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    normed = (x.float() if residual is None else x.float() + residual.float()) * rstd
    grad_normed = grad_y.float() * gamma.float()
    grad_s = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * rstd
    if grad_residual is not None:
        grad_s = grad_s + grad_residual.float()
    return grad_s.to(x.dtype), (grad_y.float() * normed).sum_to_size(gamma.shape).to(gamma.dtype)


def rms_norm_mx_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    fmt: str,
    scale_rule: str,
    rounding: str,
    rotate: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd = _norm(x.float(), gamma, beta, eps)
    return *mx_quantize(y.to(x.dtype), fmt, scale_rule, rounding, -1, rotate), rstd


def add_rms_norm_mx_quant(
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    fmt: str,
    scale_rule: str,
    rounding: str,
    rotate: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    s = x.float() + residual.float()
    y, rstd = _norm(s, gamma, beta, eps)
    return *mx_quantize(y.to(x.dtype), fmt, scale_rule, rounding, -1, rotate), s.to(x.dtype), rstd


def swiglu(gate: Tensor, up: Tensor, alpha: float = 1.0) -> Tensor:
    """gate * sigmoid(alpha * gate) * up, in float32."""
    a = gate.float()
    return a / (1 + torch.exp((-alpha * a).double()).float()) * up.float()  # exp is correctly rounded on any device


def swiglu_mx_quant(
    gate: Tensor, up: Tensor, fmt: str, scale_rule: str, rounding: str, rotate: bool = False
) -> tuple[Tensor, Tensor]:
    return mx_quantize(swiglu(gate, up).to(gate.dtype), fmt, scale_rule, rounding, -1, rotate)


def mx_linear(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    x_fmt: str | None,
    fmt: str,
    dtype: torch.dtype,
    rotate: bool = False,
) -> tuple[Tensor]:
    if rotate:
        (x,) = mx_rotate(x)
    if x_scales is not None and x_fmt is not None:
        (x,) = mx_dequantize(x, x_scales, x_fmt, -1, torch.float32)
    (weight,) = mx_dequantize(codes, scales, fmt, -1, torch.float32)
    # In float64, so that neither autocast nor TF32 has a say.
    return (F.linear(x.double(), weight.double(), None if bias is None else bias.double()).float().to(dtype),)


def mx_matmul(x: Tensor, codes: Tensor, scales: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> tuple[Tensor]:
    (weight,) = mx_dequantize(codes, scales, fmt, axis, torch.float32)
    return ((x.double() @ weight.double()).float().to(dtype),)

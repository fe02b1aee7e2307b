"""The values of `quant_mode`, with which tokens are quantised on their way to the experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Packed, Spec
from uncann.ascend.contract.checks import check_chip
from uncann.ascend.operators.moe.copies import Routes
from uncann.ascend.operators.quant import hifloat8
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.codes import divided, encode, largest_magnitudes, round_into, widened
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import TILING
from uncann.mx import paired
from uncann.mx.formats import BLOCK, FormatName
from uncann.mx.quantize import mx_quantize_raw

NONE, STATIC, DYNAMIC, MXFP4, INT4 = -1, 0, 1, 9, 13
_HIF8_CAST, _HIF8_PER_TENSOR, _HIF8_PER_TOKEN = HIF8_MODES = 6, 7, 8
MX_MODES: dict[int, FormatName] = {2: "e5m2", 3: "e4m3", MXFP4: "e2m1", 16: "e5m2", 17: "e4m3"}
_E5M2, _E4M3 = "float8_e5m2", "float8_e4m3fn"
_GROUP_MODES = {4: _E5M2, 5: _E4M3, 11: _E5M2, 12: _E4M3, 14: _E5M2, 15: _E4M3}
_WITH_EXACT_SCALES, _WITH_LEAST_AMAX = (11, 12), (14, 15, 16, 17)
MODES_OF_THE_950 = tuple(sorted((*MX_MODES, *_GROUP_MODES, *HIF8_MODES, INT4)))

_GROUP, _LEAST_AMAX, _FLOAT32_FRACTION = 128, 1e-4, 0x7FFFFF
_LEAST_SCALE_BYTES = {"e5m2": 98, "e4m3": 105}  # what a block whose largest magnitude is `_LEAST_AMAX` gets
_BFLOAT16_FRACTION, _FP8_LARGEST_FRACTION, _BELOW_BFLOAT16 = 0x7F0000, 0x600000, 0xFFFF


def _plan_int4(given: Operands, rows: int, width: int) -> tuple[Packed, Spec]:
    given.check_dtype((torch.float32, torch.bfloat16), "x")
    given.check_dtype((torch.float32,), "scale")
    given.check_shape("scale", (1, width), status=TILING)
    if width % 2:
        raise given.refusal("x", "must have an even last dimension for int4", width, TILING)
    if given["offset"] is not None:
        raise given.refusal("offset", "must be None for int4", "a tensor")
    if given["x_dtype"] is not None:
        given.choose_dtype("x_dtype", {"int4": None})
    return Packed((rows, width // 2), torch.uint8, "int4"), Spec((rows,), torch.float32)


def plan_mx(given: Operands, role: str, rows: int) -> tuple[Packed, Packed | Spec]:
    """The codes and the scales of so many rows of the tokens in `role`."""
    mode, width = given["quant_mode"], given[role].shape[1]
    given.check_dtype(HALVES, role)
    mx.check_packs(given, role, width, MX_MODES[mode], TILING)
    codes, scales = mx.quantized((rows, width), MX_MODES[mode])
    return codes, scales if mode == MXFP4 else Spec((rows, 2 * scales.shape[1]), torch.float8_e8m0fnu)


def plan_for_950(given: Operands, rows: int) -> tuple[Packed, Packed | Spec | None]:
    """The codes and the scales of so many rows of `x`, in one of `MODES_OF_THE_950`."""
    mode, width = given["quant_mode"], given["x"].shape[1]
    check_chip(case := f"{given.name('quant_mode')}={mode}", ONLY_950)
    if mode == INT4:
        return _plan_int4(given, rows, width)
    given.check_dtype(HALVES, "x")
    if mode == _HIF8_PER_TENSOR:
        given.require("scale", why=f" with {case}")
        given.check_dtype((torch.float32,), "scale")
        given.check_shape("scale", (1,), status=TILING)
    if mode in HIF8_MODES:
        each = Spec((rows,), torch.float32) if mode == _HIF8_PER_TOKEN else None
        return Packed((rows, width), torch.uint8, "hifloat8"), each
    if kind := _GROUP_MODES.get(mode):
        groups = (width + _GROUP - 1) // _GROUP
        shape = (rows, (groups + 1) // 2, 2) if mode in _WITH_EXACT_SCALES else (rows, groups)
        return Packed((rows, width), getattr(torch, kind), kind), Spec(shape, torch.float32)
    return plan_mx(given, "x", rows)


def _as_bfloat16_rounds_up(x: Tensor) -> Tensor:
    """Cut float16 values as the chip cuts a block's largest magnitude: to bfloat16, before it rounds the scale up.

    That matters where the significand is just above 1.75. Such a value has the same FP8 code as 1.75, so it is cut too.
    """
    bits = x.float().view(torch.int32)
    just_above = (bits & _BFLOAT16_FRACTION) == _FP8_LARGEST_FRACTION
    return torch.where(just_above, bits & ~_BELOW_BFLOAT16, bits).view(torch.float32).half()


def _raise_small_scales(x: Tensor, codes: Tensor, scales: Tensor, least: int) -> None:
    """Quantises again, with the scale byte `least`, the blocks of `x` that got a smaller one."""
    scales = scales.flatten(1)[:, : -(x.shape[1] // -BLOCK)]
    if (small := scales < least).is_cpu and not small.any():
        return
    again = (x.float() * 2.0 ** (127 - least)).to(codes.dtype).view(torch.uint8)
    codes = codes.view(torch.uint8)
    torch.where(small.repeat_interleave(BLOCK, 1)[:, : x.shape[1]], again, codes, out=codes)
    scales.clamp_min_(least)


def quantize_mx(x: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    fmt = MX_MODES[mode]
    codes, scales = (x.new_empty(shape, dtype=dtype) for shape, dtype, _ in mx.quantized(x.shape, fmt))
    cut = _as_bfloat16_rounds_up(x) if mode != MXFP4 and x.dtype == torch.float16 else x
    options = (fmt, "floor" if mode == MXFP4 else "rceil", "rint", -1)
    mx_quantize_raw.fill((cut,), options, (codes.view(torch.uint8), paired.for_output(scales, x.shape[-1])))
    if mode in _WITH_LEAST_AMAX:
        _raise_small_scales(x, codes, scales, _LEAST_SCALE_BYTES[fmt])
    return codes, scales if mode == MXFP4 else scales.flatten(1)


def _scales_of(values: Tensor, largest: float, least_amax: float = 0) -> Tensor:
    """The scales that take the largest magnitude along the last dimension to `largest`."""
    return divided(largest_magnitudes(values).squeeze(-1).clamp_min_(least_amax), largest)


def _unscaled(values: Tensor, scales: Tensor) -> Tensor:
    """Divide by the scales in place. A scale of 0 leaves its values as they are."""
    return values.div_(scales.masked_fill(scales == 0, 1)[..., None])


def _quantize_groups(x: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    kind, width, exact = _GROUP_MODES[mode], x.shape[1], mode in _WITH_EXACT_SCALES
    groups = F.pad(widened(x), (0, -width % (2 * _GROUP if exact else _GROUP))).unflatten(1, (-1, _GROUP))
    codes = torch.empty_like(groups, dtype=getattr(torch, kind))
    scales = _scales_of(groups, torch.finfo(codes.dtype).max, _LEAST_AMAX if mode in _WITH_LEAST_AMAX else 0)
    not_finite = ~scales.isfinite()
    if exact:
        scales.masked_fill_(scales < torch.finfo(torch.float32).tiny, 0)
    else:  # up to a power of two
        scales.view(torch.int32).add_(_FLOAT32_FRACTION).bitwise_and_(~_FLOAT32_FRACTION)
    scales.masked_fill_(not_finite, torch.nan)
    round_into(codes, groups.div_(scales[..., None]) if exact else _unscaled(groups, scales), kind)
    return codes.flatten(1)[:, :width], scales.unflatten(1, (-1, 2)) if exact else scales


def _quantize_hifloat8(x: Tensor, mode: int, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if mode == _HIF8_CAST:
        return hifloat8.encode(x), None
    if mode == _HIF8_PER_TENSOR:
        assert scale is not None
        return hifloat8.encode((x * scale).clamp_(-hifloat8.MAX, hifloat8.MAX)), None
    scales = _scales_of(values := widened(x), hifloat8.MAX)
    return hifloat8.encode(_unscaled(values, scales)), scales


def _quantize_int4(x: Tensor, smoothing: Tensor | None) -> tuple[Tensor, Tensor]:
    """int4 codes and their scales. The chip multiplies by reciprocals here."""
    values = widened(x) if smoothing is None else widened(x).mul_(smoothing)
    scales = _scales_of(values, 1).mul_(1 / 7)
    codes = x.new_empty((len(x), x.shape[1] // 2), dtype=torch.uint8)
    round_into(codes, values.mul_(scales.reciprocal().masked_fill_(scales == 0, 0)[:, None]), "int4")
    return codes, scales


def quantize_for_950(x: Tensor, mode: int, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The codes and the scales of each token, in the shapes of `plan_for_950`."""
    if mode == INT4:
        return _quantize_int4(x, scale)
    if mode in HIF8_MODES:
        return _quantize_hifloat8(x, mode, scale)
    return quantize_mx(x, mode) if mode in MX_MODES else _quantize_groups(x, mode)


def quantize_static(x: Tensor, scale: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """int8 rows under the given scale and offset, computed in `dtype`."""
    return encode(x.to(dtype, copy=True).mul_(scale.to(dtype)).add_(offset.to(dtype)), "int8")


def quantize_dynamic(x: Tensor, smoothing: Tensor | None) -> tuple[Tensor, Tensor]:
    """int8 rows, and the scale of each."""
    x = x.to(torch.float32, copy=True) if smoothing is None else x * smoothing
    scales = _scales_of(x, 127)
    return encode(_unscaled(x, scales), "int8"), scales


def route_dynamic(
    x: Tensor, routes: Routes, smoothing: Tensor | None, first: int, rows: Tensor, scales: Tensor
) -> None:
    """Route and quantise the tokens.

    `smoothing` has one row, or one for each expert from `first` on. With one, a token is quantised only once.
    """
    if smoothing is None or len(smoothing) == 1:
        for each_token, out in zip(quantize_dynamic(x, smoothing), (rows, scales), strict=True):
            routes.gather(each_token, out)
        return
    found = quantize_dynamic(x[routes.tokens], smoothing[(routes.experts - first).clamp_max_(len(smoothing) - 1)])
    for values, out in zip(found, (rows, scales), strict=True):
        routes.clear_unused(out.copy_(values))

"""How rows are quantised for their way between ranks: tokens, the experts' results, and partial sums."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Packed, Spec
from uncann.ascend.contract.checks import check_chip
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.quant import codes, hifloat8
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ASCEND_950, ONLY_910B, ONLY_950
from uncann.ascend.status import TILING
from uncann.mx import paired, vendor_modes
from uncann.mx.formats import BLOCK, FormatName
from uncann.mx.quantize import mx_quantize_raw
from uncann.mx.tensor import dequantize_raw
from uncann.runtime.checks import either

NONE, STATIC, PER_TOKEN, PER_GROUP, MX, MX_CLIP = range(6)
GROUP = 128
RETURN_FORMATS: dict[int, FormatName] = {3: "e5m2", 4: "e4m3"}
"""The format in which results travel back, by `comm_quant_mode`."""

_HIFLOAT8, _FP4 = "hifloat8", ("float4_e2m1fn_x2", "float4_e1m2fn_x2")
_KINDS = {
    STATIC: ("int8", _HIFLOAT8),
    PER_TOKEN: ("int8", *codes.FP8),
    PER_GROUP: codes.FP8,
    MX: (*codes.FP8, *_FP4),
    MX_CLIP: codes.FP8,
}
_LEAST_CLIPPED_AMAX = 1e-4
_RETURN_BLOCK = 8


class Payload(NamedTuple):
    """What travels for one copy of a token. The shapes are those of one row."""

    mode: int
    kind: str
    """The vendor's name for the type of its elements."""
    row: Spec | Packed
    scales: Spec | None
    is_quantized: bool = False
    """Whether the tokens came quantised, with their scales."""


def _held(given: Operands, role: str, dtype_role: str) -> str:
    """What a tensor's elements are: its own type, unless an argument says otherwise."""
    if given[dtype_role] is None:
        return given.element_type(role)
    return given.dtype_name(dtype_role) or str(given[dtype_role])


def _row(kind: str, width: int) -> Spec | Packed:
    """The spec of one row. `width` counts bytes of FP4. What PyTorch has no dtype for is uint8."""
    dtype = getattr(torch, kind, torch.uint8)
    return Packed((width,), dtype, kind) if kind in (_HIFLOAT8, *_FP4) else Spec((width,), dtype)


def _choose_kind(given: Operands, default: str, choices: tuple[str, ...]) -> str:
    role = "expand_x" if given.in_c else "y_dtype"
    if given.in_c:
        kind = default if given[role] is None else given.element_type(role)
    else:
        kind = default if given[role] is None else given.dtype_name(role) or str(given[role])
    if given.chip != ASCEND_950 or not given.has(role):
        choices = (default,)
    if kind not in choices:
        case = f"with {given.name('quant_mode')}={given['quant_mode']} on the {given.chip}"
        raise given.refusal(role, f"must give the type {either(choices)} {case}", kind)
    return kind


def _plan_quantized(given: Operands, kind: str) -> Payload:
    """The payload of tokens that are codes already. Their scales go with them."""
    x, scales = given["x"], given["scales"]
    check_chip(f"{given.name('x')} of {kind}", ONLY_910B if kind == "int32" else ONLY_950)
    given.check_option("quant_mode", (NONE,), f"for tokens of {kind}", status=TILING)
    given.require("scales", why=f" for tokens of {kind}")
    _choose_kind(given, kind, (kind,))
    scale_kind = _held(given, "scales", "scales_dtype")
    allowed = (mx.E8M0,) if kind in _FP4 else ("float32", mx.E8M0) if kind in codes.FP8 else ("float32",)
    if scale_kind not in allowed or scales.itemsize != (1 if scale_kind == mx.E8M0 else 4):
        raise given.refusal("scales", f"must be {either(allowed)} for tokens of {kind}", scale_kind)
    given.check_rank((1 if kind == "int32" else 2,), "scales", status=TILING)
    given.check_shape("scales", (x.shape[0], *scales.shape[1:]), status=TILING)
    if kind != "int32" and x.itemsize != 1:
        raise given.refusal("x", f"must have elements of one byte to hold {kind}", torch_name(x.dtype))
    scale_row = Spec(scales.shape[1:], getattr(torch, scale_kind))
    row = _row(kind, x.shape[1])
    if not given.in_c and given["y_dtype"] is None:
        row = row._replace(dtype=x.dtype)
    return Payload(NONE, kind, row, scale_row, is_quantized=True)


def plan(given: Operands, experts: int, *, is_first_version: bool) -> Payload:
    """The payload that dispatch's arguments ask for. `experts` counts the shared ones too."""
    mode, width, held = given["quant_mode"], given["x"].shape[1], _held(given, "x", "x_dtype")
    if held in ("int32", _HIFLOAT8, *codes.FP8, *_FP4) and not is_first_version:
        return _plan_quantized(given, held)
    given.check_dtype(HALVES, "x")
    if held != torch_name(given["x"].dtype):
        raise given.refusal("x_dtype", f"must be None or the dtype of {given.name('x')}", held)
    modes = range(PER_TOKEN + 1 if is_first_version else MX_CLIP + 1) if given.chip == ASCEND_950 else (NONE, PER_TOKEN)
    given.check_option("quant_mode", modes, f"on the {given.chip}", status=TILING)
    kind = _choose_kind(given, "int8" if mode else held, _KINDS.get(mode, (held, _HIFLOAT8)))

    case = f" with {given.name('quant_mode')}={mode}"
    if mode in (NONE, MX, MX_CLIP) and given["scales"] is not None:
        raise given.refusal("scales", f"must be None{case}", "a tensor", TILING)
    if mode == STATIC:
        given.require("scales", why=case)
    shapes = [(1,)] if kind == _HIFLOAT8 else [(experts, width), *([(width,), (1,)] if mode == STATIC else [])]
    given.check_dtype((torch.float32,), "scales")
    given.check_shape("scales", *shapes, status=TILING)

    if mode in (MX, MX_CLIP):
        mx.check_packs(given, "x", width, mx.MX_FORMATS[kind], TILING)
        scales = Spec((2 * ((width + 2 * BLOCK - 1) // (2 * BLOCK)),), torch.float8_e8m0fnu)
        return Payload(mode, kind, _row(kind, width // 2 if kind in _FP4 else width), scales)
    shape = {PER_TOKEN: (), PER_GROUP: ((width + GROUP - 1) // GROUP,)}.get(mode)
    return Payload(mode, kind, _row(kind, width), None if shape is None else Spec(shape, torch.float32))


def _rounded(values: Tensor, kind: str) -> Tensor:
    """`codes.encode`, except that hifloat8 does not saturate. The values are overwritten."""
    return hifloat8.encode(values) if kind == _HIFLOAT8 else codes.encode(values, kind)


def blocks_of(values: Tensor, size: int) -> Tensor:
    """The values as `[rows, blocks, size]`: a float32 copy, padded with zeros."""
    return F.pad(codes.widened(values), (0, -values.shape[1] % size)).unflatten(1, (-1, size))


def _quantize_mx(x: Tensor, fmt: FormatName, *, clips: bool = False) -> tuple[Tensor, Tensor]:
    """MX codes as bytes, and their scales in pairs."""
    packed, pairs = (x.new_empty(shape, dtype=torch.uint8) for shape, *_ in mx.quantized(x.shape, fmt))
    if clips:
        packed, scales = vendor_modes.quantize_with_least_amax(x, fmt, 1, BLOCK, _LEAST_CLIPPED_AMAX)
        paired.pair_into(pairs, mx.as_bytes(scales), 1)
    else:
        mx_quantize_raw.fill((x,), (fmt, "floor", "rint", -1), (packed, paired.for_output(pairs, x.shape[1])))
    return mx.as_bytes(packed), pairs


def quantize(payload: Payload, x: Tensor, factors: Tensor | None) -> list[Tensor]:
    """The rows, and their scales if they have any. `factors` broadcast to `x`."""
    mode, kind = payload.mode, payload.kind
    if mode == NONE and kind != _HIFLOAT8:
        return [x]
    if mode in (MX, MX_CLIP):
        packed, pairs = _quantize_mx(x, mx.MX_FORMATS[kind], clips=mode == MX_CLIP)
        return [packed, pairs.flatten(1)]
    values = codes.widened(x) if factors is None else codes.widened(x).mul_(factors)
    if mode in (NONE, STATIC):
        return [_rounded(values, kind)]
    # codes = values * (largest / amax). With a Python number, PyTorch would multiply by a reciprocal.
    blocks = values[:, None] if mode == PER_TOKEN else blocks_of(values, GROUP)
    amax, largest = blocks.abs().amax(2), values.new_full((), codes.RANGES[kind][1])
    ratios = largest / amax
    rows = _rounded(blocks.mul_(ratios[..., None]), kind).flatten(1)[:, : x.shape[1]]
    return [rows, ratios.reciprocal()[:, 0] if mode == PER_TOKEN else amax * largest.reciprocal()]


def int8_by_way_of_half(values: Tensor) -> Tensor:
    """Round to int8 through float16, since the chip has no cast from float32 to int8."""
    return _rounded(values.half().float(), "int8")


def through_tiles(values: Tensor, kind: str) -> Tensor:
    """float32 rows, after they were rounded to FP8 with a scale for each 128 values, and restored."""
    blocks = blocks_of(values, GROUP)
    ratios = values.new_full((), codes.RANGES[kind][1]) / blocks.abs().amax(2, keepdim=True)
    ratios = torch.where(ratios.isinf() | (ratios == 0), 1, ratios)
    return (_rounded(blocks.mul_(ratios), kind).float() / ratios).flatten(1)[:, : values.shape[1]]


def as_returned(rows: Tensor, comm_quant_mode: int) -> Tensor:
    """The experts' results, after they were quantised for the way back and restored."""
    if not comm_quant_mode or not len(rows):
        return rows
    width = rows.shape[1]
    if fmt := RETURN_FORMATS.get(comm_quant_mode):
        packed, pairs = _quantize_mx(rows, fmt)
        (values,) = dequantize_raw((packed, paired.for_input(pairs, width)), (fmt, -1, torch.float32))
        return values.to(rows.dtype)
    blocks = blocks_of(rows, _RETURN_BLOCK)
    scales = blocks.abs().amax(2, keepdim=True).mul_(1 / 127)
    integers = int8_by_way_of_half(blocks.div_(scales))
    return (integers * scales.to(rows.dtype).float()).flatten(1)[:, :width].to(rows.dtype)

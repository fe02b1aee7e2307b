"""`mx_linear` on the CPU: the choice among its kernels. The tiled one also has its gradient."""

from functools import partial

import torch
from torch import Tensor

from uncann.mx import linear_slabs
from uncann.mx.cpu import linear_amx, linear_integers, linear_streamed, linear_tiled, linear_wide
from uncann.mx.cpu.linear_operands import Shape, decoder_of
from uncann.mx.cpu.rotate import mx_rotate
from uncann.mx.formats import FORMATS, logical_shape
from uncann.mx.rotate import on_rotated
from uncann.runtime import staging
from uncann.runtime.cpu import target
from uncann.runtime.cpu.job import Absent
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run


def _most_streamed(fmt: str, *, pairs: bool) -> int:
    """The tokens that stream, in groups of four, in the time of half a panel. Each group decodes the weight anew."""
    return 12 if target.REGISTER_LANES == 16 and not (pairs and FORMATS[fmt].bits == 8) else 8


def _shape(x: Tensor, y: Tensor, width: int) -> Shape:
    return Shape(x.shape[:-1].numel(), y.shape[-1], width, row_stride(x) or 0, row_stride(y) or 0)


def _or_absent(bias: Tensor | None) -> Tensor | Absent:
    return Absent(torch.uint8) if bias is None else bias


def of_floats(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    y: Tensor,
    fmt: str,
    *,
    route: str,
    pairs: bool,
    rotate: bool = False,
) -> Run:
    """The launcher for a float x.

    The route is "streamed", "tiled" or "amx". For the last, and for `pairs`, bfloat16 must hold the values of x.

    Only the streamed route can `rotate`.
    """

    def prepare(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> Run:
        shape, decoder = _shape(x, y, x.shape[-1]), decoder_of(fmt, pairs=pairs)
        if route == "amx":
            return linear_amx.prepare(shape, decoder, codes, scales, bias is not None)
        operands = (x, codes, scales, _or_absent(bias), y)
        if route == "streamed":
            return linear_streamed.prepare(shape, decoder, *operands, rotate=rotate)
        if not 0 < (rest := shape.tokens % target.REGISTER_LANES) <= linear_wide.GROUP:
            return linear_tiled.prepare(shape, decoder, *operands)
        # One group that is left over streams in half the time of half a panel.
        most = linear_tiled.prepare(shape._replace(tokens=shape.tokens - rest), decoder, *operands)
        last = linear_streamed.prepare(shape._replace(tokens=rest), decoder, *operands)

        def run(x: Tensor, *others: Tensor) -> None:
            most(x, *others)
            last(x.view(-1, shape.width)[-rest:], *others[:-1], others[-1].view(-1, shape.rows)[-rest:])

        return run

    return staging.staged(prepare, [staging.rows(tensor) for tensor in (x, codes, scales, bias)], [staging.rows(y)])


def of_integers(
    x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, x_fmt: str, fmt: str
) -> Run:
    def prepare(x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> Run:
        shape = _shape(x, y, logical_shape(x.shape, x_fmt)[-1])
        return linear_integers.prepare(shape, x_fmt, fmt, x, x_scales, codes, scales, _or_absent(bias), y)

    inputs = [staging.rows(tensor) for tensor in (x, x_scales, codes, scales, bias)]
    return staging.staged(prepare, inputs, [staging.rows(y)])


def mx_linear(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    y: Tensor,
    x_fmt: str | None,
    fmt: str,
    dtype: torch.dtype,
    rotate: bool = False,
) -> Run:
    tokens, is_narrow = x.shape[:-1].numel(), x_fmt is not None or x.dtype == torch.bfloat16
    pairs = is_narrow and target.BFLOAT16_DOTS
    route = "tiled" if tokens > _most_streamed(fmt, pairs=pairs) else "streamed"
    gives_bfloat16 = dtype == torch.bfloat16 and (bias is None or bias.dtype == dtype)
    in_bytes = target.BYTE_PRODUCTS and x_fmt is not None and FORMATS[x_fmt].bits == FORMATS[fmt].bits == 4
    if tokens >= linear_amx.LEAST_TOKENS and target.MATRIX_UNITS and is_narrow and gives_bfloat16:
        route = "amx"
    elif x_fmt and x_scales is not None and in_bytes and route == "tiled":
        return of_integers(x, x_scales, codes, scales, bias, y, x_fmt, fmt)
    if rotate and route != "streamed":  # in a pass of its own, or each panel of the weight would rotate x again
        return on_rotated(mx_rotate, lambda x: mx_linear(x, None, codes, scales, bias, y, None, fmt, dtype), x)
    launcher = partial(of_floats, route=route, pairs=pairs and route != "amx", rotate=rotate)
    return linear_slabs.on_decoded_activations(torch.float32, launcher)(
        x, x_scales, codes, scales, bias, y, x_fmt, fmt, dtype
    )


def mx_matmul(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    if axis % 2 == 0:
        return linear_slabs.mx_matmul(x, codes, scales, y, fmt, axis, dtype)

    def prepare(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor) -> Run:
        operands = (x, codes, scales, Absent(torch.uint8), y)
        return linear_tiled.prepare(_shape(x, y, len(codes)), decoder_of(fmt), *operands, transposed=True)

    return staging.staged(prepare, [staging.rows(tensor) for tensor in (x, codes, scales)], [staging.rows(y)])

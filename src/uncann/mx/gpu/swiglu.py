"""`swiglu_mx_quant` in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.codec import make_codec, quantize_rows
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import exp
from uncann.runtime.gpu.launch import Streaming, matrix
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, load, locate, rows_from

_SETTINGS = Settings("swiglu", Streaming(2048), Streaming(1024), Streaming(4096), Streaming(4096, warps=8))


@triton.jit(do_not_specialize=["mode"])
def _swiglu(
    gate: Matrix,
    up: Matrix,
    codes: Matrix,
    scales: Matrix,
    rows: Scalar,
    width: Scalar,
    mode: Scalar,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = gate[0].dtype.element_ty
    band, start = locate(width, COLUMNS)
    row, column = rows_from(band * ROWS, ROWS), columns_from(start, COLUMNS)
    mask = (row < rows) & (column < width)
    a, u = load(gate, row, column, mask), load(up, row, column, mask)
    y = tl.div_rn(a, 1.0 + exp(-a)) * u
    quantize_rows(y, codes, scales, row, row < rows, start, width, mode, dtype, CODEC)


def swiglu_mx_quant(gate: Tensor, up: Tensor, codes: Tensor, scales: Tensor, fmt: str, *options: Any) -> Run:
    schedule = Schedule(gate)
    gate, up = schedule.reads(staging.rows(gate), staging.rows(up))
    codes, scales = schedule.writes(staging.rows(codes), staging.rows(scales))
    rows, width = gate.shape[:-1].numel(), gate.shape[-1]
    mode, codec = make_codec(fmt, *options)
    tiling = schedule.flat_tiling(_SETTINGS, rows, width, gate.dtype, fmt)
    schedule.launch(
        _swiglu,
        tiling.tiles(rows, width),
        tiling,
        gate=matrix(gate),
        up=matrix(up),
        codes=matrix(codes),
        scales=matrix(scales),
        rows=rows,
        width=width,
        mode=mode,
        CODEC=codec,
    )
    return schedule.finish()

"""`swiglu_mx_quant` in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from uncann.mx.gpu.codec import Codec, make_codec, quantize_rows
from uncann.runtime import staging
from uncann.runtime.definition import Run
from uncann.runtime.gpu.floats import exp, narrow, widen
from uncann.runtime.gpu.launch import architecture, flat_tiling, launch, matrix, prepared
from uncann.runtime.gpu.tiles import Matrix, Scalar, columns_from, load, locate, rows_from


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
    y = widen(narrow(tl.div_rn(a, 1.0 + exp(-a)) * u, dtype))
    quantize_rows(y, codes, scales, row, row < rows, start, width, mode, dtype, CODEC)


def _launch(gate: Tensor, up: Tensor, codes: Tensor, scales: Tensor, mode: int, codec: Codec) -> None:
    rows, width = gate.shape[:-1].numel(), gate.shape[-1]
    tiling = flat_tiling(rows, width, architecture(gate), elements=2048)
    launch(
        _swiglu, tiling.tiles(rows, width), tiling, *map(matrix, (gate, up, codes, scales)), rows, width, mode, codec
    )


def swiglu_mx_quant(gate: Tensor, up: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Run:
    inputs, outputs = [staging.rows(gate), staging.rows(up)], [staging.rows(codes), staging.rows(scales)]
    return prepared(_launch, inputs, outputs, *make_codec(*options))

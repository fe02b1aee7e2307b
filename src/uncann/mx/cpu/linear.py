"""`mx_linear` on the CPU: the choice between the streaming kernel and the tiled one, which also has its gradient."""

from functools import partial

import torch
from torch import Tensor

from uncann.mx import linear_slabs
from uncann.mx.cpu import linear_streamed, linear_tiled
from uncann.mx.cpu.linear_operands import Shape, decoding_of, scale_tables
from uncann.runtime import staging
from uncann.runtime.cpu.job import Absent
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run


@partial(linear_slabs.on_decoded_activations, torch.float32)
def mx_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, fmt: str) -> Run:
    def prepare(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> Run:
        shape = Shape(x.shape[:-1].numel(), len(codes), x.shape[-1], row_stride(x) or 0, row_stride(y) or 0)
        kernel = linear_tiled if shape.tokens >= linear_tiled.LEAST_TOKENS else linear_streamed
        bias_or_none = Absent(torch.uint8) if bias is None else bias
        return kernel.prepare(shape, decoding_of(fmt), scale_tables(fmt), x, codes, scales, bias_or_none, y)

    needs = [staging.rows(tensor) for tensor in (x, codes, scales, bias, y)]
    return staging.staged(prepare, needs[:4], needs[4:])


def mx_matmul(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    if axis % 2 == 0:
        return linear_slabs.mx_matmul(x, codes, scales, y, fmt, axis, dtype)

    def prepare(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor) -> Run:
        shape = Shape(x.shape[:-1].numel(), y.shape[-1], len(codes), row_stride(x) or 0, row_stride(y) or 0)
        operands = (x, codes, scales, Absent(torch.uint8), y)
        return linear_tiled.prepare(shape, decoding_of(fmt), scale_tables(fmt), *operands, turned=True)

    return staging.staged(prepare, [staging.rows(tensor) for tensor in (x, codes, scales)], [staging.rows(y)])

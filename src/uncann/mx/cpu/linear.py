"""`mx_linear` on the CPU: the choice between the streaming kernel and the tiled one."""

from functools import partial

import torch
from torch import Tensor

from uncann.mx.cpu import linear_streamed, linear_tiled
from uncann.mx.cpu.linear_operands import Shape, decoding_of, scale_tables
from uncann.mx.linear_slabs import on_decoded_activations
from uncann.runtime import staging
from uncann.runtime.cpu.job import Absent
from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run


@partial(on_decoded_activations, torch.float32)
def mx_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor, fmt: str) -> Run:
    def prepare(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> Run:
        shape = Shape(x.shape[:-1].numel(), len(codes), x.shape[-1], row_stride(x) or 0, row_stride(y) or 0)
        kernel = linear_tiled if shape.tokens >= linear_tiled.LEAST_TOKENS else linear_streamed
        bias_or_none = Absent(torch.uint8) if bias is None else bias
        return kernel.prepare(shape, decoding_of(fmt), scale_tables(fmt), x, codes, scales, bias_or_none, y)

    needs = [staging.rows(tensor) for tensor in (x, codes, scales, bias, y)]
    return staging.staged(prepare, needs[:4], needs[4:])

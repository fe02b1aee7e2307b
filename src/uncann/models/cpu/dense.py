"""A linear layer that is not quantised, for a few tokens: its weight streams through the kernel of `mx_linear`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from uncann.mx.cpu import linear_streamed
from uncann.mx.cpu.linear_operands import Shape, decoder_of
from uncann.runtime.cpu import pages, target
from uncann.runtime.cpu.job import Absent
from uncann.runtime.definition import Run


@functools.lru_cache(maxsize=256)
def _prepared(shape: torch.Size, rows: int, dtype: torch.dtype, has_bias: bool) -> tuple[Run, Callable[[], Tensor]]:
    tokens, width, absent = shape[:-1].numel(), shape[-1], Absent(torch.uint8)
    x, weight, y = (torch.empty(size, dtype=dtype, device="meta") for size in (shape, (rows, width), (tokens, rows)))
    decoder = decoder_of(None, pairs=dtype == torch.bfloat16 and target.BFLOAT16_DOTS)
    operands = (x, weight, absent, y[0] if has_bias else absent, y)
    run = linear_streamed.prepare(Shape(tokens, rows, width, width, rows), decoder, *operands)
    return run, pages.allocator((*shape[:-1], rows), dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, of contiguous tensors of one dtype that are not empty, and whose shapes have been checked."""
    run, allocate = _prepared(x.shape, weight.shape[0], x.dtype, bias is not None)
    y = allocate()
    run(x, weight, y) if bias is None else run(x, weight, bias, y)
    return y

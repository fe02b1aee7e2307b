"""The parts of `mx_linear` that serve any backend, because they stand on its `dequantize`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncann.mx.formats import BLOCK, logical_shape
from uncann.mx.tensor import dequantize_raw
from uncann.runtime.definition import Run

# A slab stays in a CPU's last cache level. On a GPU it must be large enough to be worth two launches.
_SLAB_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}


def on_decoded_activations(dtype: torch.dtype, launcher: Callable[..., Run]) -> Callable[..., Run]:
    """Make `launcher(x, codes, scales, bias, y, fmt)`, which takes floats, into a kernel of `mx_linear`.

    MX activations reach it as `dtype`. They go through float32, as `dequantize` would lose a NaN on the way to 16 bits.
    """

    @functools.wraps(launcher)
    def prepare(
        x: Tensor,
        x_scales: Tensor | None,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        y: Tensor,
        x_fmt: Any,
        fmt: str,
        y_dtype: torch.dtype,
    ) -> Run:
        if x_scales is None:
            return launcher(x, codes, scales, bias, y, fmt)
        run = launcher(x.new_empty(logical_shape(x.shape, x_fmt), dtype=dtype), codes, scales, bias, y, fmt)
        options = (x_fmt, -1, torch.float32)
        return lambda x, x_scales, *tensors: run(dequantize_raw((x, x_scales), options)[0].to(dtype), *tensors)

    return prepare


def mx_matmul(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor, fmt: str, axis: int, dtype: torch.dtype) -> Run:
    """y = x @ weight, from a slab of its rows at a time."""
    width = y.shape[-1]
    rows = max(_SLAB_ELEMENTS[codes.device.type] // (width * BLOCK), 4) * BLOCK
    scale_rows = rows // BLOCK if int(axis) % 2 == 0 else rows

    @torch.no_grad()
    def run(x: Tensor, codes: Tensor, scales: Tensor, y: Tensor) -> None:
        x = x.reshape(-1, len(codes))
        total = x.new_zeros((len(x), width), dtype=torch.float32)
        slab = total.new_empty((min(rows, len(codes)), width))
        for part, *packed in zip(x.split(rows, 1), codes.split(rows), scales.split(scale_rows), strict=True):
            weight = dequantize_raw(tuple(packed), (fmt, axis, torch.float32), (slab[: part.shape[1]],))
            total.addmm_(part.float(), *weight)
        y.copy_(total.view(y.shape))

    return run

"""From an operator's tensors to launches: on their own device and its current stream, with no wait for the GPU."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from uncann.runtime.cpu.slabs import row_stride
from uncann.runtime.definition import Run
from uncann.runtime.staging import Need, staged

INTERPRETED: bool = triton.knobs.runtime.interpret


def prepared(function: Callable[..., None], inputs: Sequence[Need], outputs: Sequence[Need], *options: Any) -> Run:
    """Run `function(*inputs, *outputs, *options)` on tensors that meet their needs, with their device current."""
    given = [need.tensor is not None for need in (*inputs, *outputs)]

    def run(*tensors: Tensor) -> None:
        rest = iter(tensors)
        # The interpreter computes in NumPy, which would warn of every Inf and NaN.
        with torch.cuda.device_of(tensors[0]), np.errstate(all="ignore") if INTERPRETED else contextlib.nullcontext():
            function(*[next(rest) if present else None for present in given], *options)

    return staged(lambda *_: run, inputs, outputs)


class Tiling(NamedTuple):
    """A launch's settings: each program takes a tile of so many rows and columns."""

    rows: int
    columns: int
    warps: int
    stages: int = 1
    """How many iterations of a loop have their loads in flight."""
    registers: int | None = None
    """The most that a thread may take, where that decides how many programs a multiprocessor holds."""

    def tiles(self, rows: int, width: int) -> int:
        """The tiles of a matrix."""
        return -(-rows // self.rows) * -(-width // self.columns)


def power_of_two(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def architecture(x: Tensor) -> int:
    """The compute capability that kernels are compiled for, such as 90, or 0 in the interpreter."""
    return _architecture(x.get_device())


@functools.cache
def _architecture(current_device: int) -> int:
    return 0 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


class Streaming(NamedTuple):
    """A candidate for a kernel that streams: a tile's elements, which give each thread several 128-bit loads."""

    elements: int
    warps: int = 4

    def tiling(self, rows: int, width: int, architecture: int) -> Tiling:
        if not architecture:
            columns = min(max(power_of_two(width), 32), 16 * self.elements)
            return Tiling(min(16 * self.elements // columns, power_of_two(rows)), columns, self.warps)
        columns = min(max(power_of_two(width), 32), self.elements)
        # Rows of 7168 would leave an eighth of their tiles empty at 4096 columns, and none at 1024.
        while columns > 256 and -width % columns > width // 16:
            columns //= 2
        return Tiling(self.elements // columns, columns, self.warps)


def flat_tiling(rows: int, width: int, architecture: int, elements: int = 4096) -> Tiling:
    return Streaming(elements).tiling(rows, width, architecture)


def launch(kernel: Any, programs: int, tiling: Tiling, *arguments: Any, **constants: Any) -> None:
    """Every kernel has the constants ROWS and COLUMNS. No product is fused with a sum unless the kernel says `fma`."""
    kernel[(programs,)](
        *arguments,
        **constants,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,
        supported_fp8_dtypes=(),
    )


def matrix(x: Tensor | None) -> tuple[Tensor, int | None] | None:
    """A kernel's `Matrix`."""
    return None if x is None else (x, x.shape[-1] if x.is_contiguous() else row_stride(x))


def as_float32(number: float) -> float:
    """The interpreter would keep a number in float64 if it lay outside float32's range."""
    return number if 1e-37 < abs(number) < 1e38 and type(number) is float else _rounded(number)


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))

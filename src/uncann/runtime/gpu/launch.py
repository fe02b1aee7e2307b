"""What describes a launch: its tiling, and its operands as a kernel takes them. `schedule` makes the launches."""

from typing import NamedTuple

import numpy as np
import triton
from torch import Tensor

from uncann.runtime.cpu.slabs import row_stride

INTERPRETED: bool = triton.knobs.runtime.interpret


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


def matrix(x: Tensor | None) -> tuple[Tensor, int | None] | None:
    """A kernel's `Matrix`."""
    return None if x is None else (x, x.shape[-1] if x.is_contiguous() else row_stride(x))


def as_float32(number: float) -> float:
    """The interpreter would keep a number in float64 if it lay outside float32's range."""
    return number if 1e-37 < abs(number) < 1e38 and type(number) is float else _rounded(number)


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))

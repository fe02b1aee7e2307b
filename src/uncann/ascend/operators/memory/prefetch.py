"""`npu_prefetch`."""

import math
from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.aclnn import tiles
from uncann.ascend.contract import Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.format.labels import format_of
from uncann.ascend.status import INVALID, Refusal


def _stored_bytes(x: Tensor) -> int:
    """A tensor's size in bytes, with the padding of FRACTAL_NZ's tiles."""
    if (own := format_of(x)) not in tiles.TILE_WIDTHS or x.ndim < 2:
        return x.nbytes
    width = tiles.TILE_WIDTHS[own] or tiles.TILE_BITS // 8 // x.itemsize
    return math.prod(tiles.tiled_shape(x.shape, width)) * x.itemsize


@vendor(Torch("npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()", x="self"))
class Prefetch(VendorOperator):
    """Asks the chip to load up to `max_size` bytes of a tensor, from the byte `offset` on, into its L2 cache.

    No value changes, so uncann makes the checks and nothing else: `max_size` is positive, and `offset` lies within the
    tensor. In the vendor's graph mode, the load starts after `dependency` has been computed. It may be None.

    ```python
    torch_npu.npu_prefetch(torch.ones(64, 64).npu(), None, 4096)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/PrefetchKernelNpuOpApi.cpp",)

    x: Tensor
    dependency: Tensor | None
    max_size: int
    offset: int

    def plan(self, given: Operands) -> Outputs:
        # The vendor's tests look for these words.
        if self.max_size <= 0:
            raise Refusal(INVALID, f"max_size should be greater than zero, but got {self.max_size}")
        if self.offset < 0:
            raise Refusal(INVALID, f"offset should not be smaller than zero, but got {self.offset}")
        return {}

    def compute(self) -> None:
        if self.offset >= (size := _stored_bytes(self.x)):
            raise Refusal(INVALID, f"offset out of range of tensor size, tensor size: {size}, offset: {self.offset}")

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(4, 8), "dependency": None, "max_size": 100}
        yield Sample(common)
        yield Sample(common, dependency=normal(2), offset=63)
        yield Sample(common, max_size=0, refused=(INVALID, "max_size"))
        yield Sample(common, offset=-1, refused=(INVALID, "offset"))
        yield Sample(common, offset=64, refused=(INVALID, "offset"))

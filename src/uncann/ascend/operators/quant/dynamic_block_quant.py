"""The quantiser that finds a float scale for each tile."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import codes
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID

_C_INPUTS = (
    "x, double minScale, const char* roundModeOptional, int64_t dstType, int64_t rowBlockSize, int64_t colBlockSize"
)


@vendor(
    Torch(
        'npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode="rint", int dst_type=1, '
        "int row_block_size=1, int col_block_size=128, float dst_type_max=0.0) -> (Tensor y, Tensor scale)"
    ),
    C(f"DynamicBlockQuant({_C_INPUTS}, yOut, scaleOut)"),
    C(f"DynamicBlockQuantV2({_C_INPUTS}, double dstTypeMax, yOut, scaleOut)"),
)
class DynamicBlockQuant(VendorOperator):
    """Each tile of `row_block_size` by `col_block_size` gets a float32 scale, as in DeepSeek's FP8 training.

    With `largest` as the largest value of the result's type, `scale = min(max(abs(x)) / largest, 1 / min_scale)` and
    `y = x / scale`. So **`min_scale` bounds the scale from above**, unless it is 0. `y` saturates and NaN becomes 0, so
    a tile of zeros gives zeros. The 910B multiplies by reciprocals where the 950 divides, which moves some ties.

    `x` is `[M, N]` or `[B, M, N]`, and `scale` has an entry for each tile, those cut short at the edges included.

    | | 950 | 910B |
    |---|---|---|
    | `x` | float16, bfloat16 or float32 | float16 or bfloat16 |
    | `dst_type` | int8, FP8 or hifloat8 | int8 |
    | `row_block_size` | 1, 64, 128, 256 or 512 | 1 |
    | `col_block_size` | 64, 128, 192 or 256 | 1 or 128 |

    `round_mode` is `"rint"`, and for hifloat8 `"round"`. Only hifloat8 takes a `dst_type_max` but 0: 15, 56, 224 or
    32768, which stands for `largest`.

    ```python
    weight = torch.randn(256, 200).bfloat16().npu()
    y, scale = torch_npu.npu_dynamic_block_quant(weight, dst_type=torch.float8_e4m3fn, row_block_size=128)
    assert scale.shape == (2, 2)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/DynamicBlockQuantNpuOpApi.cpp", "ops-nn: quant/dynamic_block_quant")

    x: Tensor
    min_scale: float
    round_mode: str = "rint"
    dst_type: int
    row_block_size: int
    col_block_size: int
    dst_type_max: float = 0.0

    def plan(self, given: Operands) -> Outputs:
        self.kind = codes.choose_kind(given, "dst_type", ("int8",))
        is_older, on_chip, for_kind = self.chip == ASCEND_910B, f"on the {self.chip}", f"for {self.kind}"
        given.check_dtype(HALVES if is_older else FLOATS, "x")
        given.check_rank((2, 3), "x")
        given.check_option("row_block_size", (1,) if is_older else (1, 64, 128, 256, 512), on_chip)
        given.check_option("col_block_size", (1, 128) if is_older else (64, 128, 192, 256), on_chip)
        given.check_option("round_mode", ("round",) if self.kind == "hifloat8" else ("rint",), for_kind)
        given.check_option("dst_type_max", (0, 15, 56, 224, 32768) if self.kind == "hifloat8" else (0,), for_kind)
        if not self.min_scale >= 0:
            raise given.refusal("min_scale", "must be 0 or more", self.min_scale)
        *batch, rows, width = self.x.shape
        down, across = self.row_block_size, self.col_block_size
        scale = Spec((*batch, (rows + down - 1) // down, (width + across - 1) // across), torch.float32)
        return {"y": codes.described(given, self.x.shape, self.kind), "scale": scale}

    def _scale_tiles(self, tiles: Tensor) -> Tensor:
        """Divides `[..., R, rows, C, columns]` in place, and returns the scales."""
        amax = codes.largest_magnitudes(tiles).amax(-3, keepdim=True)
        largest = self.dst_type_max or codes.RANGES[self.kind][1]
        least = torch.tensor(self.min_scale, dtype=torch.float64).to(amax)
        if self.chip == ASCEND_910B:
            tiles.mul_(codes.over(1, amax).mul_(largest).maximum(least))
            return amax.mul_(1 / largest).minimum(codes.over(1, least.abs()))
        scale = codes.divided(amax, largest)
        if self.min_scale:
            scale = torch.where(scale < math.inf, scale.minimum(codes.over(1, least)), scale)
        tiles.div_(scale)
        return scale

    def compute(self, y: Tensor, scale: Tensor) -> None:
        if not self.x.numel():
            return
        rows, width = self.x.shape[-2:]
        down, across = min(self.row_block_size, rows), min(self.col_block_size, width)
        gaps = (0, -width % across, 0, -rows % down)
        values = codes.widened(F.pad(self.x, gaps) if any(gaps) else self.x)
        tiles = values.unflatten(-1, (-1, across)).unflatten(-3, (-1, down))
        scale.copy_(self._scale_tiles(tiles).view(scale.shape))
        codes.round_into(y, values[..., :rows, :width].contiguous(), self.kind)

    @staticmethod
    def samples() -> Iterator[Sample]:
        int8 = {"x": normal(3, 130), "min_scale": 0.0, "dst_type": DType("int8")}
        int8 |= {"row_block_size": 1, "col_block_size": 128}
        yield Sample(int8, chip=ASCEND_910B)
        yield Sample(int8, dst_type=DType("hifloat8"), round_mode="round", row_block_size=128, dst_type_max=15.0)
        yield Sample(int8, col_block_size=0, refused=(INVALID, "col_block_size"))

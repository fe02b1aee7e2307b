"""The MX quantiser with one scale for each tile of 32 by 32."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import HALVES, C, DType, Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP
from uncann.mx import paired
from uncann.mx.formats import BLOCK, Rounding

_HALF = BLOCK // 2


def _with_maxima(x: Tensor) -> Tensor:
    """`[B, M, N]` as `[B, tiles, 2, 17, N]`: each 16 rows, and under them a row of their tiles' largest magnitudes.

    The core's kernel finds its own scales. A column of 17 is one block to it, and so gets the scale of its whole tile.
    """
    rows, width = x.shape[1:]
    tiles = (F.pad(x, (0, 0, 0, -rows % BLOCK)) if rows % BLOCK else x).unflatten(1, (-1, BLOCK))
    magnitudes = tiles.view(torch.int16) & 0x7FFF  # which have the order of their bits, with NaN on top
    amax = F.pad(magnitudes.amax(2), (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK)).amax(-1).view(x.dtype)
    maxima = amax.repeat_interleave(BLOCK, -1)[:, :, None, None, :width].expand(-1, -1, 2, 1, -1)
    return torch.cat([tiles.unflatten(2, (2, _HALF)), maxima], 3)


@vendor(
    Torch(
        'npu_dynamic_block_mx_quant(Tensor input, *, str round_mode="rint", int dst_type=296, int scale_alg=0, '
        "float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
        x="input",
    ),
    C(
        "DynamicBlockMxQuant(x, const char* roundModeOptional, int64_t dstType, int64_t scaleAlg, double dstTypeMax, "
        "yOut, scale1Out, scale2Out)",
        chip_status=WRONG_CHIP,
    ),
)
class DynamicBlockMxQuant(VendorOperator):
    """Each tile of 32 rows and 32 columns gets one power-of-two scale, so one `y` serves a matrix and its transpose.

    The input is float16 or bfloat16, `[M, N]` or `[B, M, N]`, and not empty. `scale1` repeats each tile's scale for its
    rows, and is laid out as `npu_dynamic_mx_quant` does for `axis=-1`. `scale2` repeats it for its columns, as for
    `axis=-2`.

    The formats and `round_mode` are those of `npu_dynamic_mx_quant`. `scale_alg` is 0, or for E2M1 also 2. Only then
    may `dst_type_max` be 6 or 7, and not 0.

    ```python
    weight = torch.randn(128, 64).bfloat16().npu()
    y, scale1, scale2 = torch_npu.npu_dynamic_block_mx_quant(weight, dst_type=torch.float8_e4m3fn)
    assert scale1.shape == (128, 1, 2) and scale2.shape == (2, 64, 2)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/DynamicBlockMxQuantKernelNpuOpApi.cpp",
        "ops-nn: quant/dynamic_block_mx_quant",
    )

    x: Tensor
    round_mode: Rounding = "rint"
    dst_type: int
    scale_alg: int
    dst_type_max: float

    def plan(self, given: Operands) -> Outputs:
        fmt = given.choose_dtype("dst_type", mx.MX_FORMATS)
        given.check_dtype(HALVES, "x")
        given.check_rank((2, 3), "x")
        given.check_not_empty("x")
        mx.check_packs(given, "x", self.x.shape[-1], fmt)
        mx.check_rounding(given, fmt, fp8_rules=(0,), e2m1_rules=(0, 2))
        case = f"with {given.name('scale_alg')}={self.scale_alg}"
        given.check_option("dst_type_max", (0, 6, 7) if self.scale_alg else (0,), case)
        self.quantizer = MXQuantizer.of(fmt, self.round_mode, self.scale_alg, self.dst_type_max)
        y, scale1 = mx.quantized(self.x.shape, fmt, -1)
        return {"y": y, "scale1": scale1, "scale2": mx.quantized(self.x.shape, fmt, -2)[1]}

    def compute(self, y: Tensor, scale1: Tensor, scale2: Tensor) -> None:
        *batch, rows, width = self.x.shape
        blocks = _with_maxima(self.x.reshape(-1, rows, width))
        codes = scale1.new_empty((*blocks.shape[:-1], y.shape[-1]))
        scales = scale1.new_empty((*blocks.shape[:-2], 1, width))
        self.quantizer.fill(blocks, 3, codes, scales)
        mx.as_bytes(y).copy_(codes[..., :_HALF, :].reshape(*batch, -1, y.shape[-1])[..., :rows, :])
        by_column = scales[:, :, 0, 0].reshape(*batch, -1, width)
        paired.pair_into(scale2, by_column, -2)
        paired.for_output(scale1, width).copy_(by_column[..., ::BLOCK].repeat_interleave(BLOCK, -2)[..., :rows, :])

    @staticmethod
    def samples() -> Iterator[Sample]:
        fp8 = {"x": normal(34, 6), "dst_type": DType("float8_e4m3fn"), "scale_alg": 0, "dst_type_max": 0.0}
        yield Sample(fp8)
        yield Sample(fp8, x=normal(2, 3, 34), dst_type=DType("float4_e2m1fn_x2"), scale_alg=2, dst_type_max=7.0)
        yield Sample(fp8, scale_alg=1, refused=(INVALID, "scale_alg"))

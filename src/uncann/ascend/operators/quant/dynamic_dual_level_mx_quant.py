"""MXFP4 under a second, float32 scale for each 512 values."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.quant import codes
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP
from uncann.mx.formats import BLOCK, FORMATS, Rounding

_RUN = 512


@vendor(
    Torch(
        'npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None, str round_mode="rint") '
        "-> (Tensor, Tensor, Tensor)",
        x="input",
    ),
    C(
        "DynamicDualLevelMxQuant(x, smoothScaleOptional, const char* roundModeOptional, int64_t level0BlockSize, "
        "int64_t level1BlockSize, yOut, level0ScaleOut, level1ScaleOut)",
        chip_status=WRONG_CHIP,
    ),
)
class DynamicDualLevelMxQuant(VendorOperator):
    """Quantises to E2M1 under two scales, so that `x` is about `y * level1_scale * level0_scale`.

    Each run of 512 values along the last dimension gets the float32 `level0_scale = max(abs(x)) * (1 / 6)`, from its
    finite values. `x / level0_scale` is rounded to the input's dtype, and `npu_dynamic_mx_quant` of that gives `y` and
    `level1_scale`. A zero stays a zero.

    The input is float16 or bfloat16, of rank 1 to 7 and not empty, with an even last dimension `N`. `level0_scale` has
    `ceil(N / 512)` entries there. `smooth_scale`, `[N]` and of the same dtype, multiplies the input first. `round_mode`
    is `"rint"`, `"round"` or `"floor"`. In C, the two block sizes must be 512 and 32.

    ```python
    x = torch.randn(4, 1024).bfloat16().npu()
    y, level0_scale, level1_scale = torch_npu.npu_dynamic_dual_level_mx_quant(x)
    assert (y.shape, level0_scale.shape, level1_scale.shape) == ((4, 512), (4, 2), (4, 16, 2))
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/DynamicDualLevelMxQuantKernelNpuOpApi.cpp",
        "ops-nn: quant/dynamic_dual_level_mx_quant",
    )

    x: Tensor
    smooth_scale: Tensor | None
    round_mode: Rounding = "rint"
    level0_block_size: int = _RUN
    level1_block_size: int = BLOCK

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(HALVES, "x")
        given.check_rank((1, mx.MAX_MX_RANK), "x")
        given.check_not_empty("x")
        *leading, width = self.x.shape
        mx.check_packs(given, "x", width, "e2m1")
        given.check_matches(Spec((width,), self.x.dtype), "smooth_scale")
        mx.check_rounding(given, "e2m1")
        given.check_option("level0_block_size", (_RUN,))
        given.check_option("level1_block_size", (BLOCK,))
        y, level1_scale = mx.quantized(self.x.shape, "e2m1")
        level0_scale = Spec((*leading, (width + _RUN - 1) // _RUN), torch.float32)
        return {"y": y, "level0_scale": level0_scale, "level1_scale": level1_scale}

    def compute(self, y: Tensor, level0_scale: Tensor, level1_scale: Tensor) -> None:
        x, width = self.x if self.smooth_scale is None else self.x * self.smooth_scale, self.x.shape[-1]
        size = min(_RUN, width)
        runs = (F.pad(x, (0, -width % size)) if width % size else x).unflatten(-1, (-1, size))
        values = codes.widened(runs)
        amax = codes.largest_magnitudes(values)
        if not amax.isfinite().all():
            amax = codes.largest_magnitudes(values.nan_to_num(0, 0, 0))
        scale = torch.mul(amax, 1 / FORMATS["e2m1"].largest, out=level0_scale.unsqueeze(-1))
        flushed = scale < torch.finfo(torch.float32).tiny
        scaled = values.div_(scale.masked_fill_(flushed, 0)).to(x.dtype)
        if flushed.any():
            scaled = torch.where(runs == 0, runs, scaled)
        MXQuantizer.of("e2m1", self.round_mode).fill_paired(
            scaled.flatten(-2)[..., :width], x.ndim - 1, y, level1_scale
        )

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(2, 520), smooth_scale=normal(520))
        yield Sample(x=normal(2, 520), smooth_scale=normal(1), refused=(INVALID, "smooth_scale"))

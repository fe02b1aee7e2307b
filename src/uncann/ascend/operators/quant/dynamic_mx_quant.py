"""The MX quantiser."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Torch,
    VendorOperator,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer, check_dst_type_max
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP
from uncann.mx import paired, reference, vendor_modes
from uncann.mx.formats import BLOCK, Rounding

_MAX_BLOCK = 1024
_TILING = "ops-nn: quant/dynamic_mx_quant/op_host/arch35/dynamic_mx_quant_tiling_arch35.cpp"


def _in_c(version: str, further: str) -> C:
    options = "int64_t axis, const char* roundModeOptional, int64_t dstType, int64_t blocksize, int64_t scaleAlg"
    return C(
        f"DynamicMxQuant{version}(x, {options}{further}, yOut, mxscaleOut)",
        chip_status=WRONG_CHIP,
        block_size="blocksize",
    )


@vendor(
    Torch(
        'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, '
        "int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)",
        x="input",
    ),
    _in_c("", ""),
    _in_c("V2", ", double dstTypeMax"),
    _in_c("V3", ", double dstTypeMax, double maxLowBound"),
)
class DynamicMxQuant(VendorOperator):
    """Each block of `block_size` values along `axis` gets a power-of-two scale, and `y` is the values divided by it.

    The input is float16, bfloat16 or float32, of rank 1 to 7. `dst_type` is one of the four MX formats. FP8 rounds with
    `"rint"`. FP4 also takes `"round"` and `"floor"`, and needs an even last dimension. `block_size` is a multiple of 32
    up to 1024, and must be 32 for float32 input or with `scale_alg=2`.

    `scale_alg` chooses how a block's largest magnitude, `amax`, sets its scale:

    | `scale_alg` | Formats | Scale |
    |---|---|---|
    | 0 | All | uncann's rule `floor` |
    | 1 | FP8 | uncann's rule `rceil`. A positive `max_low_bound` raises any `amax` but 0 to at least that |
    | 2, with `dst_type_max` 0 or 6 | E2M1 | `floor`, plus 1 if the significand of `amax` exceeds 1.5 |
    | 2, with 7 | E2M1 | The same, above 1.75 |
    | 2, with another from 6 to 12 | E2M1 | The exponent of `amax / dst_type_max`, rounded up |

    Rule 2 reads that significand as bfloat16: float16 is rounded to it, and float32 is cut. uncann applies the vendor's
    last-axis form of the rule to every axis. With bfloat16 on a CUDA device, the rule waits for the device.
    `max_low_bound` must be 0 under the other two rules.

    These modes run in plain PyTorch, and are far slower than the kernels: a `block_size` above 32, `max_low_bound`, and
    rule 2. The last does use the kernels for bfloat16 with `dst_type_max` 0 or 6, unless a block has the scale 0 and
    the input has non-zero values below 2^-124.

    ```python
    x = torch.randn(4, 96).bfloat16().npu()
    y, mxscale = torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    assert y.shape == (4, 96) and mxscale.shape == (4, 2, 2)
    ```
    """

    chips = ONLY_950
    sources = ("op-plugin: op_plugin/ops/opapi/DynamicMxQuantKernelNpuOpApi.cpp", "ops-nn: quant/dynamic_mx_quant")

    x: Tensor
    axis: int
    round_mode: Rounding = "rint"
    dst_type: int
    block_size: int
    scale_alg: int | None
    dst_type_max: float = 0.0
    max_low_bound: float = 0.0

    def _check_blocks(self, given: Operands) -> None:
        if self.block_size % BLOCK or not BLOCK <= self.block_size <= _MAX_BLOCK:
            raise given.refusal("block_size", f"must be a multiple of 32 from 32 to {_MAX_BLOCK}", self.block_size)
        if self.x.dtype == torch.float32:
            given.check_option("block_size", (BLOCK,), "for float32 input")
        if self.scale_alg == 2:
            given.check_option("block_size", (BLOCK,), f"with {given.name('scale_alg')}=2")

    def _check_bounds(self, given: Operands) -> None:
        if not self.max_low_bound >= 0:
            raise given.refusal("max_low_bound", "must be 0 or more", self.max_low_bound)
        if self.scale_alg != 1:
            given.check_option("max_low_bound", (0,), f"unless {given.name('scale_alg')}=1")
        check_dst_type_max(given)

    def plan(self, given: Operands) -> Outputs:
        fmt = given.choose_dtype("dst_type", mx.MX_FORMATS)
        given.check_dtype(FLOATS, "x")
        given.check_rank((1, mx.MAX_MX_RANK), "x")
        given.check_axis("axis", "x")
        self._check_blocks(given)
        mx.check_packs(given, "x", self.x.shape[-1], fmt)
        mx.check_rounding(given, fmt, e2m1_rules=(0, 2))
        self._check_bounds(given)
        self.dim = self.axis % self.x.ndim
        self.quantizer = MXQuantizer.of(fmt, self.round_mode, self.scale_alg, self.dst_type_max)
        y, mxscale = mx.quantized(self.x.shape, fmt, self.axis, self.block_size)
        return {"y": y, "mxscale": mxscale}

    @limit(_TILING)
    def float32_fills_a_block(self, given: Operands) -> None:
        """A float32 input has at least 32 values along `axis`."""
        if self.x.dtype == torch.float32 and self.x.numel() and self.x.shape[self.axis] < BLOCK:
            raise given.refusal("x", "must have 32 or more values along axis as float32", self.x.shape[self.axis])

    def compute(self, y: Tensor, mxscale: Tensor) -> None:
        x, dim, size = self.x, self.dim, self.block_size
        if size == BLOCK and not self.max_low_bound:
            self.quantizer.fill_paired(x, dim, y, mxscale)
            return
        fmt, rule, rounding = self.quantizer.options
        if self.max_low_bound:
            codes, scales = vendor_modes.quantize_with_least_amax(x, fmt, dim, size, self.max_low_bound)
        else:
            codes, scales = reference.mx_quantize(x, fmt, rule, rounding, dim, size=size)
        mx.as_bytes(y).copy_(codes)
        paired.pair_into(mxscale, scales, dim)

    @staticmethod
    def samples() -> Iterator[Sample]:
        fp8 = {"x": normal(3, 70), "axis": -1, "dst_type": DType("float8_e4m3fn"), "block_size": 32, "scale_alg": 0}
        fp4 = fp8 | {"dst_type": DType("float4_e2m1fn_x2")}
        yield Sample(fp8)
        yield Sample(fp4, x=normal(70, 4), axis=0, round_mode="floor")
        yield Sample(fp4, scale_alg=2, dst_type_max=9.0)
        yield Sample(fp8, scale_alg=1, max_low_bound=4.0, block_size=64)
        yield Sample(fp4, x=torch.randn(3, 8), scale_alg=2, exceeds="float32_fills_a_block")
        yield Sample(fp8, block_size=48, refused=(INVALID, "block_size"))
        yield Sample(fp8, round_mode="floor", refused=(INVALID, "round_mode"))

"""The MX quantiser for a matrix that is multiplied both as it is and transposed."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import HALVES, C, DType, Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.operators.quant.mx_quantizer import MXQuantizer, check_dst_type_max
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP
from uncann.mx.formats import Rounding


def _in_c(version: str, further: str) -> C:
    inputs = f"x, const char* roundModeOptional, int64_t dstType, int64_t scaleAlg{further}"
    outputs = "y1Out, mxscale1Out, y2Out, mxscale2Out"
    return C(f"DynamicMxQuantWithDualAxis{version}({inputs}, {outputs})", chip_status=WRONG_CHIP)


@vendor(
    Torch(
        'npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode="rint", int dst_type=296, '
        "int scale_alg=0, float? dst_type_max=0.0) -> (Tensor, Tensor, Tensor, Tensor)",
        x="input",
    ),
    _in_c("", ""),
    _in_c("V2", ", double dstTypeMax"),
)
class DynamicMxQuantWithDualAxis(VendorOperator):
    """`npu_dynamic_mx_quant` twice: `y1` and `mxscale1` with `axis=-1`, and `y2` and `mxscale2` with `axis=-2`.

    Training needs both, since a product's blocks lie along the dimension that it sums over, and the backward pass sums
    over the other one. The input is float16 or bfloat16, of rank 2 to 7. The formats, `round_mode`, `scale_alg` and
    `dst_type_max` are those of `npu_dynamic_mx_quant`. Neither result is transposed, and FP4 is packed along the last
    dimension in both.

    ```python
    x = torch.randn(128, 64).bfloat16().npu()
    y1, mxscale1, y2, mxscale2 = torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=torch.float8_e4m3fn)
    assert mxscale1.shape == (128, 1, 2) and mxscale2.shape == (2, 64, 2)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/DynamicMxQuantWithDualAxisKernelNpuOpApi.cpp",
        "ops-nn: quant/dynamic_mx_quant_with_dual_axis",
    )

    x: Tensor
    round_mode: Rounding = "rint"
    dst_type: int
    scale_alg: int
    dst_type_max: float | None = 0.0

    def plan(self, given: Operands) -> Outputs:
        fmt = given.choose_dtype("dst_type", mx.MX_FORMATS)
        given.check_dtype(HALVES, "x")
        given.check_rank((2, mx.MAX_MX_RANK), "x")
        mx.check_packs(given, "x", self.x.shape[-1], fmt)
        mx.check_rounding(given, fmt, e2m1_rules=(0, 2))
        check_dst_type_max(given)
        self.quantizer = MXQuantizer.of(fmt, self.round_mode, self.scale_alg, self.dst_type_max)
        (y1, mxscale1), (y2, mxscale2) = (mx.quantized(self.x.shape, fmt, axis) for axis in (-1, -2))
        return {"y1": y1, "mxscale1": mxscale1, "y2": y2, "mxscale2": mxscale2}

    def compute(self, y1: Tensor, mxscale1: Tensor, y2: Tensor, mxscale2: Tensor) -> None:
        x = self.x.contiguous()
        self.quantizer.fill_paired(x, x.ndim - 1, y1, mxscale1)
        self.quantizer.fill_paired(x, x.ndim - 2, y2, mxscale2)

    @staticmethod
    def samples() -> Iterator[Sample]:
        fp8 = {"x": normal(34, 6), "dst_type": DType("float8_e4m3fn"), "scale_alg": 0}
        yield Sample(fp8)
        yield Sample(fp8, dst_type=DType("float4_e2m1fn_x2"), scale_alg=2, dst_type_max=7.0)
        yield Sample(fp8, x=normal(6), refused=(INVALID, "x"))

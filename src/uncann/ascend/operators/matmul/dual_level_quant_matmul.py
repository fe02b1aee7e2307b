"""`npu_dual_level_quant_matmul`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, vendor
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.elements import apply_in_blocks
from uncann.ascend.operators.matmul.factors import Matrix
from uncann.ascend.operators.matmul.sample_operands import as_e2m1, e2m1, e8m0, int8, scales
from uncann.ascend.operators.quant.mx_options import SCALE_DTYPES
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID
from uncann.mx.formats import BLOCK
from uncann.mx.paired import paired_shape

_OUTER_BLOCK = 512
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def _values(codes: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    """The values, `[K, size]`, from codes `[size, K/2]` and outer scales `[K/512, size]`."""
    values = products.activations(codes, inner, Matrix(len(codes), 2 * codes.shape[1], "e2m1")).T
    apply_in_blocks(Tensor.mul_, values, outer, (1, _OUTER_BLOCK))
    return values


@vendor(
    Torch(
        "npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, Tensor x2_level0_scale, "
        "Tensor x1_level1_scale, Tensor x2_level1_scale, *, Tensor? bias=None, int output_dtype=15) -> Tensor"
    ),
    C(
        "DualLevelQuantMatmulWeightNz(x1, x2, x1Level0Scale, x2Level0Scale, x1Level1Scale, x2Level1Scale, "
        "optionalBias?, bool transposeX1, bool transposeX2, int64_t level0GroupSize, int64_t level1GroupSize, "
        "aclTensor* out)",
        headers=("aclnn_dual_level_quant_matmul_nz.h",),
        tiled="x2",
        bias="optionalBias",
        y="out",
    ),
)
class DualLevelQuantMatmul(VendorOperator):
    """`x1 @ x2.T + bias`, of MXFP4 operands that have a second, float32 scale for every 512 values along K.

    | Argument | Shape | Holds |
    |---|---|---|
    | `x1`, `x2` | `[M, K/2]`, `[N, K/2]` | Pairs of E2M1, in bytes |
    | `x1_level0_scale`, `x2_level0_scale` | `[M, ceil(K/512)]`, `[ceil(K/512), N]` | float32 |
    | `x1_level1_scale`, `x2_level1_scale` | `[M, ceil(K/64), 2]`, `[N, ceil(K/64), 2]` | E8M0, or its bytes |
    | `bias` | `[N]`, or None | float32 |

    Sums are in float32, and `output_dtype` is bfloat16, the default, or float16. The chip wants `x2` as int8 in
    FRACTAL_NZ. In C, `transposeX1` is false, `transposeX2` is true, and the two group sizes are 512 and 32.

    ```python
    ones = torch.full((2, 32), 0x22, dtype=torch.int8).npu()
    outer, inner = torch.full((2, 1), 0.5).npu(), torch.full((2, 1, 2), 127, dtype=torch.uint8).npu()
    y = torch_npu.npu_dual_level_quant_matmul(ones, torch_npu.npu_format_cast(ones, 29), outer, outer.T, inner, inner)
    assert y.tolist() == [[16, 16], [16, 16]]
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/DualLevelQuantMatmulKernelNpuOpApi.cpp",
        "ops-nn: matmul/dual_level_quant_batch_matmul",
    )

    x1: Tensor
    x2: Tensor
    x1_level0_scale: Tensor
    x2_level0_scale: Tensor
    x1_level1_scale: Tensor
    x2_level1_scale: Tensor
    bias: Tensor | None = None
    output_dtype: int | None = None
    # Only C has these.
    transpose_x1: bool = False
    transpose_x2: bool = True
    level0_group_size: int = _OUTER_BLOCK
    level1_group_size: int = BLOCK

    def plan(self, given: Operands) -> Outputs:
        for role in ("transpose_x1", "transpose_x2", "level0_group_size", "level1_group_size"):
            given.check_option(role, (getattr(DualLevelQuantMatmul, role),))
        given.check_dtype((torch.float4_e2m1fn_x2,) if given.in_c else _BYTES, "x1")
        given.check_dtype(_BYTES, "x2")
        given.check_rank((2,), "x1", "x2")
        given.check_not_empty("x1", "x2")
        (tokens, pairs), width = self.x1.shape, self.x2.shape[0]
        given.check_shape("x2", (width, pairs))
        given.check_dtype((torch.float32,), "x1_level0_scale", "x2_level0_scale", "bias")
        inner_dtypes = (torch.float8_e8m0fnu,) if given.in_c else (*SCALE_DTYPES, torch.int8)
        given.check_dtype(inner_dtypes, "x1_level1_scale", "x2_level1_scale")
        blocks = (2 * pairs + _OUTER_BLOCK - 1) // _OUTER_BLOCK
        given.check_shapes(x1_level0_scale=(tokens, blocks), x2_level0_scale=(blocks, width), bias=(width,))
        given.check_shape("x1_level1_scale", paired_shape((tokens, 2 * pairs), -1))
        given.check_shape("x2_level1_scale", paired_shape((width, 2 * pairs), -1))
        return {"y": Spec((tokens, width), factors.choose_output(given, torch.bfloat16, HALVES, "for FP4 operands"))}

    def compute(self, y: Tensor) -> None:
        x = _values(self.x1, self.x1_level1_scale, self.x1_level0_scale.T).T
        products.multiply_floats(x, _values(self.x2, self.x2_level1_scale, self.x2_level0_scale), self.bias, y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        plain: dict[str, Any] = {"x1": e2m1(3, 32), "x2": int8(4, 32), "bias": torch.randn(4)}
        plain |= {"x1_level0_scale": scales(3, 1), "x1_level1_scale": e8m0(3, 1, 2)}
        plain |= {"x2_level0_scale": scales(1, 4), "x2_level1_scale": e8m0(4, 1, 2)}
        in_c = {"x1": as_e2m1(plain["x1"])}
        yield Sample(plain, in_c=in_c)
        yield Sample(plain, in_c=in_c, x2_level0_scale=scales(4, 1), refused=(INVALID, "x2_level0_scale"))

"""`npu_weight_quant_batchmatmul`, of float activations and a quantised weight."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.factors import E2M1, E4M3, HIFLOAT8, INTEGERS, PACKED, Matrix, Side
from uncann.ascend.operators.matmul.sample_operands import int4, int8, scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_950
from uncann.ascend.status import INVALID
from uncann.mx.formats import BLOCK

_MAX_SIZE = 65535
_INPUTS = (
    "x, weight, antiquantScale, antiquantOffsetOptional, quantScaleOptional, quantOffsetOptional, biasOptional, "
    "int antiquantGroupSize"
)


@vendor(
    Torch(
        "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
        "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0, "
        "int inner_precise=0, int? weight_dtype=None) -> Tensor"
    ),
    C(f"WeightQuantBatchMatmulV2({_INPUTS}, y)", private_formats=("weight",)),
    C(f"WeightQuantBatchMatmulV3({_INPUTS}, int innerPrecise, y)", private_formats=("weight",)),
    C(f"WeightQuantBatchMatmulNz({_INPUTS}, y)", tiled="weight", chips=ONLY_950),
)
class WeightQuantBatchMatmul(VendorOperator):
    """`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`, for `x` `[M, K]` and `weight` `[K, N]`.

    `x` is float16 or bfloat16, and so are the result, the scale and the offset. The sum and the product in brackets are
    each rounded to that dtype. The scale is `[1]` or `[N]`, perhaps with a leading 1. With an `antiquant_group_size` of
    G, a multiple of 32 below K, it is `[ceil(K/G), N]`. The offset has the same shape.

    | `weight` | Held as | Scales | Chip |
    |---|---|---|---|
    | int8 | int8 | Any | Both |
    | int4 | int32 from `npu_convert_weight_to_int4pack` | Any | Both |
    | E4M3 | `float8_e4m3fn` | For channels, with no offset | 950 |
    | hifloat8 | Bytes, with `weight_dtype=290` | For channels, with no offset | 950 |
    | E2M1 | float32 from `npu_convert_weight_to_int4pack` | For groups, with no offset; E8M0 if G is 32 | 950 |

    4-bit codes are packed along the dimension of stride 1, so `weight` is `[K, N/8]`, or a transposed view `[K/8, N]`.

    `bias` is `[N]` or `[1, N]`. Beside a float16 `x` it is float16. Beside bfloat16, the 910B wants float32. The 950
    wants bfloat16, and for an integer weight takes float32 too. `inner_precise` is 0 or 1, and changes nothing here.

    The 910B takes K and N up to 65535, and has two more modes:

    - `quant_scale`, `[1]`, `[N]` or `[1, N]`, gives an int8 result, as a packed scale does in `npu_quant_matmul`. In
      PyTorch, a float32 one is packed for you, with `quant_offset`. Words bring their own offset.
    - For float16 and int8, `antiquant_scale` may be packed words for channels, and the offset is then int32. Such a
      scale multiplies the sums.

    ```python
    codes = torch.randint(-8, 8, (64, 16), dtype=torch.int32).npu()
    x, scale = torch.randn(3, 64).bfloat16().npu(), torch.rand(2, 16).bfloat16().npu()
    weight = torch_npu.npu_convert_weight_to_int4pack(codes)
    assert torch_npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=32).shape == (3, 16)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/WeightQuantBatchMatmulV2KernelNpuOpApi.cpp",
        "ops-nn: matmul/weight_quant_batch_matmul_v2",
    )

    x: Tensor
    weight: Tensor
    antiquant_scale: Tensor
    antiquant_offset: Tensor | None = None
    quant_scale: Tensor | None = None
    quant_offset: Tensor | None = None
    bias: Tensor | None = None
    antiquant_group_size: int = 0
    inner_precise: int = 0
    weight_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_rank((2,), "x", "weight")
        given.check_not_empty("x", "weight")
        given.check_option("inner_precise", (0, 1))
        x = Side("x", self.x, scale_name="", scale=None, dtype_roles=("x_dtype", ""), k_dim=-1)
        weight = Side(
            "weight",
            self.weight,
            scale_name=given.name("antiquant_scale"),
            scale=self.antiquant_scale,
            dtype_roles=("weight_dtype", ""),
            k_dim=-2,
        )
        factors.describe(given, weight, (*INTEGERS, E4M3, HIFLOAT8, E2M1))
        offset = given.name("antiquant_offset"), self.antiquant_offset
        left, right, dtype = factors.plan_antiquant(given, x, weight, offset)
        self.matrix = self._plan_scales(given, weight, right)
        if self.chip != ASCEND_950 and (size := max(right.size, right.depth)) > _MAX_SIZE:
            raise given.refusal("weight", f"must have a K and an N of at most {_MAX_SIZE} on the {self.chip}", size)

        beside_bfloat16 = [dtype] if self.chip == ASCEND_950 else []
        if right.kind in INTEGERS:
            beside_bfloat16.append(torch.float32)
        given.check_dtype(beside_bfloat16 if dtype == torch.bfloat16 else [dtype], "bias")
        given.check_shape("bias", (right.size,), (1, right.size))
        self._check_result_scales(given, right.size)
        return {"y": Spec((left.size, right.size), dtype if self.quant_scale is None else torch.int8)}

    def _plan_scales(self, given: Operands, weight: Side, matrix: Matrix) -> Matrix:
        group, dtype, width = self.antiquant_group_size, self.antiquant_scale.dtype, matrix.size
        if group and (group % BLOCK or not BLOCK <= group < matrix.depth):
            expected = f"must be 0, or a multiple of {BLOCK} below K, {matrix.depth}"
            raise given.refusal("antiquant_group_size", expected, group)
        if self.chip == ASCEND_950 and dtype in PACKED:
            given.check_dtype((self.x.dtype,), "antiquant_scale")
        by_channel = dtype in PACKED or matrix.kind in (E4M3, HIFLOAT8)
        if by_channel or dtype.itemsize == 1:
            given.check_option("antiquant_group_size", (0 if by_channel else BLOCK,), "for such a weight and scales")
        if group:
            return factors.in_blocks(weight, matrix, (1, group))
        if matrix.kind == E2M1:
            raise given.refusal("antiquant_group_size", "must be above 0 for an E2M1 weight", group)
        given.check_shape("antiquant_scale", (width,), (1, width), *([] if by_channel else [(1,), (1, 1)]))
        return matrix

    def _check_result_scales(self, given: Operands, width: int) -> None:
        if self.quant_scale is None:
            if self.quant_offset is not None:
                raise given.refusal("quant_offset", f"must be None without {given.name('quant_scale')}", "a tensor")
            return
        if self.chip == ASCEND_950 or self.antiquant_scale.dtype in PACKED:
            case = f"on the {ASCEND_950}" if self.chip == ASCEND_950 else "beside packed scales"
            raise given.refusal("quant_scale", f"must be None {case}", "a tensor")
        given.check_dtype(PACKED if given.in_c else (torch.float32, *PACKED), "quant_scale")
        given.check_shape("quant_scale", (1,), (width,), (1, width))
        given.check_dtype((torch.float32,), "quant_offset")
        given.check_same_shape("quant_scale", "quant_offset")

    def compute(self, y: Tensor) -> None:
        total = y if self.quant_scale is None else torch.empty_like(y, dtype=torch.float32)
        bias = None if self.bias is None else self.bias.flatten()
        products.multiply(
            self.x, None, self.weight, self.antiquant_scale, self.matrix, bias, total, self.antiquant_offset
        )
        if self.quant_scale is not None:
            words = self.quant_scale if self.quant_scale.dtype in PACKED else pack(self.quant_scale, self.quant_offset)
            products.finish(total, None, words, None, y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        plain: dict[str, Any] = {"x": normal(3, 40), "weight": int8(40, 8), "antiquant_scale": normal(8)}
        yield Sample(plain, antiquant_offset=normal(8), bias=torch.randn(8))
        yield Sample(plain, weight=int4(8, 5).T, antiquant_scale=normal(8, 2).T, antiquant_group_size=32)
        yield Sample(plain, quant_scale=pack(scales(8)).view(torch.uint64), chip=ASCEND_910B)
        yield Sample(plain, antiquant_group_size=64, refused=(INVALID, "antiquant_group_size"))
        yield Sample(plain, bias=normal(8), chip=ASCEND_910B, refused=(INVALID, "bias"))

"""`npu_add_quant_matmul_`, which accumulates a weight's gradient over micro-batches, and its functional form."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import C, DType, Holding, Operands, Outputs, Sample, Torch, VendorOperator, like, vendor
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.factors import FP8, HIFLOAT8, Side
from uncann.ascend.operators.matmul.quant_modes import check_groups, transpose_in_c, unpack_group_size
from uncann.ascend.operators.matmul.sample_operands import scales
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID
from uncann.mx.formats import BLOCK

_ARGUMENTS = (
    "Tensor x1, Tensor x2, Tensor x2_scale, *, Tensor? x1_scale=None, int[]? group_sizes=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None"
)


def _from_c(call: "AddQuantMatmul", given: Operands) -> None:
    transpose_in_c(call, given, "x1_scale", "x2_scale")
    call.group_sizes = unpack_group_size(call.group_size)


@vendor(
    Torch(f"npu_add_quant_matmul_(Tensor(a!) self, {_ARGUMENTS}) -> Tensor(a!)", total="self", y="self"),
    Torch(f"npu_add_quant_matmul(Tensor self, {_ARGUMENTS}) -> Tensor", total="self"),
    C(
        "QuantBatchMatmulInplaceAdd(x1, x2, x1ScaleOptional, x2Scale, aclTensor* yRef, bool transposeX1, "
        "bool transposeX2, int64_t groupSize)",
        adapt=_from_c,
        total="yRef",
        y="yRef",
    ),
)
class AddQuantMatmul(VendorOperator):
    """`self + x1 @ x2`, in float32. `npu_add_quant_matmul_` writes it to `self`, which is `[M, N]`.

    `x1` is `[M, K]` and a transposed view, and `x2` is `[K, N]` and not one, as in a weight's gradient. K is not 0.
    Both scales are required, and the operands are one of these:

    - Any FP8, with MX scales as in `npu_quant_matmul`. `x1_scale` is `[M, ceil(K/64), 2]` and a transposed view too,
      and `x2_scale` is `[ceil(K/64), N, 2]`. `group_sizes` is None or `[1, 1, 32]`, where any may be 0.
    - hifloat8, in bytes with `x1_dtype` and `x2_dtype` of 290. Each scale is one float32.

    In C, `transposeX1` says that `x1` is given as `[K, M]`, and its MX scales as `[ceil(K/64), M, 2]`.

    ```python
    options = {"axis": 0, "dst_type": torch.float8_e4m3fn}
    grad, grad_scale = torch_npu.npu_dynamic_mx_quant(torch.ones(64, 4).bfloat16().npu(), **options)
    x, x_scale = torch_npu.npu_dynamic_mx_quant(torch.ones(64, 8).bfloat16().npu(), **options)
    total, e8m0 = torch.ones(4, 8).npu(), torch_npu.float8_e8m0fnu
    torch_npu.npu_add_quant_matmul_(
        total, grad.T, x, x_scale, x1_scale=grad_scale.transpose(0, 1), x1_scale_dtype=e8m0, x2_scale_dtype=e8m0
    )
    assert (total == 65).all()
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/QuantBatchMatmulInplaceAddNpuOpApi.cpp",
        "op-plugin: op_plugin/ops/opapi/QuantBatchMatmulAddNpuOpApi.cpp",
        "ops-nn: matmul/quant_batch_matmul_inplace_add",
    )
    in_place: ClassVar = {"y": ("total",)}
    output_dtype: ClassVar = "float32"

    total: Tensor
    x1: Tensor
    x2: Tensor
    x2_scale: Tensor
    x1_scale: Any = None
    group_sizes: Sequence[int] | None = None
    x1_dtype: int | None = None
    x2_dtype: int | None = None
    x1_scale_dtype: int | None = None
    x2_scale_dtype: int | None = None
    # Only C has these.
    transpose_x1: bool = False
    transpose_x2: bool = False
    group_size: int = 0

    def plan(self, given: Operands) -> Outputs:
        given.check_rank((2,), "x1", "x2")
        given.check_dtype((torch.float32,), "total")
        if self.x1_scale is None:
            raise given.refusal("x1_scale", "must be a tensor", None)
        x1, x2 = Side.of(given, "x1", "x1_scale", k_dim=-1), Side.of(given, "x2", "x2_scale", k_dim=-2)
        is_mx = factors.is_mx(given, x1, x2)
        case = "beside MX scales" if is_mx else "beside scales that are not MX"
        for side, wanted in ((x1, True), (x2, False)):
            factors.describe(given, side, FP8 if is_mx else (HIFLOAT8,), case)
            if factors.is_transposed(side.values) not in (wanted, None):
                expected = "must be transposed" if wanted else "must not be transposed"
                raise given.refusal(side.name, expected, f"strides {side.values.stride()}")
        check_groups(given, (1, 1, BLOCK) if is_mx else (0, 0, 0), case)
        if not is_mx:
            given.check_dtype((torch.float32,), "x2_scale")
            given.check_shapes(x1_scale=(1,), x2_scale=(1,))
        product = factors.plan_mx(given, x1, x2) if is_mx else factors.plan_scaled(given, x1, x2, ("bias", None))
        self.left, self.right, _ = product
        if self.left.depth == 0:
            raise given.refusal("x1", "must have a K above 0", 0)
        given.check_shape("total", (self.left.size, self.right.size))
        return {"y": like(self.total)}

    def compute(self, y: Tensor) -> None:
        x, product = products.activations(self.x1, self.x1_scale, self.left), y.new_empty(y.shape)
        scale = self.x2_scale if self.right.fmt else self.x1_scale * self.x2_scale
        products.multiply(x, None, self.x2, scale, self.right, None, product)
        torch.add(self.total, product, out=y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        x1, x2 = (torch.randint(8, 64, (5, size), dtype=torch.uint8) for size in (3, 4))
        plain: dict[str, Any] = {"total": torch.randn(3, 4), "x1_scale": scales(1), "x2_scale": scales(1)}
        plain |= {"x1": x1.T, "x2": x2, "x1_dtype": DType(HIFLOAT8), "x2_dtype": DType(HIFLOAT8)}
        in_c = {"x1": Holding(x1, HIFLOAT8), "x2": Holding(x2, HIFLOAT8), "x1_dtype": ..., "x2_dtype": ...}
        yield Sample(plain, in_c=in_c | {"transpose_x1": True})
        yield Sample(plain, x1=x1, in_c=in_c, refused=(INVALID, "x1"))

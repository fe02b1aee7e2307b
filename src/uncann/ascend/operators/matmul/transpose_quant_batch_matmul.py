"""`npu_transpose_quant_batchmatmul`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, DType, Operands, Outputs, Packed, Sample, Spec, Torch, VendorOperator, vendor
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.factors import E4M3, FP8, HIFLOAT8, PACKED, Matrix, Side
from uncann.ascend.operators.matmul.quant_modes import check_groups, unpack_group_size
from uncann.ascend.operators.matmul.sample_operands import e4m3, e8m0
from uncann.ascend.operators.matmul.transpose_batch_matmul import (
    KEPT,
    PERMUTATIONS,
    TOKENS_FIRST,
    TRANSPOSED,
    choose_order,
    permuted_sizes,
)
from uncann.ascend.operators.quant import hifloat8
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID
from uncann.mx.formats import BLOCK

_RESULTS = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_FP8_DEPTH, _FP8_WIDTH = 512, 128


def _from_c(call: "TransposeQuantBatchMatmul", given: Operands) -> None:
    call.group_sizes = unpack_group_size(call.group_size)


_PARAMETERS = (
    f"x1, x2, bias?, x1Scale?, x2Scale, int32_t dtype, int64_t groupSize, {PERMUTATIONS}, int32_t batchSplitFactor, "
    "aclTensor* out"
)
_IN_C: dict[str, Any] = {"headers": ("aclnn_transpose_quant_batch_mat_mul.h",), "private_formats": ("x2",)}
_IN_C |= {"adapt": _from_c, "chip_status": INVALID, "y": "out"}


@vendor(
    Torch(
        "npu_transpose_quant_batchmatmul(Tensor x1, Tensor x2, int dtype, *, Tensor? bias=None, Tensor? x1_scale=None, "
        "Tensor? x2_scale=None, int[]? group_sizes=None, int[]? perm_x1=None, int[]? perm_x2=None, "
        "int[]? perm_y=None, int? batch_split_factor=1, int? x1_dtype=None, int? x2_dtype=None) -> Tensor"
    ),
    C(f"TransposeQuantBatchMatMul({_PARAMETERS})", **_IN_C),
    C(f"TransposeQuantBatchMatMulWeightNz({_PARAMETERS})", tiled="x2", **_IN_C),
)
class TransposeQuantBatchMatmul(VendorOperator):
    """A quantised product for each of B heads: `x1`, `[M, B, K]`, times `x2`, `[B, K, N]`, gives `[M, B, N]`.

    | Operands | `x1_scale` | `x2_scale` | Sizes |
    |---|---|---|---|
    | E4M3, with `float8_e8m0fnu` scales | `[M, B, K/64, 2]` | `[B, K/64, N, 2]` | K is a multiple of 64 |
    | Any FP8, with float32 scales | `[M]` | `[N]` | K is 512, and N is 128 |
    | hifloat8, with packed scales | Not read | `[N]` | Any |

    Sums are in float32, and `dtype` is float16 or bfloat16. hifloat8 operands are bytes, with `x1_dtype` and `x2_dtype`
    of 290. They may also give hifloat8, in uint8. MX needs `group_sizes` of `[1, 1, 32]`, where either 1 may be 0.

    `perm_x2=[0, 2, 1]` says that `x2` is `[B, N, K]`, and its MX scales `[B, N, K/64, 2]`. Float32 scales do not allow
    it. `perm_x1` and `perm_y` are always `[1, 0, 2]`, `batch_split_factor` is 1, and `bias` is None. In C, only MX
    takes a weight in FRACTAL_NZ.

    ```python
    fp8, e8m0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
    x1, x1_scale = torch_npu.npu_dynamic_mx_quant(torch.randn(3, 2, 64).bfloat16().npu(), dst_type=fp8)
    x2, x2_scale = torch_npu.npu_dynamic_mx_quant(torch.randn(2, 8, 64).bfloat16().npu(), dst_type=fp8)
    y = torch_npu.npu_transpose_quant_batchmatmul(
        x1, x2, torch.bfloat16, x1_scale=x1_scale.view(e8m0), x2_scale=x2_scale.view(e8m0),
        group_sizes=[0, 0, 32], perm_x2=[0, 2, 1],
    )
    assert y.shape == (3, 2, 8)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/ops/opapi/TransposeQuantBatchMatMulKernelNpuOpApi.cpp",
        "ops-nn: matmul/transpose_quant_batch_mat_mul",
    )

    x1: Tensor
    x2: Tensor
    dtype: int
    bias: Tensor | None = None
    x1_scale: Any = None
    x2_scale: Any = None
    group_sizes: Sequence[int] | None = None
    perm_x1: Sequence[int] | None = None
    perm_x2: Sequence[int] | None = None
    perm_y: Sequence[int] | None = None
    batch_split_factor: int | None = 1
    x1_dtype: int | None = None
    x2_dtype: int | None = None
    group_size: int = 0

    def plan(self, given: Operands) -> Outputs:
        x1, x2 = (
            Side(role, given[role], scale_name="", scale=None, dtype_roles=(f"{role}_dtype", ""), k_dim=k)
            for role, k in (("x1", -1), ("x2", -2))
        )
        is_hifloat8 = factors.kind_of(given, x1) == HIFLOAT8
        given.require("x2_scale", *([] if is_hifloat8 else ["x1_scale"]))
        is_mx = not is_hifloat8 and self.x2_scale.dtype == torch.float8_e8m0fnu
        self.x2_order = choose_order(given, "perm_x2", KEPT, *([TRANSPOSED] if is_mx or is_hifloat8 else []))
        choose_order(given, "perm_y", TOKENS_FIRST)
        batch, tokens, depth, width = permuted_sizes(given, choose_order(given, "perm_x1", TOKENS_FIRST), self.x2_order)
        given.check_option("batch_split_factor", (1, None))
        kinds = (HIFLOAT8,) if is_hifloat8 else (E4M3,) if is_mx else FP8
        left, right = (factors.describe(given, side, kinds).kind for side in (x1, x2))
        self.left, self.right = Matrix(tokens, depth, kind=left), Matrix(width, depth, kind=right)
        if is_mx:
            self._plan_mx(given, batch)
        else:
            given.check_plain_format("x2")
            given.check_dtype(PACKED if is_hifloat8 else (torch.float32,), "x1_scale", "x2_scale")
            if not is_hifloat8 and (depth != _FP8_DEPTH or width != _FP8_WIDTH):
                expected = f"must have a K of {_FP8_DEPTH} and an N of {_FP8_WIDTH} beside float32 scales"
                raise given.refusal("x2", expected, f"{depth} and {width}")
            given.check_shapes(x2_scale=(width,), **({} if is_hifloat8 else {"x1_scale": (tokens,)}))
        dtype = given.choose_dtype("dtype", _RESULTS | ({HIFLOAT8: torch.uint8} if is_hifloat8 else {}))
        self.encodes, shape = dtype == torch.uint8, (tokens, batch, width)
        return {"y": Packed(shape, dtype, HIFLOAT8) if self.encodes else Spec(shape, dtype)}

    def _plan_mx(self, given: Operands, batch: int) -> None:
        (tokens, depth), width = self.left[:2], self.right.size
        if depth % (2 * BLOCK):
            raise given.refusal("x1", f"must have a K that is a multiple of {2 * BLOCK} for MX operands", depth)
        given.check_dtype((torch.float8_e8m0fnu,), "x1_scale")
        given.check_shape("x1_scale", (tokens, batch, pairs := depth // (2 * BLOCK), 2))
        given.check_shape("x2_scale", (batch, *((pairs, width) if self.x2_order == KEPT else (width, pairs)), 2))
        check_groups(given, (1, 1, BLOCK), "for MX operands")
        if not self.group_sizes or not self.group_sizes[-1]:
            role = "group_size" if given.in_c else "group_sizes"
            raise given.refusal(role, f"must give {BLOCK} along K for MX operands", self.group_sizes)
        along_k = bool(factors.is_transposed(self.x2)) == (self.x2_order == KEPT)
        self.left, self.right = Matrix(tokens, depth, "e4m3"), Matrix(width, depth, "e4m3", along_k)

    def compute(self, y: Tensor) -> None:
        x, weight = products.activations(self.x1, self.x1_scale, self.left), self.x2.permute(self.x2_order)
        heads = y.new_empty(y.shape[1], y.shape[0], y.shape[2], dtype=torch.float32 if self.encodes else y.dtype)
        token_scale = None if self.left.kind == HIFLOAT8 else self.x1_scale
        scale = self.x2_scale.permute(*self.x2_order, 3) if self.right.fmt else self.x2_scale.expand(len(heads), -1)
        for head, out in enumerate(heads):
            products.multiply(x[:, head], token_scale, weight[head], scale[head], self.right, None, out)
        result = hifloat8.encode(heads) if self.encodes else heads
        y.view(result.dtype).copy_(result.transpose(0, 1))

    @staticmethod
    def samples() -> Iterator[Sample]:
        plain: dict[str, Any] = {"perm_x1": TOKENS_FIRST, "perm_x2": TRANSPOSED, "perm_y": TOKENS_FIRST}
        plain |= {"dtype": DType("bfloat16")}
        mx = plain | {"x1": e4m3(3, 2, 64), "x2": e4m3(2, 4, 64), "x1_scale": e8m0(3, 2, 1, 2)}
        mx |= {"x2_scale": e8m0(2, 4, 1, 2)}
        yield Sample(mx, group_sizes=[0, 0, BLOCK], in_c={"group_sizes": ..., "group_size": BLOCK})
        yield Sample(mx, refused=(INVALID, "x1"), x1=e4m3(3, 2, 32))

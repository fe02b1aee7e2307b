"""`npu_transpose_batchmatmul`, a product for each head that leaves the tokens in front."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.aclnn.tiles import FRACTAL_NZ
from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    C,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.matmul import products
from uncann.ascend.operators.matmul.factors import PACKED
from uncann.ascend.operators.matmul.sample_operands import scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.checks import either

KEPT, TOKENS_FIRST, TRANSPOSED = [0, 1, 2], [1, 0, 2], [0, 2, 1]
PERMUTATIONS = "const aclIntArray* permX1, const aclIntArray* permX2, const aclIntArray* permY"

_MAX_SIZE, _USE_HF32 = 65535, 3


def choose_order(given: Operands, role: str, *choices: list[int]) -> list[int]:
    """The permutation in `role`. The first choice is the default."""
    order = choices[0] if given[role] is None else list(given[role])
    if order not in choices:  # in the words that the vendor's tests look for
        raise given.refusal(role, f"should be {either(choices)}", order)
    return order


def permuted_sizes(given: Operands, x1_order: Sequence[int], x2_order: Sequence[int]) -> tuple[int, int, int, int]:
    """B, M, K and N, of the roles `x1` and `x2`."""
    given.check_rank((3,), "x1", "x2")
    given.check_not_empty("x1", "x2")
    if given["bias"] is not None:
        raise given.refusal("bias", "must be None, as it is reserved", "a tensor")
    left, right = [given["x1"].shape[dim] for dim in x1_order], [given["x2"].shape[dim] for dim in x2_order]
    if left[0] != right[0] or left[2] != right[1]:
        names = f"{given.name('x1')} and {given.name('x2')}"
        raise Refusal(INVALID, f"{names} must be [B, M, K] and [B, K, N] once permuted, got {left} and {right}")
    return left[0], left[1], left[2], right[2]


def _to_hf32(values: Tensor) -> Tensor:
    """Round to 11 bits of mantissa, with ties away from zero."""
    return torch.where(values.isnan(), values, ((values.view(torch.int32) + 2**11) & -(2**12)).view(torch.float32))


_PARAMETERS = f"x1, x2, bias?, scale?, {PERMUTATIONS}, int8_t cubeMathType, int32_t batchSplitFactor, aclTensor* out"
_IN_C: dict[str, Any] = {"headers": ("aclnn_transpose_batch_mat_mul.h",), "private_formats": ("x2",), "y": "out"}


@vendor(
    Torch(
        "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, "
        "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor",
        x1="input",
        x2="weight",
    ),
    C(f"TransposeBatchMatMul({_PARAMETERS})", **_IN_C),
    C(f"TransposeBatchMatMulWeightNz({_PARAMETERS})", tiled="x2", **_IN_C),
)
class TransposeBatchMatmul(VendorOperator):
    """`(input.permute(perm_x1) @ weight.permute(perm_x2)).permute(1, 0, 2)`, which is `[M, B, N]`.

    Once permuted, `input` is `[B, M, K]` and `weight` is `[B, K, N]`. Both are float16, bfloat16 or float32, and
    neither is empty. `perm_x1` is `[0, 1, 2]`, the default, or `[1, 0, 2]`. `perm_x2` is `[0, 1, 2]`, the default, or
    `[0, 2, 1]`. `perm_y` is always `[1, 0, 2]`, and `bias` always None.

    A `batch_split_factor` of F above 1 divides B, and gives `[F, M, B * N / F]`.

    `scale` is `[B * N]` words from `npu_trans_quant_param`, for float16 operands and no split. The result is then int8
    `[M, 1, B * N]`: the sums are scaled, rounded to even and offset, and they saturate.

    On the 910B, B, N and `B * N` with a scale are below 65536, and so is K under the default `perm_x1`. Under the
    other, a scale or a split needs `B * K` below 65536. A transposed weight needs `perm_x1=[1, 0, 2]`, and takes
    neither a scale nor a split.

    In C, the output may be any of the three floats. A `cubeMathType` of 3 rounds float32 operands to HF32, and the
    others change nothing. The `WeightNz` function takes no float32.

    ```python
    tokens, weight = torch.randn(3, 4, 16).npu(), torch.randn(4, 16, 32).npu()
    y = torch_npu.npu_transpose_batchmatmul(tokens, weight, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))
    assert y.shape == (3, 4, 32)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/TransposeBatchMatMulKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_transpose_batchmatmul.md",
        "ops-nn: matmul/transpose_batch_mat_mul",
    )

    x1: Tensor
    x2: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    perm_x1: Sequence[int] | None = None
    perm_x2: Sequence[int] | None = None
    perm_y: Sequence[int] | None = None
    batch_split_factor: int | None = 1
    cube_math_type: int = 0

    def plan(self, given: Operands) -> Outputs:
        self.x1_order = choose_order(given, "perm_x1", KEPT, TOKENS_FIRST)
        self.x2_order = choose_order(given, "perm_x2", KEPT, TRANSPOSED)
        choose_order(given, "perm_y", TOKENS_FIRST)
        is_tiled = given.format_of("x2") == FRACTAL_NZ
        given.check_dtype((torch.float16,) if self.scale is not None else HALVES if is_tiled else FLOATS, "x1")
        given.check_dtype((self.x1.dtype,), "x2")
        given.check_between("cube_math_type", 0 if self.chip == ASCEND_950 else -1, 4)
        batch, tokens, depth, width = permuted_sizes(given, self.x1_order, self.x2_order)
        given.check_dtype(PACKED, "scale")
        given.check_shape("scale", (batch * width,))
        self.parts = parts = 1 if self.batch_split_factor is None else self.batch_split_factor
        if parts < 1 or batch % parts or (parts > 1 and self.scale is not None):
            expected = "must be 1 beside a scale" if self.scale is not None else f"must divide B, {batch}"
            raise given.refusal("batch_split_factor", expected, parts)
        if self.chip != ASCEND_950:
            self._check_on_910b(given, batch, depth, width)
        if self.scale is not None:
            return {"y": Spec((tokens, 1, batch * width), torch.int8)}
        given.check_dtype(FLOATS, "y")
        shape = (tokens, batch, width) if parts == 1 else (parts, tokens, batch // parts * width)
        return {"y": Spec(shape, given["y"].dtype if given.in_c else self.x1.dtype)}

    def _check_on_910b(self, given: Operands, batch: int, depth: int, width: int) -> None:
        is_plain, tokens_first = self.scale is None and self.parts == 1, self.x1_order == TOKENS_FIRST
        sizes = {"B": batch, "N": width} | ({} if self.scale is None else {"B * N": batch * width})
        sizes |= {"K": depth} if not tokens_first else {} if is_plain else {"B * K": batch * depth}
        for name, size in sizes.items():
            if size > _MAX_SIZE:
                raise given.refusal("x2", f"must have a {name} of at most {_MAX_SIZE} on the {self.chip}", size)
        if self.x2_order == TRANSPOSED and not (is_plain and tokens_first):
            unless = f"unless {given.name('perm_x1')} is {TOKENS_FIRST}, with no scale and no split"
            raise given.refusal("perm_x2", f"must be {KEPT} on the {self.chip}, {unless}", TRANSPOSED)

    def compute(self, y: Tensor) -> None:
        left, right = self.x1.permute(self.x1_order), self.x2.permute(self.x2_order)
        if self.scale is not None:
            total = torch.bmm(left.float(), right.float()).transpose(0, 1).reshape(y.shape)
            products.finish(total, None, self.scale, None, y)
            return
        if self.cube_math_type == _USE_HF32 and left.dtype == torch.float32:
            left, right = _to_hf32(left), _to_hf32(right)
        total = torch.bmm(left, right).unflatten(0, (self.parts, -1)).transpose(1, 2)
        y.view(total.shape).copy_(total)

    @staticmethod
    def samples() -> Iterator[Sample]:
        orders = {"perm_x1": KEPT, "perm_x2": KEPT, "perm_y": TOKENS_FIRST}
        plain: dict[str, Any] = {"x1": normal(4, 3, 8), "x2": normal(4, 8, 2), **orders}
        yield Sample(plain, batch_split_factor=2)
        yield Sample(plain, x1=normal(3, 4, 8), x2=normal(4, 2, 8), perm_x1=TOKENS_FIRST, perm_x2=TRANSPOSED)
        yield Sample(plain, x1=plain["x1"].half(), x2=plain["x2"].half(), scale=pack(999 * scales(8)))
        yield Sample(plain, batch_split_factor=3, refused=(INVALID, "batch_split_factor"))
        yield Sample(plain, x2=normal(4, 2, 8), perm_x2=TRANSPOSED, chip=ASCEND_910B, refused=(INVALID, "perm_x2"))

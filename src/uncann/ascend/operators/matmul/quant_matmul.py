"""`npu_quant_matmul`, on operands of every kind."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    C,
    DType,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    limit,
    vendor,
)
from uncann.ascend.dtypes import torch_name
from uncann.ascend.operators.matmul import factors, products
from uncann.ascend.operators.matmul.factors import E2M1, INTEGERS, MAX_MATMUL_RANK, PACKED, Product, Side
from uncann.ascend.operators.matmul.quant_modes import plan_mode, transpose_in_c, unpack_group_size
from uncann.ascend.operators.matmul.sample_operands import as_e2m1, e2m1, e4m3, e8m0, int4, int8, int32, scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_910B
from uncann.ascend.status import INVALID, NO_KERNEL, Refusal
from uncann.mx.formats import BLOCK

_CHECKS = "ops-nn: matmul/quant_batch_matmul_v3/op_api"
_MAX_LAST_SIZE = 65535


def _from_c(call: "QuantMatmul", given: Operands) -> None:
    transpose_in_c(call, given, "pertoken_scale", "scale")
    if given.has("group_size"):
        call.group_sizes = unpack_group_size(call.group_size)


def _from_old_c(call: "QuantMatmul", given: Operands) -> None:
    """Adapt the first two C versions, whose scale is a number, or words that are padded."""
    given.check_rank((2, 3), "x1", "x2")
    given.check_dtype((torch.int8,), "x1", "x2")
    given.check_dtype((torch.float16,), "y")
    given.check_dtype((torch.int32,), "bias")
    given.check_rank((1,), "bias")
    _from_c(call, given)
    if call.padded_scale is None:
        call.scale = pack(call.x1.new_full((1,), given["single_scale"], dtype=torch.float64).float())
    else:
        given.check_dtype((torch.uint64,), "padded_scale")
        given.check_shape("padded_scale", (-(-call.x2.shape[-1] // 16) * 16,))
        call.scale = call.padded_scale[: call.x2.shape[-1]]


_FLAGS = "bool transposeX1, bool transposeX2"
_V5 = f"x1, x2, x1Scale?, x2Scale, yScale?, x1Offset?, x2Offset?, yOffset?, bias?, {_FLAGS}, int64_t groupSize, out"
_IN_C: dict[str, Any] = {"adapt": _from_c, "private_formats": ("x2",), "y": "out"}
_IN_V5: dict[str, Any] = _IN_C | {"pertoken_scale": "x1Scale", "scale": "x2Scale", "offset": "x2Offset"}
_IN_OLD_C: dict[str, Any] = {"headers": ("aclnn_quant_matmul.h",), "chips": ONLY_910B, "adapt": _from_old_c, "y": "out"}


@vendor(
    Torch(
        "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
        "Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
        "int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) "
        "-> Tensor"
    ),
    C(f"QuantMatmulV5({_V5})", **_IN_V5),
    C(f"QuantMatmulWeightNz({_V5})", tiled="x2", **_IN_V5),
    C(f"QuantMatmulV4(x1, x2, scale, offset?, pertokenScaleOptional, bias?, {_FLAGS}, out)", **_IN_C),
    C(f"QuantMatmulV3(x1, x2, scale, offset?, bias?, {_FLAGS}, out)", **_IN_C),
    C(
        "QuantMatmulV2(x1, x2, bias?, deqScale, bool adjX1, bool adjX2, out)",
        padded_scale="deqScale",
        transpose_x1="adjX1",
        transpose_x2="adjX2",
        **_IN_OLD_C,
    ),
    C("QuantMatmul(x1, x2, bias?, float deqScale, out)", single_scale="deqScale", **_IN_OLD_C),
)
class QuantMatmul(VendorOperator):
    """`x1`, `[..., M, K]`, times `x2`, `[..., K, N]`. Each has rank 2 to 6, and their batches broadcast.

    `bias` is `[N]`, or `[batch, 1, N]` for a result of rank 3, or on the 950 `[1, N]` for a result of rank 2.

    | Operands | `scale` | `pertoken_scale` | `bias` | Result |
    |---|---|---|---|---|
    | int8 | `[N]` or `[1]`: float32, bfloat16 or packed | `[M]` or None | int32 or a float | int8, int32 or a float |
    | int4 | The same | `[M]`, or None for float16 | The same | 16 bits |
    | FP8, or hifloat8 | `[N]` or `[1]`: float32 or packed | `[M]`, `[1]` or None | float32 | A float |
    | Those or int8, in blocks | `[..., K/128, N/128]` | `[..., M or M/128, K/128]` | float32, for int8 | A float |
    | int4 in groups | `[K/256, N]` | `[M, 1]` | None | 16 bits |
    | int8 with int4 | Packed `[N]` or `[K/256, N]` | `[M]` or `[M, 1]` | None | 16 bits |
    | E4M3 with E2M1 | `[K/32, N]`, in the result's dtype | None | None | 16 bits |
    | MX | `[..., K/64, N, 2]` | `[..., M, K/64, 2]` | float32 | A float |

    Quotients are rounded up, and scales are float32 unless stated. `output_dtype` is int8 by default. `group_sizes`
    may repeat how many values share a scale along M, N and K, with 0 for any of them. FP8, hifloat8 and FP4 need the
    950. hifloat8 is bytes, with `x1_dtype` and `x2_dtype` of 290. int4 comes eight to an int32.

    **int8** sums are exact, in int32. They are multiplied by `scale` and then by `pertoken_scale`, in float32. An int32
    bias is added before that, and a float one after. An int32 result is not scaled. An int8 result is rounded to even
    and clamped to [-256, 255], gets its offset, and saturates. **int4** is the same, with an `x2` of rank 2.

    Packed words come from `npu_trans_quant_param`, and **keep 10 bits of a scale's mantissa**. In PyTorch, a float32
    `scale` without `pertoken_scale` is packed for you, with `offset`, unless the result is int32, or is bfloat16 from
    integers with no `x1_dtype`. `offset` is float32 `[N]` or `[1]`, for an int8 result only. Words that are packed
    already bring their own offset, and `offset` is then not read. The 950 also keeps only 10 bits of a single `scale`,
    if there is neither `pertoken_scale` nor a float bias.

    **FP8 and hifloat8** sums are in float32. Without `pertoken_scale`, **the bias is added before scaling**. Two single
    scales without a bias are multiplied first, and keep 10 bits. In blocks, each scale covers 128 values along K, and
    an operand and its scales are both transposed views or both not.

    **int4 in groups** gives `(x1 @ ((x2 - offset) * scale)) * pertoken_scale`. `offset` is float16, in the shape of
    `scale`. `x2` is transposed, K is a multiple of 1024, and N of 256.

    **int8 with int4**, on the 910B, gives `((x1 - 8) @ (x2 * scale) + offset) * pertoken_scale`. So `offset`, which is
    `yOffset` in C, should be the float32 `8 * (x2 * scale).sum(0)`. The chip sums in float16, and uncann in float32.

    **E4M3 with E2M1** and scales of 16 bits gives `(x1 @ e4m3(x2 * scale)) * y_scale`, for packed `y_scale` `[1, N]`.

    **MX** sums are in float32, and are rounded once. A scale of 255 gives NaN. The scales are `float8_e8m0fnu`, or
    uint8 with `scale_dtype` and `pertoken_scale_dtype` of 293. `group_sizes` is None or `[1, 1, 32]`, and any of the
    three may be 0. An operand and its scales are both transposed views or both not. The operands are one of these:

    - Any two FP8 formats.
    - E2M1 with E2M1: `float4_e2m1fn_x2`, or uint8 with `x1_dtype` and `x2_dtype` of 296. K is above 2.
    - E4M3 with an E2M1 weight. Both have rank 2, `x2` is a transposed view, and K is a multiple of 8. The result has
      16 bits, and `bias` is `[1, N]` in its dtype.

    **4-bit codes are packed along the dimension of stride 1**: a transposed `x2` of bytes is `[K/2, N]`, and a
    contiguous one `[K, N/2]`. An E2M1 weight may also be float32 words from `npu_convert_weight_to_int4pack`.

    In C, `transposeX2` says that `x2` is `[..., N, K]` and its MX scales `[..., N, ceil(K/64), 2]`, and `transposeX1`
    likewise. Other scales of rank 2 are transposed too, but for those of int4. `groupSize` is `M << 32 | N << 16 | K`,
    of the three group sizes. The first two versions give float16, and V2 takes uint64 words that are padded to a
    multiple of 16.

    A transposed MX weight runs the kernels of `mx_linear`. A contiguous one, which is how vllm-ascend keeps MXFP8, is
    decoded a slab at a time, and is slower for a few tokens. int8 uses PyTorch's integer product on CPUs with AVX-512
    VNNI, and elsewhere float32 products that are short enough to be exact.

    An MXFP4 layer, as vllm-ascend calls it:

    ```python
    fp4, e8m0 = torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu
    x, weight = torch.randn(4, 128).bfloat16().npu(), torch.randn(16, 128).bfloat16().npu()
    codes, scale = torch_npu.npu_dynamic_mx_quant(weight, dst_type=fp4)
    x1, token_scale = torch_npu.npu_dynamic_mx_quant(x, dst_type=fp4, round_mode="round")
    y = torch_npu.npu_quant_matmul(
        x1, codes.T, scale.transpose(0, 1), pertoken_scale=token_scale, output_dtype=x.dtype,
        x1_dtype=fp4, x2_dtype=fp4, scale_dtype=e8m0, pertoken_scale_dtype=e8m0, group_sizes=[1, 1, 32],
    )
    assert y.shape == (4, 16)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/QuantMatmulKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_quant_matmul.md",
        "ops-nn: matmul/quant_batch_matmul_v4",
        "ops-nn: matmul/quant_batch_matmul_v3",
        "ops-nn: matmul/quant_matmul",
    )

    x1: Tensor
    x2: Tensor
    scale: Any = None
    offset: Tensor | None = None
    pertoken_scale: Tensor | None = None
    bias: Tensor | None = None
    output_dtype: int | None = None
    x1_dtype: int | None = None
    x2_dtype: int | None = None
    pertoken_scale_dtype: int | None = None
    scale_dtype: int | None = None
    group_sizes: Sequence[int] | None = None
    y_scale: Any = None
    # Only C has these.
    x1_offset: Tensor | None = None
    y_offset: Tensor | None = None
    transpose_x1: bool = False
    transpose_x2: bool = False
    group_size: int = 0
    padded_scale: Tensor | None = None
    single_scale: float | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_rank((2, MAX_MATMUL_RANK), "x1", "x2")
        x1, x2 = Side.of(given, "x1", "pertoken_scale", k_dim=-1), Side.of(given, "x2", "scale", k_dim=-2)
        self.product = product = plan_mode(given, x1, x2)
        self.packs = self._packs(given, product)
        if self.offset is not None and product.dtype == torch.int8 and not (self.packs or self.scale.dtype in PACKED):
            raise given.refusal("scale", "must be packed, or one that gets packed, beside an offset", "another")
        batches, width = self._batches(), product.right.size
        has_rows = len(batches) == 1 or (not batches and self.chip == ASCEND_950)
        given.check_shape("bias", (width,), *([(*batches, 1, width)] if has_rows else []))
        return {"y": Spec((*batches, product.left.size, width), product.dtype)}

    def _packs(self, given: Operands, product: Product) -> bool:
        """Whether a float32 scale loses all but 10 bits of its mantissa."""
        if self.scale.dtype != torch.float32 or product.dtype == torch.int32 or product.right.block:
            return False
        is_integer, is_single = product.left.kind in INTEGERS, bool(self.scale.shape[0] == 1)
        if self.pertoken_scale is not None:
            return not is_integer and is_single and self.bias is None and bool(self.pertoken_scale.shape[0] == 1)
        by_adapter = not given.in_c and (product.dtype != torch.bfloat16 or self.x1_dtype is not None or not is_integer)
        has_float_bias = self.bias is not None and self.bias.dtype != torch.int32
        by_kernel = self.chip == ASCEND_950 and product.dtype == torch.bfloat16 and not has_float_bias
        return by_adapter or (by_kernel and is_single)

    def _batches(self) -> Sequence[int]:
        first, second = self.x1.shape[:-2], self.x2.shape[:-2]
        if any(a != b and a != 1 and b != 1 for a, b in zip(reversed(first), reversed(second), strict=False)):
            got = f"{tuple(first)} and {tuple(second)}"
            raise Refusal(INVALID, f"x1 and x2 must have batches that broadcast, got {got}")
        return torch.broadcast_shapes(first, second) if second else first

    def compute(self, y: Tensor) -> None:
        (left, right, _), batches, own_batches = self.product, y.shape[:-2], self.x2.shape[:-2]
        x = products.activations(self.x1, self.pertoken_scale, left).expand(*batches, left.size, left.depth)
        scale, token_scale = self.scale, None if left.block else self.pertoken_scale
        if (left.kind, right.kind) == ("int8", "int4"):
            correction = self.y_offset if self.form.in_c else self.offset
            products.multiply_int8_by_int4(x, token_scale, self.x2, scale, right, correction, y)
            return
        if right.kind == E2M1:
            products.multiply_e4m3_by_e2m1(x, self.x2, scale, right, self.y_scale, y)
            return
        if self.packs:
            scale, token_scale = pack(scale if token_scale is None else scale * token_scale, self.offset), None
        offset = -self.offset if self.offset is not None and right.kind == "int4" and right.block else None
        bias: Any = self.bias if self.bias is None or self.bias.ndim == 1 else self.bias.squeeze(-2)
        bias_varies = bias is not None and bias.ndim == 2
        is_one_product = own_batches.numel() == 1 and not bias_varies
        for index in [()] if is_one_product else itertools.product(*map(range, batches)):
            padded = (0,) * len(batches) + index
            own = tuple(
                at % size for at, size in zip(padded[len(padded) - len(own_batches) :], own_batches, strict=True)
            )
            own_scale, own_bias = (
                scale[own] if right.fmt or right.block else scale,
                bias[index] if bias_varies else bias,
            )
            products.multiply(x[index], token_scale, self.x2[own], own_scale, right, own_bias, y[index], offset)

    @limit(_CHECKS)
    def int8_dtypes(self, given: Operands) -> None:
        """int8 operands give no float32. `pertoken_scale` needs a result of 16 bits, and a bfloat16 `scale` one of
        bfloat16 or int32. Without `pertoken_scale`, int8 and float16 need a scale that is or gets packed, and an int32
        bias. A 16-bit bias has the dtype of the result."""
        if self.product.right.kind != "int8" or self.product.right.block:
            return
        dtype, per_token = self.product.dtype, self.pertoken_scale is not None
        result, case = "y" if given.in_c else "output_dtype", f"for a result of {torch_name(dtype)}"
        if dtype == torch.float32 or (per_token and dtype not in HALVES):
            expected = "float16 or bfloat16 with scales for tokens" if per_token else "int8, int32, float16 or bfloat16"
            raise given.refusal(result, f"must be {expected}", torch_name(dtype))
        in_matrix_unit = dtype in (torch.int8, torch.float16) and not per_token
        if (self.scale.dtype == torch.bfloat16 and dtype in (torch.int8, torch.float16)) or (
            in_matrix_unit and not (self.packs or self.scale.dtype in PACKED)
        ):
            expected = "int64 or uint64" if in_matrix_unit and given.in_c else "float32 or packed"
            raise given.refusal("scale", f"must be {expected} {case}", torch_name(self.scale.dtype))
        given.check_dtype((torch.int32,) if in_matrix_unit else (torch.int32, torch.float32, dtype), "bias")

    @limit(_CHECKS, chips=ONLY_910B)
    def last_dimension(self, given: Operands) -> None:
        """The rows of `x1` and `x2`, as they lie in memory, have at most 65535 elements."""
        for role in ("x1", "x2"):
            transposed = factors.is_transposed(given[role])
            if transposed is not None and (size := given[role].shape[-2 if transposed else -1]) > _MAX_LAST_SIZE:
                raise given.refusal(role, f"must have rows of at most {_MAX_LAST_SIZE} elements", size)

    @staticmethod
    def samples() -> Iterator[Sample]:
        def sample(common: dict[str, Any], in_c: dict[str, Any] | None = None, **changes: Any) -> Sample:
            return Sample(common, in_c={"output_dtype": ...} | (in_c or {}), **changes)

        plain: dict[str, Any] = {
            "x1": int8(3, 40),
            "x2": int8(40, 5),
            "scale": scales(5),
            "output_dtype": torch.bfloat16,
        }
        words, halves = pack(plain["scale"]), plain | {"output_dtype": torch.float16, "bias": int32(5)}
        yield sample(plain, bias=torch.randn(1, 5))
        yield sample(plain, x1=int8(2, 3, 40), x2=int8(2, 5, 40).mT, pertoken_scale=scales(3), bias=int32(2, 1, 5))
        yield sample(plain, {"x2": plain["x2"].T.contiguous(), "transpose_x2": True}, output_dtype=torch.int32)
        yield sample(plain, {"scale": pack(plain["scale"], offset := torch.ones(1))}, offset=offset, output_dtype=None)
        padded = torch.cat([words, words.new_zeros(11)]).view(torch.uint64)
        yield sample(halves, {"scale": ..., "padded_scale": padded}, chip=ASCEND_910B)
        yield sample(halves, {"scale": ..., "single_scale": 0.3}, scale=torch.tensor([0.3]), chip=ASCEND_910B)

        fp8: dict[str, Any] = {
            "x1": e4m3(3, 64),
            "x2": e4m3(4, 64).T,
            "pertoken_scale": e8m0(3, 1, 2),
            "output_dtype": torch.bfloat16,
        }
        fp8 |= {"scale": e8m0(4, 1, 2).transpose(0, 1)}
        in_c = {"group_sizes": ..., "group_size": 1 << 32 | BLOCK}
        yield sample(fp8, in_c, group_sizes=[1, 0, BLOCK])
        codes, fp4 = e2m1(4, 32), DType("float4_e2m1fn_x2")
        flipped = {"x2": as_e2m1(codes), "x2_dtype": ..., "scale": fp8["scale"].transpose(0, 1), "transpose_x2": True}
        yield sample(fp8, in_c | flipped, x2=codes.T, x2_dtype=fp4)

        yield sample(plain, x1=int4(3, 2), x2=int4(5, 2).T, pertoken_scale=scales(3))
        tiles = {"x1": e4m3(3, 130), "x2": e4m3(130, 4), "scale": scales(2, 1), "pertoken_scale": scales(3, 2)}
        yield sample(plain | tiles, in_c | {"group_size": 0})

        yield sample(plain, output_dtype=torch.float32, exceeds="int8_dtypes")
        yield sample(halves, {"scale": words}, bias=torch.ones(5), exceeds="int8_dtypes")
        long = {"x1": int8(2, 65536), "x2": int8(65536, 1), "scale": scales(1), "output_dtype": torch.bfloat16}
        yield sample(long, chip=ASCEND_910B, exceeds="last_dimension")
        yield sample(plain, x2=int8(41, 5), refused=(INVALID, "x2"))
        yield sample(plain, scale=scales(4), refused=(INVALID, "scale"))
        yield sample(plain, offset=torch.ones(5), refused=(INVALID, "offset"))
        yield sample(plain, bias=torch.ones(1, 5), chip=ASCEND_910B, refused=(INVALID, "bias"))
        yield sample(fp8, in_c, chip=ASCEND_910B, refused=(NO_KERNEL, "x1"))
        yield sample(plain, y_scale=torch.ones(1, 5), refused=(INVALID, "y_scale"))

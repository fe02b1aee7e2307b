"""A product on each rank, and then an all-reduce."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Spec, Torch, normal, vendor
from uncann.ascend.device.distributed.links import ALONE
from uncann.ascend.operators.collective import groups, payloads, sharded
from uncann.ascend.operators.matmul import factors
from uncann.ascend.operators.matmul.factors import FP8, Product
from uncann.ascend.operators.matmul.quant_modes import refuse_tensors
from uncann.ascend.operators.matmul.sample_operands import int8, int32, scales
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID, NULL

_COMM_SCALES = ("comm_quant_scale_1", "comm_quant_scale_2")
_ANTIQUANT = ("antiquant_scale", "antiquant_offset")
_GROUP_STEP = 32

_MODE = "const char* commMode, "
_C_COMM_SCALES = "commQuantScale1Optional, commQuantScale2Optional"
_C_DEQUANT = "biasOptional, x3Optional, dequantScale, pertokenScaleOptional"
_C_SCALES = f"biasOptional, x3Optional, x1ScaleOptional, x2Scale, {_C_COMM_SCALES}"
_C_WEIGHTS = "bias?, antiquantScale, antiquantOffset?, x3?"
_C_BLOCKS = "int64_t groupSize, int64_t commQuantMode, "


def _in_c(stem: str, tensors: str, mode: str = "", options: str = "") -> C:
    others: dict[str, Any] = {"x2_scale": "dequantScale", "x1_scale": "pertokenScaleOptional"}
    others |= dict(zip(_COMM_SCALES, _C_COMM_SCALES.split(", "), strict=True))
    return C(
        f"{stem}(x1, x2, {tensors}, const char* group, const char* reduceOp, {mode}{sharded.TURNS_IN_C}, "
        f"{options}output)",
        private_formats=("x2",),
        **sharded.NAMES_IN_C,
        **{role: name for role, name in others.items() if name in tensors},
    )


@vendor(
    Torch(
        "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None, "
        "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, Tensor? dequant_scale=None, "
        "Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
        "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, int? x1_dtype=None, "
        "int? x2_dtype=None, int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0, "
        "str? comm_mode=None) -> Tensor",
        x1_scale="pertoken_scale",
        x2_scale="dequant_scale",
        x1_scale_dtype="pertoken_scale_dtype",
        x2_scale_dtype="dequant_scale_dtype",
        output_dtype="y_dtype",
    ),
    _in_c("MatmulAllReduceV3", "bias?, x3?", _MODE),
    _in_c("MatmulAllReduceV2", "bias?, x3?"),
    _in_c("MatmulAllReduce", "bias?"),
    _in_c("QuantMatmulAllReduceV5", _C_SCALES, _MODE, _C_BLOCKS),
    _in_c("QuantMatmulAllReduceV4", _C_SCALES, "", _C_BLOCKS),
    _in_c("QuantMatmulAllReduceV3", f"{_C_DEQUANT}, {_C_COMM_SCALES}"),
    _in_c("QuantMatmulAllReduceV2", _C_DEQUANT),
    _in_c("QuantMatmulAllReduce", "bias?, x3?, dequantScale"),
    _in_c("WeightQuantMatmulAllReduceV2", _C_WEIGHTS, _MODE, "int64_t antiquantGroupSize, "),
    _in_c("WeightQuantMatmulAllReduce", _C_WEIGHTS, "", "int64_t antiquantGroupSize, "),
)
class MatmulAllReduce(sharded.Sharded):
    """`y = all_reduce(x1 @ x2 + bias + x3)`, where `x1` is `[M, K]` or `[B, S, K]`, and `x2` is `[K, N]`.

    Each rank adds its own `bias`, `[N]`, and its own `x3`, which has the result's shape and dtype. Its part is rounded
    to that dtype. uncann sums the parts in float32 and rounds once, so the last bit may differ from the chip's. W is 1,
    2, 4 or 8, and on the 950 also 16, 32 or 64. `reduce_op` is `"sum"`.

    - **Floats.** Both operands, and the result, are float16 or bfloat16.
    - **A quantised weight.** Beside such an `x1`, `x2` is int8, int4, or on the 950 FP8 or hifloat8. It stands for
      `(x2 + antiquant_offset) * antiquant_scale`.
    - **int8.** The product is `(x1 @ x2 + bias) * dequant_scale * pertoken_scale`, with an int32 `bias`. The result is
      float16, or bfloat16 if `dequant_scale` is.
    - **FP8, hifloat8 and MX**, on the 950. The result is `y_dtype`, which may be float32, as `bias` is. That comes
      before the scales, as for int8, but after those of MX.

    `antiquant_scale` has the dtype of `x1`. It is `[1]`, `[N]` or `[1, N]`, or with an `antiquant_group_size` of G it
    is `[ceil(K / G), N]`. G is a multiple of 32 below K. `antiquant_offset` is like it, or None. In PyTorch, int4 is
    for the 950, as a transposed view of int32 words.

    `dequant_scale` is `[1]`, `[N]` or `[1, N]`: float32, bfloat16 or packed words. `pertoken_scale` is float32 with a
    number for each row, or None. Scales in blocks and E8M0 scales are those of `x2` and `x1` in
    [`npu_all_gather_base_mm`](#npu_all_gather_base_mm).

    The parts may travel in 8 bits. With int8 operands, each part over `comm_quant_scale_1` is rounded to int8, and then
    their sum over `comm_quant_scale_2`. Both are `[N]` or `[1, N]` in the result's dtype, and equal on all ranks. With
    FP8 operands and `comm_quant_mode=1`, the parts and then the sum are rounded to the dtype of `x1`, with a scale for
    each 128 values of a row.

    ```python
    x, weight = torch.randn(2, 3, 64).half().npu(), torch.randint(-8, 8, (64, 16)).char().npu()
    y = torch_npu.npu_mm_all_reduce_base(x, weight, "alone", antiquant_scale=torch.rand(16).half().npu())
    assert y.shape == (2, 3, 16)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/MatmulAllReduceBaseKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_mm_all_reduce_base.md",
        "ops-transformer: mc2/matmul_all_reduce",
        "ops-transformer: mc2/matmul_all_reduce/docs/aclnnQuantMatmulAllReduceV4.md at 0d1f0cb",
        "ops-transformer: mc2/matmul_all_reduce/docs/aclnnWeightQuantMatmulAllReduceV2.md at b01d25b",
    )

    reduce_op: str = "sum"
    x3: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    antiquant_group_size: int = 0
    comm_quant_scale_1: Any = None
    comm_quant_scale_2: Any = None
    comm_quant_mode: int = 0

    def _plan_weights(self, given: Operands) -> Product:
        refuse_tensors(given, "unless both operands are codes", "x1_scale", "x2_scale")
        if self.chip != ASCEND_950 and not given.in_c:
            given.check_dtype((torch.int8,), "x2")
        x1, x2 = self.sides(given)
        x2 = x2._replace(scale_name=given.name("antiquant_scale"), scale=self.antiquant_scale)
        factors.describe(given, x2, (*factors.INTEGERS, *FP8, factors.HIFLOAT8), f"beside {x1.name} of 16 bits")
        product = factors.plan_antiquant(given, x1, x2, (given.name("antiquant_offset"), self.antiquant_offset))
        given.check_dtype((product.dtype,), "antiquant_scale", "bias")
        if not (size := self.antiquant_group_size):
            given.check_shape("antiquant_scale", (1,), (product.right.size,), (1, product.right.size))
            return product
        if size % _GROUP_STEP or not 0 < size < product.right.depth:
            expected = f"must be 0, or a multiple of {_GROUP_STEP} below K, {product.right.depth}"
            raise given.refusal("antiquant_group_size", expected, size)
        return product._replace(right=factors.in_blocks(x2, product.right, (1, size)))

    def _plan_product(self, given: Operands) -> Product:
        if self.x1.dtype in HALVES and given.has("antiquant_scale") and (given.in_c or self.x2.dtype not in HALVES):
            return self._plan_weights(given)
        refuse_tensors(given, f"unless only {given.name('x2')} is codes", *_ANTIQUANT)
        if not given.has("x2_scale") or (self.x1.dtype in HALVES and not given.in_c):
            given.check_dtype(HALVES, "x1")
            return self.plan_floats(given)
        if self.x1.dtype == torch.int8 and self.x1_dtype is None:
            given.check_dtype((torch.int32,), "bias")
            is_bfloat16 = self.x2_scale is not None and self.x2_scale.dtype == torch.bfloat16
            self.output_dtype = torch.bfloat16 if is_bfloat16 else torch.float16
        has_floats = self.chip == ASCEND_950 and given.has("comm_quant_mode")
        kinds = ("int8", *sharded.FLOAT_CODES) if has_floats else ("int8",)
        return self.plan_codes(given, kinds, [(math.prod(self.x1.shape[:-1]),)])

    def plan(self, given: Operands) -> Outputs:
        self.check_options(given, ("", "ai_cpu", "ccu") if self.chip == ASCEND_950 else ("", "ai_cpu"))
        given.check_option("reduce_op", ("sum",))
        given.check_rank((2, 3), "x1")
        given.check_rank((2,), "x2")
        self.product = product = self._plan_product(given)
        width, kind = product.right.size, None if product.left.block else product.left.kind
        result = Spec((*self.x1.shape[:-2], product.left.size, width), product.dtype)
        given.check_shape("bias", (width,))
        given.check_matches(result, "x3")
        given.check_option("comm_quant_mode", (0, 1) if kind in FP8 else (0,), "for these operands")
        if any(given[role] is not None for role in _COMM_SCALES):
            if kind != "int8":
                refuse_tensors(given, "unless the operands are int8", *_COMM_SCALES)
            given.require(*_COMM_SCALES, why=" if the other is")
            given.check_dtype((product.dtype,), *_COMM_SCALES)
            given.check_shape(_COMM_SCALES[0], (width,), (1, width))
            given.check_same_shape(*_COMM_SCALES)
        return {"y": result}

    def _part(self, out: Tensor) -> Tensor:
        """This rank's product, as it travels. `out` gives its shape."""
        part = torch.empty_like(out, dtype=torch.float32 if self.comm_quant_mode else None)
        has_weights = self.antiquant_scale is not None and self.antiquant_scale.numel()
        antiquant = {"scale": self.antiquant_scale, "offset": self.antiquant_offset} if has_weights else {}
        self.multiply(self.product, self.x1, self.left_scale(), part, **antiquant)
        if self.x3 is not None:
            part += self.x3.flatten(0, -2)
        if self.comm_quant_scale_1 is not None:
            return payloads.int8_by_way_of_half(part.float() / self.comm_quant_scale_1)
        return payloads.through_tiles(part, str(self.product.left.kind)) if self.comm_quant_mode else part

    def _restored(self, total: Tensor) -> Tensor:
        """A sum of parts, after it has itself travelled in 8 bits."""
        if self.comm_quant_scale_1 is not None:
            first, second = self.comm_quant_scale_1.float(), self.comm_quant_scale_2.float()
            return payloads.int8_by_way_of_half(total * (first / second)) * second
        return payloads.through_tiles(total, str(self.product.left.kind)) if self.comm_quant_mode else total

    def compute(self, y: Tensor) -> None:
        out = y.flatten(0, -2)
        terms = {"the result": f"{y.dtype} {list(out.shape)}", "comm_quant_mode": self.comm_quant_mode}
        with groups.meet(self.given, "hcom", terms) as meeting:
            most = 64 if self.chip == ASCEND_950 else 8
            if meeting.size > most or meeting.size.bit_count() > 1:
                expected = f"must name a group whose size is a power of two up to {most}"
                raise self.given.refusal("hcom", expected, f"one of {meeting.size}")
            share = self._restored(sharded.summed(meeting, self._part(out)))
            (total,) = meeting.all_gather(share.to(y.dtype))
        out.copy_(total)

    @staticmethod
    def samples() -> Iterator[Sample]:
        plain = {"x1": normal(2, 3, 64), "x2": normal(5, 64).T, "hcom": ALONE, "bias": normal(5)}
        weights = plain | {"x2": int8(64, 5), "antiquant_scale": normal(2, 5), "antiquant_group_size": 32}
        integers = plain | {"x1": int8(3, 64), "x2": int8(64, 5), "bias": int32(5), "x2_scale": scales(5).bfloat16()}
        yield Sample(plain)
        yield Sample(weights, antiquant_offset=normal(2, 5), x3=normal(2, 3, 5))
        yield Sample(integers, chip=ASCEND_910B)
        yield Sample(weights, antiquant_group_size=64, refused=(INVALID, "antiquant_group_size"))
        yield Sample(integers, comm_quant_scale_1=normal(5), refused=(NULL, "comm_quant_scale_2"))

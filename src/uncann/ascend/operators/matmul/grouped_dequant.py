"""A grouped int8 product that quantises its float16 rows itself."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, limit, normal, vendor
from uncann.ascend.operators.matmul import products
from uncann.ascend.operators.matmul.factors import Matrix
from uncann.ascend.operators.matmul.grouped_fused import check_reserved, untiled
from uncann.ascend.operators.matmul.grouping import ROWS, Grouping, beyond
from uncann.ascend.operators.matmul.sample_operands import int8, scales
from uncann.ascend.operators.quant import codes
from uncann.ascend.status import INVALID, NO_KERNEL, Refusal

_PAGE = "ops-transformer 37b9e45d: gmm/quant_grouped_matmul_dequant/docs/aclnnQuantGroupedMatmulDequant.md"
_MULTIPLE = 16


def _adapt(call: "QuantGroupedMatmulDequant", given: Operands) -> None:
    """Adapt a form: the weight may have the shape of its tiles, and an empty tensor stands for none."""
    if call.weight.ndim == 5:
        call.weight = untiled(call.weight)[..., : call.x.shape[-1] if call.x.ndim else None]
    for role in ("x_scale", "smooth_scale"):
        if given[role] is not None and 0 in given[role].shape:
            setattr(call, role, None)


_PARAMETERS = (
    "x, weight, weightScale, groupList, biasOptional, xScaleOptional, xOffsetOptional, smoothScaleOptional, "
    "const char* xQuantMode, bool transposeWeight, out"
)
_IN_C: dict[str, Any] = {"adapt": _adapt, "lenient": True, "private_formats": ("weight",), "quant_mode": "xQuantMode"}


@vendor(
    Torch(
        "npu_quant_grouped_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor weight_scale, Tensor group_list, "
        "*, Tensor? bias=None, Tensor? x_scale=None, Tensor? x_offset=None, Tensor? smooth_scale=None, "
        'str? quant_mode="pertoken") -> Tensor',
        adapt=_adapt,
        weight="quantized_weight",
    ),
    C(f"QuantGroupedMatmulDequant({_PARAMETERS})", **_IN_C),
    C(
        f"QuantGroupedMatmulDequantWeightNZ({_PARAMETERS})",
        headers=("aclnn_quant_grouped_matmul_dequant_weight_nz.h",),
        **_IN_C,
    ),
)
class QuantGroupedMatmulDequant(VendorOperator):
    """`(round(x * smooth_scale / x_scale) @ weight[g].T) * weight_scale[g] * x_scale`, for the rows of each group `g`.

    `x` is float16 `[M, K]`, and so is the result `[M, N]`. `quantized_weight` is int8 `[E, N, K]`, where 16 divides N
    and K, `weight_scale` is float32 `[E, N]`, and `smooth_scale` is float16 `[K]`. `group_list` holds running totals.
    Rows past the last group are zeros here. `bias` and `x_offset` are reserved, and must be None.

    - With `quant_mode="pertoken"`, `x_scale` is float32 `[M]`. By default it is each row's largest magnitude over 127.
    - With `"pertensor"`, it is float32 `[1]`. Or it is float16, and `weight_scale` is int64 and holds the bits of the
      float32 product of the two scales.

    ```python
    x, weight = torch.ones(3, 16).half().npu(), torch.ones(2, 16, 16, dtype=torch.int8).npu()
    y = torch_npu.npu_quant_grouped_matmul_dequant(x, weight, torch.ones(2, 16).npu(), torch.tensor([1, 3]).npu())
    assert y[0, 0] == 16
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/QuantGroupedMatmulDequantNpuOpApi.cpp", _PAGE)

    x: Tensor
    weight: Tensor
    weight_scale: Tensor
    group_list: Tensor
    bias: Tensor | None = None
    x_scale: Tensor | None = None
    x_offset: Tensor | None = None
    smooth_scale: Tensor | None = None
    quant_mode: str | None = "pertoken"
    transpose_weight: bool = True

    def plan(self, given: Operands) -> Outputs:
        check_reserved(given, "bias", "x_offset")
        given.check_option("transpose_weight", (True,))
        given.check_option("quant_mode", ("pertoken", "pertensor", None))
        if is_single := self.quant_mode == "pertensor":
            given.require("x_scale", why=' for "pertensor"')
        given.check_dtype((torch.float16,), "x", "smooth_scale")
        given.check_dtype((torch.int8,), "weight")
        given.check_dtype((torch.float32, torch.int64) if is_single else (torch.float32,), "weight_scale")
        given.check_dtype((torch.float16 if self.weight_scale.dtype == torch.int64 else torch.float32,), "x_scale")
        given.check_dtype((torch.int64,), "group_list")
        given.check_rank((2,), "x")
        given.check_rank((3,), "weight")
        given.check_not_empty("x", "weight")
        (rows, depth), (groups, width, _) = self.x.shape, self.weight.shape
        given.check_shapes(weight=(groups, width, depth), weight_scale=(groups, width), group_list=(groups,))
        given.check_shapes(x_scale=(1 if is_single else rows,), smooth_scale=(depth,))
        if width % _MULTIPLE or depth % _MULTIPLE:
            raise given.refusal("weight", f"must have an N and a K that {_MULTIPLE} divides", list(self.weight.shape))
        left, right = (Matrix(size, depth, kind="int8") for size in (rows, width))
        self.grouping = Grouping(ROWS, groups, [left], [right], torch.float16, joined=True)
        return {"out": Spec((rows, width), torch.float16)}

    @limit(_PAGE)
    def other_chip(self, given: Operands) -> None:
        """Only the Ascend 310P has a kernel for it."""
        raise Refusal(NO_KERNEL, f"the chip must be an Ascend 310P, got {self.chip}")

    def compute(self, out: Tensor) -> None:
        spans, x = self.grouping.spans(self.given), codes.widened(self.x)
        if self.smooth_scale is not None:
            x *= self.smooth_scale
        x_scale = x.abs().amax(1) / 127 if self.x_scale is None else self.x_scale.float().expand(len(x))
        quantized = codes.encode(x.mul_(1 / x_scale[:, None]), "int8")
        is_folded = self.weight_scale.dtype == torch.int64
        factors = self.weight_scale.int().view(torch.float32) if is_folded else self.weight_scale
        for span, weight, scale in zip(spans, self.weight, factors, strict=True):
            token_scale = None if is_folded else x_scale[span]
            products.multiply(quantized[span], token_scale, weight.T, scale, self.grouping.rights[0], None, out[span])
        out[beyond(spans)] = 0

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = {"x": normal(5, 16, dtype=torch.float16), "weight": int8(2, 16, 16), "weight_scale": scales(2, 16)}
        yield Sample(tensors, group_list=torch.tensor([2, 4]), exceeds="other_chip")
        yield Sample(tensors, group_list=torch.tensor([2, 6]), refused=(INVALID, "group_list"))

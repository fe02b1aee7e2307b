"""A mixture's first product, fused with SwiGLU and with the quantiser for the second."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import C, DType, Operands, Outputs, Packed, Placeholder, Sample, Spec, Torch, vendor
from uncann.ascend.operators.matmul.factors import E2M1, FP8, HIFLOAT8
from uncann.ascend.operators.matmul.grouped_factors import FP4
from uncann.ascend.operators.matmul.grouped_fused import FusedProduct, check_quantized, check_reserved, from_fused
from uncann.ascend.operators.matmul.grouped_products import multiply_rows
from uncann.ascend.operators.matmul.grouping import beyond
from uncann.ascend.operators.matmul.sample_operands import e4m3, e8m0, int4, int8, scales
from uncann.ascend.operators.matmul.trans_quant_param import pack
from uncann.ascend.operators.quant import codes, hifloat8
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, NULL
from uncann.mx import paired
from uncann.mx.quantize import mx_quantize_raw
from uncann.runtime.checks import either

_PER_TOKEN, _PER_RUN, _MX = range(3)
_MAX_WIDTH_OF_910B = 10240
_ROUNDED_TO = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class _SwigluQuant(FusedProduct):
    x: Tensor
    per_token_scale: Tensor
    smooth_scale: Tensor | None = None

    def plan_sums(self, given: Operands) -> tuple[int, int]:
        """Check the product, and return the activation's shape."""
        check_quantized(given)
        self.grouping = grouping = self.plan_product(given)
        (left,), right = grouping.lefts, grouping.rights[0]
        if right.size % 2:
            raise given.refusal("weight", "must have an even N, for the two halves of SwiGLU", right.size)
        if self.chip == ASCEND_910B and right.size > _MAX_WIDTH_OF_910B:
            raise given.refusal("weight", f"must have an N of at most {_MAX_WIDTH_OF_910B}", right.size)
        if not left.fmt:
            given.check_shape("per_token_scale", (left.size,))
        for role, kinds in (("bias", ("int8", "int4")), ("smooth_scale", ("int4", "int4"))):
            if (left.kind, right.kind) != kinds and any(given.tensors([role])):
                raise given.refusal(role, f"must be None unless x is {kinds[0]} and the weight int4", "a tensor")
        given.check_dtype((torch.float32,), "bias", "smooth_scale")
        given.check_shape("smooth_scale", (grouping.groups, right.size // 2), (grouping.groups,))
        return left.size, right.size // 2

    def activation(self, *outputs: Tensor) -> Tensor:
        """The float32 activation of the rows that are in a group. The outputs' other rows become zeros."""
        spans, width = self.grouping.spans(self.given), self.grouping.rights[0].size
        sums = outputs[0].new_empty((beyond(spans).start, width), dtype=torch.float32)
        multiply_rows(self.given, self.grouping, spans, [sums])
        values = F.silu(sums[:, : width // 2]).mul_(sums[:, width // 2 :])
        if self.smooth_scale is not None:
            for span, factor in zip(spans, self.smooth_scale, strict=True):
                values[span] *= factor
        for output in outputs:
            output[len(values) if width else 0 :] = 0
        return values


def _quantize_tokens(values: Tensor, kind: str, output: Tensor, output_scale: Tensor) -> None:
    if not values.numel():
        return
    largest, count = hifloat8.MAX if kind == HIFLOAT8 else codes.RANGES[kind][1], len(values)
    scale = torch.div(values.abs().amax(1), largest, out=output_scale[:count])
    values /= scale[:, None]
    if kind == HIFLOAT8:
        output[:count] = hifloat8.encode(values.nan_to_num_(0), saturate=True)
    else:
        codes.round_into(output[:count], values, kind)


_V2_IN_C = (
    "x, const aclTensorList* weight, const aclTensorList* weightScale, const aclTensorList* weightAssistMatrix?, "
    "bias?, xScale, smoothScale?, groupList, int64_t dequantMode, int64_t dequantDtype, int64_t quantMode, "
    "int64_t groupListType, const aclIntArray* tuningConfigOptional, aclTensor* output, aclTensor* outputScale"
)
_IN_C: dict[str, Any] = {
    "adapt": from_fused,
    "private_formats": ("weight",),
    "scale": "weightScale",
    "per_token_scale": "xScale",
}


@vendor(
    Torch(
        "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, "
        "Tensor group_list, *, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None, "
        "int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0, "
        "int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, int? weight_scale_dtype=None, "
        "int? x_scale_dtype=None) -> (Tensor, Tensor)",
        adapt=from_fused,
        scale="weight_scale",
        per_token_scale="x_scale",
        bias="weight_assist_matrix",
        reserved_bias="bias",
        scale_dtype="weight_scale_dtype",
        per_token_scale_dtype="x_scale_dtype",
    ),
    C(f"GroupedMatmulSwigluQuantV2({_V2_IN_C})", bias="weightAssistMatrix", reserved_bias="bias", **_IN_C),
    C(f"GroupedMatmulSwigluQuantWeightNzV2({_V2_IN_C})", bias="weightAssistMatrix", reserved_bias="bias", **_IN_C),
)
class GroupedMatmulSwigluQuantV2(_SwigluQuant):
    """`npu_grouped_matmul` over the rows, then `silu(a) * b` of its two halves in float32, then a quantiser.

    `x` is `[M, K]`. `weight` holds one `[E, K, N]`, or E of `[K, N]`, and `weight_scale` follows it. A weight may also
    have the shape of its FRACTAL_NZ tiles, such as `[E, N / 32, K / 16, 16, 32]`, which costs a copy in each call.
    `group_list` holds running totals, or counts with `group_list_type=1`. Rows past the last group are zeros here. The
    results are the codes `[M, N / 2]` and their scales.

    | Operands | `weight_scale`, `x_scale` | `dequant_mode`, `quant_mode` | `quant_dtype` |
    |---|---|---|---|
    | int8 | Floats `[E, N]`, `[M]` | 0, 0 | int8 |
    | int8 or int4 with int4 | Packed `[E, N]` or `[E, G, N]`, `[M]` | 0 or, with G, 1; 0 | int8 |
    | FP8, or hifloat8 | Floats `[E, N]`, `[M]` | 0, 0 | FP8, or hifloat8 |
    | MX | E8M0 `[E, K / 64, N, 2]`, `[M, K / 64, 2]` | 2, 2 | FP8, or FP4 if `x` is |

    - With `quant_mode=0`, a row's scale is its largest magnitude over the codes' largest value. On the 950, the
      activation is first rounded to `dequant_dtype`: float32, float16 or bfloat16.
    - With `quant_mode=2`, it is rounded to bfloat16, and quantised as by `npu_dynamic_mx_quant` with `scale_alg=0`.
      The results have PyTorch's own dtypes for E2M1 and E8M0. The chip's page asks for an N that 128 divides.
    - int8 with int4 needs `weight_assist_matrix`, which is the `bias` that `npu_grouped_matmul` takes for them.
    - With int4 on both sides, `smooth_scale`, `[E, N / 2]` or `[E]`, multiplies the activation.
    - `bias` is reserved, and must be None. `tuning_config` has no effect.

    ```python
    x, weight = torch.ones(3, 16, dtype=torch.int8).npu(), torch.ones(2, 16, 32, dtype=torch.int8).npu()
    scales = [torch.ones(2, 32).npu()], torch.ones(3).npu()
    codes, scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], *scales, torch.tensor([1, 3]).npu(), dequant_dtype=torch.float32
    )
    assert codes.shape == (3, 16) and codes[0, 0] == 127
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/GroupedMatmulSwigluQuantV2NpuOpapi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_grouped_matmul_swiglu_quant_v2.md",
        "ops-transformer 7786f96c: gmm/grouped_matmul_swiglu_quant_v2/docs",
        "ops-transformer 0b227943: gmm/common/tests/ttk/fused_spec.py",
        "vllm-ascend: csrc/gmm/grouped_matmul_swiglu_quant_v2/op_host/op_api",
    )

    weight: list[Tensor]
    scale: list[Tensor]
    bias: list[Tensor] | None = None
    reserved_bias: Tensor | None = None
    dequant_mode: int | None = 0
    dequant_dtype: int | None = 0
    quant_mode: int | None = 0
    quant_dtype: int | None = None
    tuning_config: list[int] | None = None
    x_dtype: int | None = None
    weight_dtype: int | None = None
    scale_dtype: int | None = None
    per_token_scale_dtype: int | None = None

    def _choose_kind(self, given: Operands, choices: tuple[str, ...]) -> str:
        """The kind of the result's codes. The pages give 0 for int8."""
        if not given.in_c:
            is_default = not self.quant_dtype and "int8" in choices
            return "int8" if is_default else given.choose_dtype("quant_dtype", {name: name for name in choices})
        if (name := given.element_type("output")) not in choices:
            raise given.refusal("output", f"dtype must be {either(map(str.upper, choices))}", name.upper())
        return name

    def plan(self, given: Operands) -> Outputs:
        check_reserved(given, "reserved_bias")
        given.require("scale")
        shape = self.plan_sums(given)
        (left,), right = self.grouping.lefts, self.grouping.rights[0]
        dequant_modes = (_MX,) if left.fmt else (_PER_RUN,) if right.block and right.kind == "int4" else (_PER_TOKEN,)
        for role, modes in (("dequant_mode", dequant_modes), ("quant_mode", (_MX if left.fmt else _PER_TOKEN,))):
            if (given[role] or 0) not in modes:
                raise given.refusal(role, f"must be {modes[0]} for these operands and scales", given[role])
        self.rounded_to = torch.float32
        if self.dequant_dtype and self.chip != ASCEND_910B:
            self.rounded_to = given.choose_dtype(
                "dequant_dtype", {"float32": torch.float32} if left.fmt else _ROUNDED_TO
            )

        if not left.fmt:
            choices = FP8 if left.kind in FP8 else (HIFLOAT8 if left.kind == HIFLOAT8 else "int8",)
            self.kind = kind = self._choose_kind(given, choices)
            output = Packed(shape, torch.uint8, kind) if kind == HIFLOAT8 else Spec(shape, getattr(torch, kind))
            return {"output": output, "output_scale": Spec(shape[:1], torch.float32)}
        self.kind = self._choose_kind(given, tuple(mx.MX_FORMATS) if left.fmt in FP4 else FP8)
        if self.kind not in FP8 and shape[1] % 2:
            raise given.refusal("weight", "must have an N that is a multiple of 4 for FP4 results", right.size)
        packed, pairs = mx.quantized(shape, mx.MX_FORMATS[self.kind])
        packed = packed._replace(dtype=torch.float4_e2m1fn_x2) if self.kind == E2M1 else packed
        return {"output": packed, "output_scale": pairs._replace(dtype=torch.float8_e8m0fnu)}

    def compute(self, output: Tensor, output_scale: Tensor) -> None:
        if not self.grouping.lefts[0].fmt:
            values = self.activation(mx.as_bytes(output), output_scale)
            _quantize_tokens(values.to(self.rounded_to).float(), self.kind, output, output_scale)
            return
        values = self.activation(packed := mx.as_bytes(output), pairs := mx.as_bytes(output_scale))
        if values.numel():
            count, width = values.shape
            results = (packed[:count], paired.for_output(pairs[:count], width))
            mx_quantize_raw.fill((values.bfloat16(),), (mx.MX_FORMATS[self.kind], "floor", "rint", -1), results)

    @staticmethod
    def samples() -> Iterator[Sample]:
        cut: dict[str, Any] = {"group_list": torch.tensor([2, 2, 4]), "per_token_scale": scales(5)}
        plain = cut | {"x": int8(5, 16), "weight": [int8(3, 16, 8)], "scale": [scales(3, 8)]}
        yield Sample(plain)
        fp8 = {"x": e4m3(5, 64), "weight": [e4m3(3, 8, 64).mT], "per_token_scale": e8m0(5, 1, 2)}
        modes = {"dequant_mode": _MX, "quant_mode": _MX, "quant_dtype": DType("float8_e4m3fn")}
        yield Sample(cut | fp8 | modes, scale=[e8m0(3, 8, 1, 2).transpose(1, 2)], in_c={"quant_dtype": ...})
        yield Sample(plain, dequant_mode=_MX, refused=(INVALID, "dequant_mode"))
        yield Sample(plain, group_list=torch.tensor([2, 2, 6]), refused=(INVALID, "group_list"))


_V1_IN_C = "x, weight, bias?, offset?, weightScale, xScale, groupList, aclTensor* output, aclTensor* outputScale"


@vendor(
    Torch(
        "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, Tensor weight_scale, "
        "Tensor x_scale, *, Tensor? bias=None, Tensor? offset=None) -> (Tensor, Tensor, Tensor)",
        adapt=from_fused,
        scale="weight_scale",
        per_token_scale="x_scale",
    ),
    C(f"GroupedMatmulSwigluQuant({_V1_IN_C}, aclTensor* outputOffset?)", **_IN_C),
    C(
        f"GroupedMatmulSwigluQuantWeightNZ({_V1_IN_C}, aclTensor* outputOffset?)",
        headers=("aclnn_grouped_matmul_swiglu_quant_weight_nz.h",),
        **_IN_C,
    ),
)
class GroupedMatmulSwigluQuant(_SwigluQuant):
    """The first version of `npu_grouped_matmul_swiglu_quant_v2`, for an int8 `x` and a weight of int8 or int4.

    int4 needs the 910B. `group_list` holds running totals. `bias` is the second version's `weight_assist_matrix`.
    `offset` is reserved, and so is the third result, which is one zero.

    ```python
    x, weight = torch.ones(3, 16, dtype=torch.int8).npu(), torch.ones(2, 16, 32, dtype=torch.int8).npu()
    totals, scales = torch.tensor([1, 3]).npu(), (torch.ones(2, 32).npu(), torch.ones(3).npu())
    codes, scale, _ = torch_npu.npu_grouped_matmul_swiglu_quant(x, weight, totals, *scales)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/GroupedMatmulSwigluQuantNpuOpapi.cpp",
        "ops-transformer: gmm/grouped_matmul_swiglu_quant, of November 2025",
        "ops-transformer 038f166a: gmm/grouped_matmul_swiglu_quant/README_en.md",
    )

    weight: Tensor
    scale: Tensor
    bias: Tensor | None = None
    offset: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        check_reserved(given, "offset")
        given.check_dtype((torch.int8,), "x", *([] if self.chip == ASCEND_910B else ["weight"]))
        shape = self.plan_sums(given)
        outputs = {"output": Spec(shape, torch.int8), "output_scale": Spec(shape[:1], torch.float32)}
        return {**outputs, "output_offset": Placeholder((), torch.float32)}

    def compute(self, output: Tensor, output_scale: Tensor, output_offset: None) -> None:
        _quantize_tokens(self.activation(output, output_scale), "int8", output, output_scale)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": int8(5, 16), "group_list": torch.tensor([2, 4]), "per_token_scale": scales(5)}
        yield Sample(common, weight=int8(2, 1, 1, 16, 32), scale=scales(2, 32))
        yield Sample(common, weight=int4(2, 16, 2), scale=pack(scales(2, 2, 16)), bias=scales(2, 16), chip=ASCEND_910B)
        yield Sample(common, weight=int4(2, 16, 4), scale=pack(scales(2, 32)), chip=ASCEND_910B, refused=(NULL, "bias"))

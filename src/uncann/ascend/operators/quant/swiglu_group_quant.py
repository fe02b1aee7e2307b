"""vllm-ascend's own SwiGLU, fused with a quantiser to FP8."""

import math
import reprlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.quant import codes
from uncann.ascend.operators.quant import mx_options as mx
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID
from uncann.mx import reference
from uncann.mx.formats import BLOCK, FORMATS, FormatName
from uncann.mx.quantize import mx_quantize
from uncann.mx.swiglu import swiglu_mx_quant_raw

_DIVIDING, _MX, _MULTIPLYING = 1, 2, 3
_GROUP = 128
_LEAST_AMAX = 1e-4
_FORMATS: dict[str, FormatName] = {
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
    "float4_e2m1fn_x2": "e4m3",
    "float16": "e4m3",
    "bfloat16": "e4m3",
}


@vendor(
    Torch(
        "npu_swiglu_group_quant(Tensor x, Tensor? topk_weight, Tensor? group_index, ScalarType dst_type=39, "
        "int quant_mode=1, int group_size=128, bool round_scale=False, bool ue8m0_scale=False, "
        "bool output_origin=False, int group_list_type=0, float clamp_value=0.0) "
        "-> (Tensor y, Tensor scale, Tensor y_origin)",
        namespace="_C_ascend",
    )
)
class SwigluGroupQuant(VendorOperator):
    """`silu(a) * g * topk_weight` in float32, quantised to FP8 in blocks along the last dimension.

    `x` is float16 or bfloat16, `[..., 2 * H]`, with `a` as its first half and `g` as its second. A `clamp_value` other
    than 0 cuts `a` to at most that value, and `g` to within ± it. `topk_weight` is None, or float32 with a value for
    each row. One of rank 0 is ignored.

    | `quant_mode` | Block | `scale` | `y` |
    |---|---|---|---|
    | 1 | 128 | float32, `[..., H / 128]`: amax over the format's largest value | The activation over the scale |
    | 2 | 32 | E8M0, `[..., H / 64, 2]`, by the MX rule 0 | The same, after rounding it to the dtype of `x` |
    | 3 | 128 | float32, `[..., H / 128]`: `max(amax, 1e-4) / 448` | The activation times the scale's inverse |

    `H` is a multiple of 128, or of 64 in mode 2. In modes 1 and 3, amax leaves out Inf and NaN. In mode 2, a block of
    scale 0 keeps its values. `group_size` has no effect.

    Three options act only in mode 3. `round_scale` rounds the scale up to a power of two. `ue8m0_scale` gives it as
    E8M0, and uncann refuses that without `round_scale`, where the vendor writes floats into the bytes. `output_origin`
    fills `y_origin` with the activation, in the dtype of `x`.

    **`dst_type` must be given**, since the schema's default is not one that the vendor takes. It is `float8_e4m3fn` or
    `float8_e5m2`. float16, bfloat16 and `float4_e2m1fn_x2` also give E4M3.

    `group_index` holds int64 row counts, so `group_list_type` must be 0. Rows past their total are not read, and a
    total above the number of rows means all of them. uncann refuses negative counts, and gives zeros in whatever the
    vendor leaves unwritten.

    ```python
    x = torch.randn(4, 128).bfloat16().npu()
    y, scale, _ = torch.ops._C_ascend.npu_swiglu_group_quant(x, None, None, torch.float8_e4m3fn, quant_mode=2)
    assert y.shape == (4, 64) and scale.shape == (4, 1, 2)
    ```
    """

    chips = ONLY_950
    sources = ("vllm-ascend: csrc/torch_binding.cpp", "vllm-ascend: csrc/moe/swiglu_group_quant")

    x: Tensor
    topk_weight: Tensor | None
    group_index: Tensor | None
    dst_type: torch.dtype
    quant_mode: int
    group_size: int
    round_scale: bool
    ue8m0_scale: bool
    output_origin: bool
    group_list_type: int
    clamp_value: float

    def plan(self, given: Operands) -> Outputs:
        self.fmt = given.choose_dtype("dst_type", _FORMATS)
        given.check_dtype(HALVES, "x")
        given.check_dtype((torch.float32,), "topk_weight")
        given.check_dtype((torch.int64,), "group_index")
        given.check_option("quant_mode", (_DIVIDING, _MX, _MULTIPLYING))
        given.check_option("group_list_type", (0,))
        covered = 2 * BLOCK if self.quant_mode == _MX else _GROUP
        if not self.x.ndim or self.x.shape[-1] % (2 * covered):
            expected = f"must have a last dimension that is a multiple of {2 * covered} in this quant_mode"
            raise given.refusal("x", expected, f"shape {list(self.x.shape)}")
        *rows, width = *self.x.shape[:-1], self.x.shape[-1] // 2
        if (weight := self.topk_weight) is not None and weight.ndim and weight.numel() < math.prod(rows):
            raise given.refusal("topk_weight", f"must hold a value for each of {math.prod(rows)} rows", weight.numel())
        in_bytes = self.quant_mode == _MULTIPLYING and self.ue8m0_scale
        if in_bytes:
            given.check_option("round_scale", (True,), "with ue8m0_scale=True")
        if self.quant_mode == _MX:
            scale = Spec((*rows, width // covered, 2), torch.float8_e8m0fnu)
        else:
            scale = Spec((*rows, width // covered), torch.float8_e8m0fnu if in_bytes else torch.float32)
        shape = (*rows, width)
        return {"y": Spec(shape, FORMATS[self.fmt].dtype), "scale": scale, "y_origin": Spec(shape, self.x.dtype)}

    def _total(self, rows: int) -> int:
        counts = [rows] if self.group_index is None else self.group_index.flatten().tolist()
        if min(counts, default=0) < 0:
            raise self.given.refusal("group_index", "must hold row counts of 0 or more", reprlib.repr(counts))
        return min(sum(counts), rows)

    def _clamped(self, x: Tensor) -> list[Tensor]:
        """The halves of `x`. They keep its dtype if that holds the bound exactly."""
        gate, up = x.chunk(2, -1)
        bound = torch.tensor(self.clamp_value, dtype=torch.float64, device="cpu").float()
        if not (most := bound.item()):
            return [gate, up]
        if bound.to(x.dtype).item() != most:
            gate, up = gate.float(), up.float()
        return [gate.clamp(max=most), up.clamp(-most, most)]

    @staticmethod
    def _activate(gate: Tensor, up: Tensor, weight: Tensor | None = None) -> Tensor:
        values = reference.swiglu(gate, up)
        return values if weight is None else values.mul_(weight)

    def _fill_mx(self, y: Tensor, scale: Tensor, inputs: list[Tensor]) -> None:
        dtype, form = self.x.dtype, FORMATS[self.fmt]
        if [tensor.dtype for tensor in inputs] == [dtype, dtype]:
            swiglu_mx_quant_raw.fill(tuple(inputs), (self.fmt, "floor", "rint"), (y, scale))
        else:
            quantized = mx_quantize(self._activate(*inputs).to(dtype), self.fmt, scale_rule="floor")
            y.copy_(mx.as_bytes(quantized.codes))
            scale.copy_(quantized.scales)
        if dtype != torch.bfloat16 or scale.all():
            return

        def keeping(amax: Tensor) -> tuple[Tensor, Tensor]:
            return reference.scale_bytes(amax, form, "floor"), torch.zeros_like(amax, dtype=torch.bool)

        # The core makes zeros of a block of scale 0. Only in bfloat16 can such a block hold anything else.
        rows = ((scale == 0) & inputs[0].unflatten(-1, (-1, BLOCK)).any(-1)).any(-1)
        if rows.any():
            values = self._activate(*(tensor[rows] for tensor in inputs)).to(dtype)
            y[rows], scale[rows] = reference.quantize_blocks(values, form, "rint", -1, BLOCK, keeping)

    def _fill_groups(self, y: Tensor, scale: Tensor, values: Tensor) -> None:
        blocks = values.unflatten(-1, (-1, _GROUP))
        amax = blocks.abs().nan_to_num_(0, 0).amax(-1, keepdim=True)
        if self.quant_mode == _DIVIDING:
            scales = amax * (1 / FORMATS[self.fmt].largest)
            scaled = blocks / scales
        else:
            largest = FORMATS["e4m3"].largest
            scales = amax.clamp_(min=_LEAST_AMAX) * (1 / largest)
            if self.round_scale:
                exponents = (scales.view(torch.int32) + (2**23 - 1)) >> 23
                scaled = blocks / (scales := (exponents << 23).view(torch.float32))
                scales = exponents if self.ue8m0_scale else scales
            else:
                scaled = blocks * codes.over(largest, amax)
        scaled = torch.where(scaled.isfinite(), scaled, blocks)
        if self.fmt == "e4m3":  # which has no Inf, and this cast does not saturate
            scaled.masked_fill_(scaled.isinf(), math.nan)
        y.view(FORMATS[self.fmt].dtype).copy_(scaled.flatten(-2))
        scale.copy_(scales.squeeze(-1))

    def compute(self, y: Tensor, scale: Tensor, y_origin: Tensor) -> None:
        rows, width = math.prod(y.shape[:-1]), y.shape[-1]
        total = self._total(rows)
        if not y.numel():
            return
        y, scale = mx.as_bytes(y).view(rows, -1), (mx.as_bytes(scale) if scale.itemsize == 1 else scale).view(rows, -1)
        for unwritten in (y[total:], scale[total:], y_origin):
            unwritten.zero_()
        if not total:
            return
        inputs = self._clamped(self.x.reshape(rows, 2 * width)[:total])
        if self.topk_weight is not None and self.topk_weight.ndim:
            inputs.append(self.topk_weight.reshape(-1, 1)[:total])
        if self.quant_mode == _MX:
            self._fill_mx(y[:total], scale[:total], inputs)
            return
        values = self._activate(*inputs)
        if self.quant_mode == _MULTIPLYING:
            values.add_(0.0)  # -0 becomes +0
            if self.output_origin:
                y_origin.view(rows, width)[:total] = values
        self._fill_groups(y[:total], scale[:total], values)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 256), "topk_weight": None, "group_index": None, "dst_type": torch.float8_e4m3fn}
        yield Sample(common, quant_mode=2, group_index=torch.tensor([1, 1]))
        yield Sample(common, topk_weight=torch.rand(3, 1), dst_type=torch.float8_e5m2, clamp_value=0.7)
        yield Sample(common, quant_mode=3, round_scale=True, ue8m0_scale=True, output_origin=True)
        yield Sample(common, x=normal(3, 128), refused=(INVALID, "x"))
        yield Sample(common, topk_weight=torch.rand(2), refused=(INVALID, "topk_weight"))
        yield Sample(common, group_index=torch.tensor([2, -1]), refused=(INVALID, "group_index"))
        yield Sample(common, quant_mode=3, ue8m0_scale=True, refused=(INVALID, "round_scale"))

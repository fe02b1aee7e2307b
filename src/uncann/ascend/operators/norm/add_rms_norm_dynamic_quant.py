"""RMSNorm of a sum, quantised with a scale that it finds for each row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    MAX_RANK,
    C,
    DType,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import has_shape
from uncann.ascend.operators.norm.rows import check_epsilon, normalized
from uncann.ascend.operators.quant import codes
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, TILING

_C_INPUTS = "x1, x2, gamma, smoothScale1Optional, smoothScale2Optional"
_C_OUTPUTS = "aclTensor* y1Out, aclTensor* y2Out, aclTensor* xOut, aclTensor* scale1Out, aclTensor* scale2Out"


@vendor(
    Torch(
        "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None, "
        "Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None, "
        "int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    C(f"AddRmsNormDynamicQuant({_C_INPUTS}, double epsilon, {_C_OUTPUTS})"),
    C(
        f"AddRmsNormDynamicQuantV2({_C_INPUTS}, betaOptional, double epsilon, const aclBoolArray* outputMaskOptional, "
        f"{_C_OUTPUTS})"
    ),
)
class AddRmsNormDynamicQuant(VendorOperator):
    """`x_out = x1 + x2`, and the RMSNorm of that sum, plus `beta`, is quantised by rows as in `npu_dynamic_quant`.

    `y1` and `scale1` come from that norm times `smooth_scale1`, and `y2` and `scale2` from it times `smooth_scale2`.
    Nothing is rounded in between. `x1` and `x2` have one shape, of rank 2 to 8, and the other tensors are vectors as
    long as a row. All share float16 or bfloat16. A shape that does not fit gets the status 561002.

    `output_mask` says which of the two results to compute. It must ask for at least one, and for each that has a
    smoothing scale. Without it, the first is computed, and the second if both scales are given. A result that is left
    out is a tensor of rank 0, which holds 0 here.

    `y_dtype` is int8 by default, or `torch.quint4x2` for int4, eight to an int32. The 950 also takes FP8 and hifloat8.
    In C, the dtype of the first result that is computed chooses, and a scale may be flattened to a vector.

    ```python
    x, residual, gamma = torch.randn(4, 64).half().npu(), torch.randn(4, 64).half().npu(), torch.ones(64).half().npu()
    y, _, total, scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(x, residual, gamma)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AddRmsNormDynamicQuantKernelNpuOpApi.cpp",
        "ops-nn: norm/add_rms_norm_dynamic_quant",
    )

    x1: Tensor
    x2: Tensor
    gamma: Tensor
    smooth_scale1: Tensor | None
    smooth_scale2: Tensor | None
    beta: Tensor | None = None
    epsilon: float
    output_mask: list[bool] | None = None
    y_dtype: int | None = None

    def _wanted(self, given: Operands) -> list[bool]:
        smoothed = [self.smooth_scale1 is not None, self.smooth_scale2 is not None]
        if not self.output_mask:
            if smoothed == [False, True]:
                raise given.refusal("smooth_scale2", f"must come with {given.name('smooth_scale1')}", "it alone")
            return [True, smoothed[1]]
        mask = list(self.output_mask)
        if len(mask) != 2 or not any(mask) or any(has > asked for has, asked in zip(smoothed, mask, strict=True)):
            expected = "must be two flags that ask for a result, and for each that has a smoothing scale"
            raise given.refusal("output_mask", expected, mask)
        return mask

    def _scale_spec(self, passed: Tensor | None) -> Spec:
        flat = (math.prod(self.x1.shape[:-1]),)
        return Spec(flat if passed is not None and has_shape(passed, flat) else self.x1.shape[:-1], torch.float32)

    def plan(self, given: Operands) -> Outputs:
        wanted, vectors = self._wanted(given), ("gamma", "smooth_scale1", "smooth_scale2", "beta")
        if given.in_c:
            role = "y1" if wanted[0] else "y2"
            name = codes.check_kind(given, role, given.element_type(role), ("int8", "int4", "int32"))
        else:
            name = "int8" if self.y_dtype is None else codes.choose_kind(given, "y_dtype", ("int8", "int4"))
        self.kind = "int4" if name == "int32" else name
        given.check_dtype(HALVES, "x1")
        given.check_dtype((self.x1.dtype,), "x2", *vectors)
        given.check_rank((2, MAX_RANK), "x1", status=TILING)
        given.check_shape("x2", self.x1.shape, status=TILING)
        for role in vectors:
            given.check_shape(role, self.x1.shape[-1:], status=TILING)
        check_epsilon(given)
        y = codes.described(given, self.x1.shape, self.kind, in_words=name == "int32" or not given.in_c, of="x1")
        return {
            "y1": y if wanted[0] else Placeholder((), y.dtype),
            "y2": y if wanted[1] else Placeholder((), y.dtype),
            "x_out": like(self.x1),
            "scale1": self._scale_spec(given["scale1"]) if wanted[0] else Placeholder((), torch.float32),
            "scale2": self._scale_spec(given["scale2"]) if wanted[1] else Placeholder((), torch.float32),
        }

    def _quantize(self, y: Tensor, scale: Tensor, rows: Tensor, smooth_scale: Tensor | None) -> None:
        if not rows.numel():
            scale.zero_()
            return
        if smooth_scale is not None:
            rows.mul_(smooth_scale.float())
        amax, largest = codes.largest_magnitudes(rows), codes.RANGES[self.kind][1]
        if self.chip == ASCEND_910B:
            rows.mul_(factors := codes.over(largest, amax))
            scale.view(amax.shape).copy_(codes.over(1, factors))
        else:
            rows.div_(torch.mul(amax, 1 / largest, out=scale.view(amax.shape)))
        codes.round_into(y, rows, self.kind)

    def compute(
        self, y1: Tensor | None, y2: Tensor | None, x_out: Tensor, scale1: Tensor | None, scale2: Tensor | None
    ) -> None:
        x_out.copy_(total := codes.widened(self.x1).add_(self.x2))
        rows = normalized(total, self.gamma, self.epsilon)
        if self.beta is not None:
            rows.add_(self.beta.float())
        if y2 is not None and scale2 is not None:
            self._quantize(y2, scale2, rows if y1 is None else total.copy_(rows), self.smooth_scale2)
        if y1 is not None and scale1 is not None:
            self._quantize(y1, scale1, rows, self.smooth_scale1)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x1": normal(3, 8), "x2": normal(3, 8), "gamma": normal(8), "epsilon": 1e-3}
        yield Sample(common, smooth_scale1=normal(8), smooth_scale2=normal(8), chip=ASCEND_910B)
        yield Sample(common, beta=normal(8), output_mask=[False, True], y_dtype=DType("int4"), in_c={"y_dtype": ...})
        yield Sample(common, smooth_scale2=normal(8), refused=(INVALID, "smooth_scale2"))

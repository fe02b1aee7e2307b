"""RMSNorm of a sum, quantised with scales that are given."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    HALVES,
    MAX_RANK,
    C,
    DType,
    Operands,
    Outputs,
    Placeholder,
    Sample,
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
from uncann.ascend.status import INVALID

_C_INPUTS = "x1, x2, gamma, scales1, scales2Optional, zeroPoints1Optional, zeroPoints2Optional"
_C_OPTIONS = "int64_t axis, double epsilon, bool divMode, aclTensor* y1Out, aclTensor* y2Out"


@vendor(
    Torch(
        "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1, "
        "Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06, "
        "bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)",
        returns=("y1", "y2", "x_out"),
    ),
    C(f"AddRmsNormQuant({_C_INPUTS}, {_C_OPTIONS}, aclTensor* xOut)"),
    C(f"AddRmsNormQuantV2({_C_INPUTS}, betaOptional, {_C_OPTIONS}, aclTensor* xOut?, aclTensor* rmsNormOut?)"),
)
class AddRmsNormQuant(VendorOperator):
    """`x_out = x1 + x2`, and with `y` as the RMSNorm of that sum plus `beta`, `y1 = y / scales1 + zero_points1`.

    `y2` is the same with `scales2` and `zero_points2`. The chip writes it only if it has `scales2` or, on the 950,
    `zero_points2`. Otherwise PyTorch gets zeros here. `div_mode=False` multiplies by the scales.

    `y1` and `y2` are int8, rounded with ties to even, and saturate. The 950 also takes a `dst_type` of FP8 or hifloat8.
    `axis` must be -1 in PyTorch, and C does not read it.

    `x1` and `x2` have one shape, of rank 1 to 8, and `gamma` and `beta` have the shape of their last dimensions. All
    share float16 or bfloat16, or on the 950 float32. The scales have that dtype or float32, and the zero points may
    also be int32. Each has a value for each entry of `gamma`, or on the 910B one for all.

    The 950 rounds nothing before the results. The 910B normalises the rounded sum, and in float16 also rounds before
    and after it multiplies by `gamma`.

    In C, the dtype of `y1Out` chooses the result. `rmsNormOut`, which may be null, gets the norm without `beta`. With
    it, the 910B also takes a null `xOut`.

    ```python
    x, residual, ones = torch.randn(4, 64).half().npu(), torch.randn(4, 64).half().npu(), torch.ones(64).npu()
    y, _, total = torch_npu.npu_add_rms_norm_quant(x, residual, ones.half(), ones / 32, None)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AddRmsNormQuantKernelOpApi.cpp",
        "ops-nn: norm/add_rms_norm_quant",
        "ops-nn: norm/add_rms_norm_quant_v2",
    )

    x1: Tensor
    x2: Tensor
    gamma: Tensor
    scales1: Tensor
    zero_points1: Tensor | None
    beta: Tensor | None = None
    scales2: Tensor | None
    zero_points2: Tensor | None
    axis: int
    epsilon: float
    div_mode: bool
    dst_type: int | None = None

    def _check_shapes(self, given: Operands) -> None:
        given.check_rank((1, MAX_RANK), "x1", "gamma")
        given.check_same_shape("x1", "x2")
        if not has_shape(self.gamma, (1, self.x1.shape[-1])):  # which is one row, too
            given.check_shape("gamma", self.x1.shape[-self.gamma.ndim :])
        for role in ("beta", "scales1", "scales2", "zero_points1", "zero_points2"):
            counts = (self.gamma.numel(), *([1] if self.chip == ASCEND_910B and role != "beta" else []))
            if given[role] is not None and given[role].numel() not in counts:
                given.check_same_shape("gamma", role)

    def plan(self, given: Operands) -> Outputs:
        if given.in_c:
            self.kind = codes.check_kind(given, "y1", given.element_type("y1"), ("int8",))
        else:
            given.check_option("axis", (-1,))
            self.kind = "int8" if self.dst_type is None else codes.choose_kind(given, "dst_type", ("int8",))
        if self.chip != ASCEND_910B or given["rms_norm"] is None:
            given.require("x_out")
        given.check_dtype(HALVES if self.chip == ASCEND_910B else FLOATS, "x1")
        given.check_dtype((self.x1.dtype,), "x2", "gamma")
        floats = tuple(dict.fromkeys((self.x1.dtype, torch.float32)))
        given.check_dtype(floats, "beta", "scales1")
        given.check_dtype((self.scales1.dtype,), "scales2")
        given.check_dtype((*floats, torch.int32), "zero_points1", "zero_points2")
        self._check_shapes(given)
        check_epsilon(given)
        y = codes.described(given, self.x1.shape, self.kind)
        has_second = self.scales2 is not None or (self.zero_points2 is not None and self.chip != ASCEND_910B)
        return {
            "y1": y,
            "y2": y if has_second else Placeholder(y.shape, y.dtype),
            "x_out": None if given.in_c and given["x_out"] is None else like(self.x1),
            "rms_norm": None if given["rms_norm"] is None else like(self.x1),
        }

    def _normalized(self, x_out: Tensor) -> Tensor:
        gamma = self.gamma.flatten()
        if self.chip != ASCEND_910B:
            x_out.copy_(total := codes.widened(self.x1).add_(self.x2))
            return normalized(total.view(-1, len(gamma)), gamma, self.epsilon)
        rows = torch.add(self.x1, self.x2, out=x_out).view(-1, len(gamma)).float()
        if x_out.dtype == torch.float16:
            return normalized(rows, torch.ones_like(gamma), self.epsilon).half().mul_(gamma).float()
        return normalized(rows, gamma, self.epsilon)

    def _quantize(self, out: Tensor, rows: Tensor, scales: Tensor | None, zero_points: Tensor | None) -> None:
        if scales is not None:
            (rows.div_ if self.div_mode else rows.mul_)(scales.flatten().float())
        if zero_points is not None:
            rows.add_(zero_points.flatten().float())
        codes.round_into(out.view(rows.shape), rows, self.kind)

    def compute(self, y1: Tensor, y2: Tensor | None, x_out: Tensor | None, rms_norm: Tensor | None) -> None:
        if not y1.numel():
            return
        rows = self._normalized(self.x1.new_empty(y1.shape) if x_out is None else x_out)
        if rms_norm is not None:
            rms_norm.view(rows.shape).copy_(rows)
        if self.beta is not None:
            rows.add_(self.beta.flatten().float())
        if y2 is not None:
            self._quantize(y2, rows.clone(), self.scales2, self.zero_points2)
        self._quantize(y1, rows, self.scales1, self.zero_points1)

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = {"x1": normal(3, 8), "x2": normal(3, 8), "gamma": normal(8), "scales1": normal(8) / 30}
        common = tensors | {"zero_points1": normal(8), "axis": -1, "epsilon": 1e-3, "div_mode": True}
        yield Sample(common, chip=ASCEND_910B)
        yield Sample(common, beta=normal(8), scales2=normal(8), dst_type=DType("hifloat8"), in_c={"dst_type": ...})
        yield Sample(common, scales1=normal(4), refused=(INVALID, "scales1"))

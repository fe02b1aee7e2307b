"""Gemma's RMSNorm, whose weight is stored less 1."""

from collections.abc import Iterator

from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.operators.norm.rows import as_rows, check_epsilon, check_spans, fits_but_for_ones, rstd_spec
from uncann.ascend.status import INVALID, TILING
from uncann.mx.norm import rms_norm_raw


@vendor(
    Torch("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", x="self"),
    C("GemmaRmsNorm(x, gamma, double epsilon, yOut, rstdOut)", shape_status=TILING),
)
class GemmaRmsNorm(VendorOperator):
    """`y = x * rstd * (1 + gamma)`, with the sum in float32. Shapes and `rstd` are as in `npu_rms_norm`.

    `x` and `gamma` share float16, bfloat16 or float32, and `epsilon` is 0 or more. It has no gradient.

    ```python
    x, gamma = torch.randn(4, 64).bfloat16().npu(), torch.zeros(64).bfloat16().npu()
    y, rstd = torch_npu.npu_gemma_rms_norm(x, gamma)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/GemmaRmsNormKernelOpApi.cpp", "ops-nn: norm/gemma_rms_norm")

    x: Tensor
    gamma: Tensor
    epsilon: float

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x")
        given.check_dtype((self.x.dtype,), "gamma")
        check_spans(given, "x")
        check_epsilon(given)
        rstd, passed = rstd_spec(self.x.shape, self.gamma.ndim), given["rstd"]
        if passed is not None and fits_but_for_ones(passed, rstd):
            rstd = Spec(passed.shape, rstd.dtype)
        return {"y": like(self.x), "rstd": rstd}

    def compute(self, y: Tensor, rstd: Tensor) -> None:
        rstd = rstd.view(rstd_spec(y.shape, self.gamma.ndim).shape)
        gamma, x, y, rstd = as_rows(self.gamma.float() + 1, self.x, y, rstd)
        rms_norm_raw.fill((x, gamma), (self.epsilon,), (y, rstd))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(2, 3, 8), gamma=normal(3, 8), epsilon=1e-3)
        yield Sample(x=normal(3, 8), gamma=normal(8).float(), epsilon=1e-3, refused=(INVALID, "gamma"))

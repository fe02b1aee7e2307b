"""RMSNorm, and its backward pass."""

from collections.abc import Iterator

import torch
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
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.norm.rows import as_rows, check_epsilon, check_spans, fits_but_for_ones, rstd_spec
from uncann.ascend.status import INVALID, TILING
from uncann.mx.norm import backward_raw, rms_norm_gradients, rms_norm_raw

_TILING = "ops-nn: norm/rms_norm/op_host/rms_norm_tiling.cpp"


def _check(given: Operands) -> None:
    check_spans(given, "x")
    given.check_dtype(FLOATS, "x")
    given.check_dtype((given["x"].dtype, torch.float32), "gamma")


@vendor(
    Torch("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", x="self"),
    C("RmsNorm(x, gamma, double epsilon, yOut, rstdOut)", shape_status=TILING),
)
class RmsNorm(VendorOperator):
    """`y = x * rstd * gamma`, where `rstd = 1 / sqrt(mean(x^2) + epsilon)`.

    `x` has rank 1 to 8, and `gamma` has the shape of its last dimensions, which the mean is over. `x` is float16,
    bfloat16 or float32, and `gamma` has that dtype or float32. A wrong dtype gets the status 161002, and a wrong shape
    561002.

    `rstd` is float32, with a size of 1 in the dimensions of the mean. In C, `rstdOut` may leave those out. Only `y` has
    a gradient.

    ```python
    x, gamma = torch.randn(4, 64).bfloat16().npu(), torch.ones(64).npu()
    y, rstd = torch_npu.npu_rms_norm(x, gamma)
    assert rstd.shape == (4, 1)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/RmsNormKernelOpApi.cpp", "ops-nn: norm/rms_norm")
    twice_differentiable = True

    x: Tensor
    gamma: Tensor
    epsilon: float

    def plan(self, given: Operands) -> Outputs:
        _check(given)
        rstd, passed = rstd_spec(self.x.shape, self.gamma.ndim), given["rstd"]
        if passed is not None and fits_but_for_ones(passed, rstd):
            rstd = Spec(passed.shape, rstd.dtype)
        return {"y": like(self.x), "rstd": rstd}

    @limit(_TILING)
    def epsilon_is_not_negative(self, given: Operands) -> None:
        """`epsilon` is 0 or more."""
        check_epsilon(given)

    @limit(_TILING)
    def gamma_is_not_empty(self, given: Operands) -> None:
        """`gamma` is not empty."""
        if not self.gamma.numel():
            raise given.refusal("gamma", "must not be empty", f"shape {list(self.gamma.shape)}", TILING)

    def compute(self, y: Tensor, rstd: Tensor) -> None:
        if rstd.ndim != y.ndim:
            rstd = rstd.view(rstd_spec(y.shape, self.gamma.ndim).shape)
        gamma, x, y, rstd = as_rows(self.gamma, self.x, y, rstd)
        rms_norm_raw.fill((x, gamma), (self.epsilon,), (y, rstd))

    def gradient(self, grad_y: Tensor, rstd: Tensor) -> dict[str, Tensor]:
        gamma, x, rstd, grad_y = as_rows(self.gamma, self.x, rstd, grad_y)
        grad_x, grad_gamma = rms_norm_gradients(x, None, gamma, rstd, self.epsilon, grad_y, None)
        return {"x": grad_x.reshape(self.x.shape), "gamma": grad_gamma.reshape(self.gamma.shape)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 70), gamma=normal(70), epsilon=1e-3)
        yield Sample(x=normal(2, 3, 8), gamma=normal(3, 8), epsilon=0.5)
        yield Sample(x=normal(3, 70), gamma=normal(70), epsilon=-1e-3, exceeds="epsilon_is_not_negative")
        yield Sample(x=normal(3, 0), gamma=normal(0), epsilon=1e-3, exceeds="gamma_is_not_empty")
        yield Sample(x=normal(3, 70), gamma=normal(64), epsilon=1e-3, refused=(TILING, "gamma"))
        yield Sample(x=normal(3, 8), gamma=normal(8).half(), epsilon=1e-3, refused=(INVALID, "gamma"))


@vendor(
    Torch("npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)", x="self"),
    C("RmsNormGrad(dy, x, rstd, gamma, dxOut, dgammaOut)", shape_status=TILING),
)
class RmsNormGrad(VendorOperator):
    """The gradients of `npu_rms_norm` for `x` and `gamma`, from that of `y`. The one for `gamma` is float32.

    `x` and `gamma` are as in the forward pass, and `dy` is like `x`. `rstd` is that pass's, and may have more or fewer
    dimensions of 1 at its end. A wrong dtype gets the status 161002, and a wrong shape 561002.

    ```python
    x, gamma = torch.randn(4, 64).npu(), torch.ones(64).npu()
    y, rstd = torch_npu.npu_rms_norm(x, gamma)
    dx, dgamma = torch_npu.npu_rms_norm_backward(torch.ones_like(y), x, gamma, rstd)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/RmsNormBackwardKernelOpApi.cpp", "ops-nn: norm/rms_norm_grad")

    dy: Tensor
    x: Tensor
    gamma: Tensor
    rstd: Tensor

    def plan(self, given: Operands) -> Outputs:
        _check(given)
        given.check_dtype((self.x.dtype,), "dy")
        given.check_dtype((torch.float32,), "rstd")
        given.check_shape("dy", self.x.shape, status=TILING)
        if not fits_but_for_ones(self.rstd, rstd := rstd_spec(self.x.shape, self.gamma.ndim)):
            given.check_shape("rstd", rstd.shape, status=TILING)
        return {"dx": like(self.x), "dgamma": Spec(self.gamma.shape, torch.float32)}

    def compute(self, dx: Tensor, dgamma: Tensor) -> None:
        rstd = self.rstd.reshape(rstd_spec(dx.shape, self.gamma.ndim).shape)
        # The kernel gives dgamma the dtype of gamma.
        gamma, x, rstd, dy, dx, dgamma = as_rows(self.gamma.float(), self.x, rstd, self.dy, dx, dgamma)
        backward_raw.fill((x, None, gamma, rstd, dy, None), (), (dx, dgamma))

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = {"dy": normal(3, 70), "x": normal(3, 70), "gamma": normal(70)}
        yield Sample(tensors, rstd=torch.rand(3, 1))
        yield Sample(tensors, rstd=torch.rand(3))
        yield Sample(tensors, rstd=torch.rand(2, 1), refused=(TILING, "rstd"))

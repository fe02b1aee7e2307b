"""The approximation of GELU by a sigmoid, and its backward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    MAX_RANK,
    C,
    Operands,
    Outputs,
    Sample,
    Torch,
    VendorOperator,
    like,
    normal,
    vendor,
)
from uncann.ascend.status import INVALID

_SLOPE = 1.702
_PIECE = 1 << 16
"""The elements that a CPU thread takes at a time, so that their float32 copies stay in its cache."""
_ADAPTER = "op-plugin: op_plugin/ops/opapi/FastGeluNpuOpApi.cpp"


@vendor(
    Torch("npu_fast_gelu(Tensor self) -> Tensor", x="self"),
    Torch("fast_gelu(Tensor self) -> Tensor", x="self"),
    C("FastGelu(self, aclTensor* out)", x="self", y="out"),
)
class FastGelu(VendorOperator):
    """`y = x * sigmoid(1.702 * x)`, in float32, and rounded once.

    ```python
    y = torch_npu.npu_fast_gelu(torch.tensor([-20.0, 0.0, 20.0]).npu())
    assert y.round().tolist() == [0, 0, 20]
    ```
    """

    sources = (_ADAPTER, "ops-nn: activation/fast_gelu")

    x: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x")
        given.check_rank((0, MAX_RANK), "x")
        return {"y": like(self.x)}

    def compute(self, y: Tensor) -> None:
        size = _PIECE * torch.get_num_threads() if y.is_cpu else max(y.numel(), 1)
        for x, out in zip(self.x.flatten().split(size), y.view(-1).split(size), strict=True):
            wide = x.float()
            out.copy_((wide * _SLOPE).sigmoid_().mul_(wide))

    def gradient(self, grad_y: Tensor) -> dict[str, Tensor]:
        return {"x": torch.ops.npu.npu_fast_gelu_backward(grad_y, self.x)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(3, 5))
        yield Sample(x=normal(3).double(), refused=(INVALID, "x"))


@vendor(
    Torch("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", x="self", dy="grad"),
    C("FastGeluBackward(gradOutput, self, aclTensor* gradInput)", x="self", dy="gradOutput", dx="gradInput"),
)
class FastGeluBackward(VendorOperator):
    """The gradient of `npu_fast_gelu`: `dy * s * (1 + 1.702 * x * (1 - s))`, with `s = sigmoid(1.702 * x)`.

    ```python
    dx = torch_npu.npu_fast_gelu_backward(torch.ones(3).npu(), torch.zeros(3).npu())
    assert dx.tolist() == [0.5] * 3
    ```
    """

    sources = (_ADAPTER, "ops-nn: activation/fast_gelu_grad")

    dy: Tensor
    x: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(FLOATS, "x")
        given.check_rank((0, MAX_RANK), "x")
        given.check_matches(like(self.x), "dy")
        return {"dx": like(self.x)}

    def compute(self, dx: Tensor) -> None:
        dx.copy_(torch.ops.aten.silu_backward(self.dy.contiguous().float(), self.x.contiguous().float() * _SLOPE))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(dy=normal(3, 5), x=normal(3, 5))
        yield Sample(dy=normal(5), x=normal(3, 5), refused=(INVALID, "dy"))

"""GeGLU, and its backward pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, like, vendor
from uncann.ascend.contract.kernels import cpu_kernel_in
from uncann.ascend.operators.activation.halves import plan_half
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import INVALID

_GELU_FORMS = {0: "none", 1: "tanh"}
_OPTIONS, _C_OPTIONS = "int dim=-1, int approximate=1, bool activate_left=False", "int64_t dim, int64_t approximate"
_ADAPTER = "op-plugin: op_plugin/ops/opapi/GeGluKernelNpuOpApi.cpp"
_FORWARD: dict[str, Any] = {"x": "self", "y": "out", "gelu": "outGelu", "headers": ["aclnn_geglu.h"]}
_BACKWARD: dict[str, Any] = {"dy": "gradOutput", "x": "self", "dx": "gradInput", "headers": ["aclnn_geglu_backward.h"]}


def _gate_and_factor(whole: Tensor, dim: int, left: bool) -> Sequence[Tensor]:
    return whole.tensor_split(2, dim)[:: 1 if left else -1]


def _differentiate(grad: Tensor, x: Tensor, gelu: Tensor, dim: int, approximate: str, left: bool, dx: Tensor) -> None:
    """GeGLU's gradient in plain PyTorch. The product of `grad` and the factor is rounded to their dtype."""
    (gate, factor), (grad_gate, grad_factor) = _gate_and_factor(x, dim, left), _gate_and_factor(dx, dim, left)
    torch.mul(grad, gelu, out=grad_factor)
    grad_gate.copy_(torch.ops.aten.gelu_backward(grad * factor, gate, approximate=approximate))


@cpu_kernel_in("geglu")
def geglu(x: Tensor, dim: int, approximate: str, left: bool, y: Tensor, gelu: Tensor) -> None:
    """GeGLU, in float32 throughout."""
    gate, factor = _gate_and_factor(x, dim, left)
    gelu.copy_(activated := F.gelu(gate.float(), approximate=approximate))
    y.copy_(activated.mul_(factor))


@cpu_kernel_in("geglu")
def geglu_backward(grad: Tensor, x: Tensor, gelu: Tensor, dim: int, approximate: str, left: bool, dx: Tensor) -> None:
    """GeGLU's gradient, in float32 throughout."""
    _differentiate(grad.float(), x.float(), gelu, dim, approximate, left, dx)


class _Gated(VendorOperator):
    x: Tensor
    dim: int
    approximate: int
    activate_left: bool = False

    def _plan_half(self, given: Operands) -> Spec:
        half = plan_half(given)
        given.check_option("approximate", _GELU_FORMS)
        return half


@vendor(
    Torch(f"npu_geglu(Tensor self, {_OPTIONS}) -> (Tensor, Tensor)", x="self"),
    C(f"GeGlu(self, {_C_OPTIONS}, out, outGelu)", **_FORWARD),
    C(f"GeGluV3(self, {_C_OPTIONS}, bool activateLeft, out, outGelu)", **_FORWARD),
)
class GeGlu(_Gated):
    """Returns `y = a * gelu(b)` and `gelu(b)`, where `a` and `b` are the halves of `x` along `dim`.

    `activate_left` swaps the halves. `approximate` is 0 for the exact GELU, and 1 for its tanh form. Only `y` has a
    gradient.

    Arithmetic is in float32, and each result is rounded once. As in the vendor's kernels, float16 is an exception: its
    GELU is rounded before the product, unless it is the exact one on the 950.

    ```python
    y, gelu = torch_npu.npu_geglu(torch.randn(4, 64).npu())
    assert y.shape == gelu.shape == (4, 32)
    ```
    """

    sources = (_ADAPTER, "ops-nn: activation/ge_glu_v2")

    def plan(self, given: Operands) -> Outputs:
        return dict.fromkeys(("y", "gelu"), self._plan_half(given))

    def compute(self, y: Tensor, gelu: Tensor) -> None:
        approximate = _GELU_FORMS[self.approximate]
        if y.dtype == torch.bfloat16 or (y.dtype, approximate, self.chip) == (torch.float16, "none", ASCEND_950):
            geglu(self.x, self.dim, approximate, self.activate_left, y, gelu)
        else:
            gate, factor = _gate_and_factor(self.x, self.dim, self.activate_left)
            torch.mul(factor, gelu.copy_(F.gelu(gate, approximate=approximate)), out=y)

    def gradient(self, grad_y: Tensor, gelu: Tensor) -> dict[str, Tensor]:
        return {"x": torch.ops.npu.npu_geglu_grad(grad_y, self.x, gelu, self.dim, self.approximate, self.activate_left)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=torch.randn(4, 70), dim=-1, approximate=1)
        yield Sample(x=torch.randn(6, 3), dim=0, approximate=0, activate_left=True)
        yield Sample(x=torch.randn(4, 70), dim=-1, approximate=2, refused=(INVALID, "approximate"))
        yield Sample(x=torch.randn(4, 70), dim=2, approximate=1, refused=(INVALID, "dim"))


@vendor(
    Torch(
        f"npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, {_OPTIONS}) -> Tensor",
        x="self",
        dy="grad_output",
    ),
    C(f"GeGluBackward(gradOutput, self, gelu, {_C_OPTIONS}, gradInput)", **_BACKWARD),
    C(f"GeGluV3Backward(gradOutput, self, gelu, {_C_OPTIONS}, bool activateLeft, gradInput)", **_BACKWARD),
)
class GeGluGrad(_Gated):
    """The gradient of `npu_geglu` for `x`, from `dy`, that of `y`, and from its second result, `gelu`.

    It is `dy * gelu` for the half `a`, and `dy * a * gelu'(b)` for `b`. Arithmetic is in float32, and is rounded once.
    For float16, `dy * a` is rounded too.

    ```python
    x = torch.randn(4, 64).npu()
    y, gelu = torch_npu.npu_geglu(x)
    dx = torch_npu.npu_geglu_grad(torch.ones_like(y), x, gelu)
    ```
    """

    sources = (_ADAPTER, "ops-nn: activation/ge_glu_grad_v2")

    dy: Tensor
    gelu: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_matches(self._plan_half(given), "dy", "gelu")
        return {"dx": like(self.x)}

    def compute(self, dx: Tensor) -> None:
        backward = geglu_backward if dx.dtype == torch.bfloat16 else _differentiate
        backward(self.dy, self.x, self.gelu, self.dim, _GELU_FORMS[self.approximate], self.activate_left, dx)

    @staticmethod
    def samples() -> Iterator[Sample]:
        tensors = {"dy": torch.randn(4, 35), "x": torch.randn(4, 70), "gelu": torch.randn(4, 35), "dim": -1}
        yield Sample(tensors, approximate=1)
        yield Sample(tensors, approximate=0, activate_left=True)
        yield Sample(tensors, approximate=1, gelu=torch.randn(4, 70), refused=(INVALID, "gelu"))

"""The SwiGLU of GPT-OSS, which clamps both halves, and its backward pass."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.contract.checks import may_read
from uncann.ascend.operators.activation.halves import plan_half
from uncann.ascend.operators.quant.codes import widened
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, TILING

_MAX_GROUPS = 8192
_C_OPTIONS = "groupIndexOptional, int64_t dim, double alpha, double limit, double bias, bool interleaved"


class _Clipped(VendorOperator):
    """What the forward and the backward pass share."""

    x: Tensor
    group_index: Tensor | None = None
    dim: int = -1
    alpha: float = 1.702
    limit: float = 7.0
    bias: float = 1.0
    interleaved: bool = True

    def _plan_half(self, given: Operands) -> Spec:
        half = plan_half(given)
        given.check_dtype((torch.int64,), "group_index")
        given.check_rank((1,), "group_index")
        if self.chip in ONLY_950:
            if self.limit <= 0:
                raise given.refusal("limit", f"must be positive on the {self.chip}", self.limit, TILING)
            if self.group_index is not None and not 1 <= (groups := self.group_index.shape[0]) <= _MAX_GROUPS:
                raise given.refusal("group_index", f"must have from 1 to {_MAX_GROUPS} groups", groups, TILING)
        return half

    def _check_counts(self) -> None:
        counts = self.group_index
        if counts is not None and len(counts) and may_read(counts) and (least := int(counts.min())) < 0:
            raise self.given.refusal("group_index", "must hold no negative count", least)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(tensor.shape[: self.dim]), math.prod(tensor.shape[self.dim :]))

    def _halves(self, tensor: Tensor) -> tuple[Tensor, ...]:
        rows = self._rows(tensor)
        return (rows[:, 0::2], rows[:, 1::2]) if self.interleaved else rows.tensor_split(2, 1)

    def _clear_unused(self, out: Tensor) -> None:
        if self.group_index is not None:
            rows = self._rows(out)
            used = self.group_index.clamp_max(len(rows)).sum()
            rows.masked_fill_(torch.arange(len(rows), device=out.device)[:, None] >= used, 0)


@vendor(
    Torch(
        "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0, "
        "float bias=1.0, bool interleaved=True) -> Tensor"
    ),
    C(f"ClippedSwiglu(x, {_C_OPTIONS}, out)", y="out"),
    C(f"ClippedSwigluV2(x, {_C_OPTIONS}, int64_t clampMode, out)", y="out", chips=ONLY_950),
)
class ClippedSwiglu(_Clipped):
    """`y = a * sigmoid(alpha * a) * (b + bias)`, where `a` is at most `limit`, and `b` is clamped to `±limit`.

    `x` is read as a matrix, with a row for each index before `dim`. With `interleaved`, `a` and `b` are a row's even
    and odd elements, and otherwise its halves. Arithmetic is in float32, and is rounded once.

    `group_index` holds each expert's number of rows, in int64. The rows after their sum hold zeros here; do not rely
    on that on an NPU. As on the chip, a sum above the number of rows means all of them. The 950 needs a positive
    `limit`, and from 1 to 8192 groups.

    With `clampMode=1`, which only C has, `y = min(silu(a), limit) * b` for the clamped `b`, without `alpha` or `bias`.
    As at the vendor's, the result has no gradient in PyTorch.

    ```python
    y = torch_npu.npu_clipped_swiglu(torch.tensor([[50.0, 1.0, 50.0, -50.0]]).npu())
    assert y.round().tolist() == [[14, -42]]
    ```
    """

    sources = ("op-plugin: op_plugin/config/op_plugin_functions.yaml", "ops-nn: activation/clipped_swiglu")

    clamp_mode: int = 0

    def plan(self, given: Operands) -> Outputs:
        given.check_option("clamp_mode", (0, 1))
        return {"y": self._plan_half(given)}

    def compute(self, y: Tensor) -> None:
        self._check_counts()
        a, b = map(widened, self._halves(self.x))
        b.clamp_(-self.limit, self.limit)
        if self.clamp_mode:
            b.mul_(F.silu(a, inplace=True).clamp_max_(self.limit))
        else:
            b.add_(self.bias).mul_(a.clamp_max_(self.limit)).mul_(a.mul_(self.alpha).sigmoid_())
        self._rows(y).copy_(b)
        self._clear_unused(y)

    @staticmethod
    def samples() -> Iterator[Sample]:
        x = normal(4, 6)
        yield Sample(x=x, limit=0.5, group_index=torch.tensor([1, 2]))
        yield Sample(x=x, dim=0, interleaved=False)
        yield Sample(x=x, group_index=torch.ones(2).int(), refused=(INVALID, "group_index"))
        yield Sample(x=x, limit=0.0, chip="Ascend950", refused=(TILING, "limit"))


@vendor(C(f"ClippedSwigluGrad(gradY, x, {_C_OPTIONS}, gradXOut)", shape_status=TILING))
class ClippedSwigluGrad(_Clipped):
    """The gradient of `aclnnClippedSwiglu` for `x`. It is zero where a clamp changed the value, and in unused rows.

    ```python
    from uncann.ascend import aclnn

    aclnn.aclrtSetDevice(0)
    grad_y, x, grad_x = torch.ones(1, 1), torch.tensor([[50.0, 1.0]]), torch.empty(1, 2)
    first = aclnn.aclnnClippedSwigluGradGetWorkspaceSize
    size, executor, status = first(grad_y, x, None, -1, 1.702, 7.0, 1.0, True, grad_x)
    assert status == 0 and aclnn.aclnnClippedSwigluGrad(None, size, executor, None) == 0
    assert grad_x.round().tolist() == [[0, 7]]
    ```
    """

    sources = ("ops-nn: activation/clipped_swiglu_grad",)

    grad_y: Tensor

    def plan(self, given: Operands) -> Outputs:
        half = self._plan_half(given)
        given.check_dtype((half.dtype,), "grad_y")
        given.check_shape("grad_y", half.shape, status=TILING)
        return {"grad_x": like(self.x)}

    def compute(self, grad_x: Tensor) -> None:
        self._check_counts()
        a, b = map(widened, self._halves(self.x))
        (grad_a, grad_b), grad = self._halves(grad_x), self._rows(self.grad_y).float()
        gate, up = a.clamp_max(self.limit), b.clamp(-self.limit, self.limit)
        grad_a.copy_(torch.ops.aten.silu_backward(grad * (up + self.bias), self.alpha * gate) * (a == gate))
        grad_b.copy_(grad * gate * (self.alpha * gate).sigmoid() * (b == up))
        self._clear_unused(grad_x)

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(grad_y=normal(4, 3), x=normal(4, 6), limit=0.5, in_c={"grad_x": normal(4, 6)})
        yield Sample(grad_y=normal(4, 6), x=normal(4, 6), refused=(TILING, "grad_y"))

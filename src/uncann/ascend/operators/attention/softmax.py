"""`npu_scaled_masked_softmax`, which is attention's softmax alone, and its backward pass."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_MASKED = -10000.0
_LONGEST_ROW = {ASCEND_910B: 4096, ASCEND_950: 8192}
_CPU_ELEMENTS = 2**17
"""The elements that are widened at a time, which a CPU's cache holds."""

_ADAPTER = "op-plugin: op_plugin/ops/opapi/ScaledMaskedSoftmaxKernelNpuOpApi.cpp"


def _pieces(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The tensors in pieces of whole rows, each broadcast to the shape of the first."""
    shape = tensors[0].shape
    cuts, room = list[list[slice]](), _CPU_ELEMENTS if tensors[0].is_cpu else shape.numel()
    for dim in range(len(shape) - 1 if shape.numel() > room else 0):
        step = max(room // shape[dim + 1 :].numel(), 1)
        cuts.append([slice(start, start + step) for start in range(0, shape[dim], step)])
    whole = [tensor.expand(shape) for tensor in tensors]
    return ([tensor[index] for tensor in whole] for index in product(*cuts))


class _MaskedSoftmax(VendorOperator):
    mask: Tensor
    scale: float = 1.0
    fixed_triu_mask: bool = False

    def check(self, given: Operands, role: str) -> None:
        """Check the operands. On the 910B, torch_npu calls an older operator, which takes any mask that broadcasts."""
        given.check_dtype(FLOATS, role)
        given.check_dtype((torch.bool,), "mask")
        given.check_option("fixed_triu_mask", (False,))
        if isinstance(self.scale, complex):
            raise given.refusal("scale", "must be a real number", self.scale)
        shape, is_older = given[role].shape, self.chip == ASCEND_910B and not given.in_c
        given.check_rank((1, 4) if is_older else (4,), role, "mask")
        most = _LONGEST_ROW[self.chip]
        if not 0 < shape[-1] <= most:
            raise given.refusal(role, f"must have a last dimension from 1 to {most}", f"shape {list(shape)}")
        if not is_older:
            given.check_shape(
                "mask", *((batch, heads, *shape[2:]) for batch in (shape[0], 1) for heads in (shape[1], 1))
            )
        sizes = zip(reversed(self.mask.shape), reversed(shape), strict=False)
        if self.mask.ndim > len(shape) or any(own not in (size, 1) for own, size in sizes):
            raise given.refusal("mask", f"must broadcast to {list(shape)}", f"shape {list(self.mask.shape)}")


@vendor(
    Torch("npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor"),
    C("ScaledMaskedSoftmax(x, mask, double scale, bool fixedTriuMask, aclTensor* y)"),
)
class ScaledMaskedSoftmax(_MaskedSoftmax):
    """`y = softmax(where(mask, -10000, scale * x))` along the last dimension, in float32, and rounded once.

    `x` is float16, bfloat16 or float32 `[B, N, Sq, Skv]`, where `Skv` is at most 8192 on the 950 and 4096 on the 910B.
    `mask` is bool `[B or 1, N or 1, Sq, Skv]`. On the 910B, PyTorch's form takes any mask that broadcasts to `x`.
    Since -10000 is finite, a row that is masked throughout gives equal shares. `fixed_triu_mask` is reserved, and must
    be false.

    ```python
    scores, mask = torch.randn(2, 4, 32, 32).half().npu(), torch.ones(1, 1, 32, 32).triu(1).bool().npu()
    y = torch_npu.npu_scaled_masked_softmax(scores, mask, 0.125)
    ```
    """

    sources = (
        _ADAPTER,
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_scaled_masked_softmax.md",
        "ops-nn: vfusion/scaled_masked_softmax_v2",
    )
    unread = ("x",)

    x: Tensor

    def plan(self, given: Operands) -> Outputs:
        self.check(given, "x")
        return {"y": like(self.x)}

    def compute(self, y: Tensor) -> None:
        for out, x, mask in _pieces(y, self.x, self.mask):
            out.copy_(x.to(torch.float32, copy=True).mul_(self.scale).masked_fill_(mask, _MASKED).softmax(-1))

    def gradient(self, grad_y: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(grad_y, y, self.mask, self.scale, False)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(2, 2, 3, 32), mask=normal(2, 1, 3, 32) > 0, scale=0.5, fixed_triu_mask=False)
        yield Sample(x=normal(2, 2, 3, 32), mask=normal(2, 1, 2, 32) > 0, refused=(INVALID, "mask"))


@vendor(
    Torch(
        "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, bool fixed_triu_mask) "
        "-> Tensor"
    ),
    C(
        "ScaledMaskedSoftmaxBackward(gradOutput, y, mask, double scale, bool fixTriuMask, aclTensor* out)",
        y_grad="gradOutput",
        fixed_triu_mask="fixTriuMask",
        x_grad="out",
    ),
)
class ScaledMaskedSoftmaxBackward(_MaskedSoftmax):
    """`x_grad = where(mask, 0, scale * y * (y_grad - sum(y_grad * y)))`, with the sum along the last dimension.

    `y` is the result of `npu_scaled_masked_softmax`, and `y_grad` has its shape and dtype.

    ```python
    y, mask = torch.randn(2, 4, 32, 32).softmax(-1).npu(), torch.zeros(1, 1, 32, 32).bool().npu()
    x_grad = torch_npu.npu_scaled_masked_softmax_backward(torch.randn_like(y), y, mask, 0.125, False)
    ```
    """

    sources = (_ADAPTER, "ops-nn: vfusion/scaled_masked_softmax_grad_v2")

    y_grad: Tensor
    y: Tensor

    def plan(self, given: Operands) -> Outputs:
        self.check(given, "y_grad")
        given.check_matches(like(self.y_grad), "y")
        return {"x_grad": like(self.y_grad)}

    def compute(self, x_grad: Tensor) -> None:
        for out, y_grad, y, mask in _pieces(x_grad, self.y_grad, self.y, self.mask):
            wide = torch._softmax_backward_data(y_grad.float(), y.float(), -1, torch.float32)
            out.copy_(wide.mul_(self.scale).masked_fill_(mask, 0))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"y_grad": normal(2, 2, 3, 32), "y": normal(2, 2, 3, 32), "mask": normal(1, 2, 3, 32) > 0}
        yield Sample(common, scale=0.5, fixed_triu_mask=False)
        yield Sample(common, scale=0.5, fixed_triu_mask=True, refused=(INVALID, "fixed_triu_mask"))

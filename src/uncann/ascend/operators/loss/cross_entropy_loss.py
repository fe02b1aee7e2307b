"""Cross entropy, and its backward pass.

PyTorch's 16-bit log-softmax on the CPU rounds the sum of the exponentials, which makes a confident row's loss 0, so it
is not used.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import (
    FLOATS,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    like,
    limit,
    normal,
    vendor,
)
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.contract.kernels import cpu_kernel_in
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, TILING

_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0"
)
_C_OPTIONS = "const char* reductionOptional, int64_t ignoreIndex, double labelSmoothing, double lseSquareScaleForZloss"


@cpu_kernel_in("softmax")
def log_softmax(x: Tensor, target: Tensor, shares: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `y`, and return two float32 columns of its unrounded values: at `target`, and summed with `shares`."""
    exact = x.float().log_softmax(1)
    y.copy_(exact)
    return exact.gather(1, target), (exact * shares).sum(1, keepdim=True)


@cpu_kernel_in("softmax")
def softmax_less_shares(log_prob: Tensor, total: Tensor, grad: Tensor, shares: Tensor, dx: Tensor) -> None:
    """The gradient of the logits. `total` and `grad` are float32 columns, and `shares` is a float32 row."""
    dx.copy_(log_prob.float().exp().mul_(total).addcmul_(grad, shares, value=-1))


class _CrossEntropy(VendorOperator):
    target: Tensor
    weight: Tensor | None
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    lse_square_scale_for_zloss: float = 0.0

    def _plan_loss(self, given: Operands, scores: str) -> Spec:
        """The loss's spec. `scores` is the role of the [N, C] input."""
        given.check_dtype(FLOATS, scores, "weight")
        given.check_dtype((torch.int64,) if self.chip == ASCEND_910B else (torch.int32, torch.int64), "target")
        given.check_rank((2,), scores, status=TILING)
        rows, classes = shape = tuple(given[scores].shape)
        if classes == 0:
            raise given.refusal(scores, "must have at least one class", f"shape {shape}", TILING)
        given.check_shape("target", (rows,), status=TILING)
        given.check_shape("weight", (classes,), status=TILING)
        given.check_option("reduction", ("mean", "sum", "none"), status=TILING)
        given.check_between("label_smoothing", 0, 1, status=TILING)
        if self.lse_square_scale_for_zloss or given["return_zloss"]:
            warnings.warn(f"{self.form.name} leaves z-loss out, as the chip does: add it yourself", stacklevel=1)
        return Spec((rows if self.reduction == "none" else 1,), given[scores].dtype)

    def _targets(self, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Columns: whether each row is ignored, its class, and that class's weight. An ignored row has 0 for both."""
        target = self.target.long()[:, None]
        target = target.masked_fill(ignored := target == self.ignore_index, 0)
        check_indices("target", target, classes)
        if self.weight is None:
            return ignored, target, (~ignored).float()
        return ignored, target, self.weight.float()[target].masked_fill_(ignored, 0)

    def _shares(self, classes: int) -> Tensor:
        """What smoothing gives each class."""
        weight = self.target.new_ones(classes, dtype=torch.float32) if self.weight is None else self.weight.float()
        return self.label_smoothing / classes * weight

    @limit("ops-nn: loss/cross_entropy_loss/op_host/cross_entropy_loss_def.cpp")
    def float32_weight(self, given: Operands) -> None:
        """`weight` is float32."""
        given.check_dtype((torch.float32,), "weight")

    @staticmethod
    def _shared_samples(**tensors: Tensor) -> Iterator[Sample]:
        """The samples of both passes. `tensors` are for 3 rows of 70 classes, and a reduced loss."""
        tensors["target"] = target = torch.tensor([69, 0, 5])
        yield Sample(tensors)
        yield Sample(tensors, weight=torch.rand(70), reduction="sum", ignore_index=5, label_smoothing=0.25)
        yield Sample(tensors, target=target.int())
        yield Sample(tensors, target=target.int(), chip=ASCEND_910B, refused=(INVALID, "target"))
        yield Sample(tensors, target=target[:2], refused=(TILING, "target"))
        yield Sample(tensors, target=target + 1, refused=(INVALID, "target"))
        yield Sample(tensors, weight=torch.rand(69), refused=(TILING, "weight"))
        yield Sample(tensors, reduction="max", refused=(TILING, "reduction"))
        yield Sample(tensors, label_smoothing=1.5, refused=(TILING, "label_smoothing"))
        yield Sample(tensors, weight=torch.rand(70).bfloat16(), exceeds="float32_weight")


@vendor(
    Torch(
        f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS}, bool return_zloss=False)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    C(
        f"CrossEntropyLoss(input, target, weightOptional, {_C_OPTIONS}, bool returnZloss, lossOut, logProbOut, "
        "zlossOut, lseForZlossOut)"
    ),
)
class CrossEntropyLoss(_CrossEntropy):
    """PyTorch's `cross_entropy`, for [N, C] logits and [N] targets. It returns `loss, log_prob` and two empty tensors.

    With `label_smoothing` e and class weights `w`, a row whose target is `t` has the loss
    `-(1 - e) * w[t] * log_prob[t] - e / C * sum(w * log_prob)`, where `log_prob` is the log-softmax. A row whose target
    is `ignore_index` has none, and any other target must be from 0 to C - 1. `mean` divides the sum of the losses by
    that of their `w[t]`.

    `target` is int64, or on the 950 also int32. All results have the dtype of `input`. The loss is [N] with
    `reduction="none"`, and otherwise [1]. Only the loss has a gradient. It starts from the rounded `log_prob`, so the
    logits are not kept.

    The chip takes the options of z-loss and ignores them. So does uncann, with a warning. `return_zloss` gives the
    third result the shape of the loss, and a scale makes the fourth `[N]`. They hold zeros here, and the chip never
    writes them. In C, both must be given.

    ```python
    logits, target = torch.randn(16, 100, device="npu", requires_grad=True), torch.arange(16).npu()
    loss, log_prob, _, _ = torch_npu.npu_cross_entropy_loss(logits, target)
    loss.backward()
    assert loss.shape == (1,)
    ```
    """

    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_cross_entropy_loss.md",
        "ops-nn: loss/cross_entropy_loss",
    )
    unread = ("input",)

    input: Tensor
    return_zloss: bool = False

    def plan(self, given: Operands) -> Outputs:
        loss = self._plan_loss(given, "input")
        zloss = Placeholder(loss.shape if self.return_zloss else (0,), loss.dtype)
        lse = Placeholder((self.input.shape[0] if self.lse_square_scale_for_zloss else 0,), loss.dtype)
        return {"loss": loss, "log_prob": like(self.input), "zloss": zloss, "lse_for_zloss": lse}

    def compute(self, loss: Tensor, log_prob: Tensor, zloss: None, lse_for_zloss: None) -> None:
        classes, smoothing = log_prob.shape[1], self.label_smoothing
        ignored, target, weights = self._targets(classes)
        picked, spread = log_softmax(self.input, target, self._shares(classes), log_prob)
        # Without smoothing, a logit of -Inf leaves NaN in `spread`.
        losses = ((smoothing - 1) * weights * picked - (spread if smoothing else 0)).masked_fill_(ignored, 0)
        if self.reduction != "none":
            losses = losses.sum() / (weights.sum() if self.reduction == "mean" else 1)
        loss.copy_(losses.flatten())

    def gradient(self, grad_loss: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        tensors = (grad_loss, log_prob, self.target, self.weight, None, None)
        options = (self.reduction, self.ignore_index, self.label_smoothing)
        return {"input": torch.ops.npu.npu_cross_entropy_loss_backward(*tensors, *options)}

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield from _CrossEntropy._shared_samples(input=normal(3, 70))
        tensors = {"input": normal(2, 5), "target": torch.tensor([4, -100])}
        yield Sample(tensors, reduction="none")


@vendor(
    Torch(
        "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None, "
        f"Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS}) -> Tensor"
    ),
    C(
        "CrossEntropyLossGrad(gradLoss, logProb, target, weightOptional, gradZlossOptional, lseForZlossOptional, "
        f"{_C_OPTIONS}, out)",
        dx="out",
    ),
)
class CrossEntropyLossGrad(_CrossEntropy):
    """The gradient of `npu_cross_entropy_loss` for the logits, from that of the loss and from `log_prob`.

    `grad_loss` has the dtype of `log_prob` and the shape of the loss. For a reduced loss, it may also be a scalar.
    `grad_zloss` and `lse_for_zloss` have no effect, and nor has their scale, as on the chip.

    ```python
    target = torch.arange(16).npu()
    loss, log_prob, _, _ = torch_npu.npu_cross_entropy_loss(torch.randn(16, 100).npu(), target)
    dx = torch_npu.npu_cross_entropy_loss_backward(torch.ones_like(loss), log_prob, target)
    ```
    """

    sources = ("op-plugin: op_plugin/config/op_plugin_functions.yaml", "ops-nn: loss/cross_entropy_loss_grad")

    grad_loss: Tensor
    log_prob: Tensor
    grad_zloss: Tensor | None
    lse_for_zloss: Tensor | None

    def plan(self, given: Operands) -> Outputs:
        loss = self._plan_loss(given, "log_prob")
        given.check_dtype((loss.dtype,), "grad_loss", "grad_zloss", "lse_for_zloss")
        shapes = [loss.shape] if self.reduction == "none" else [loss.shape, ()]
        given.check_shape("grad_loss", *shapes, status=TILING)
        return {"dx": like(self.log_prob)}

    def compute(self, dx: Tensor) -> None:
        # A loss of `-sum(q * log_prob)` has the gradient `softmax * sum(q) - q`.
        ignored, target, weights = self._targets(classes := dx.shape[1])
        grad = self.grad_loss.float().reshape(-1, 1) / (weights.sum() if self.reduction == "mean" else 1)
        grad = grad.masked_fill(ignored, 0)
        shares, peak = self._shares(classes), (1 - self.label_smoothing) * weights * grad
        total = grad * shares.sum() + peak
        softmax_less_shares(self.log_prob, total, grad, shares, dx)
        # The target's entry is computed again, as most of it may cancel.
        at_target = self.log_prob.gather(1, target).float().exp() * total - grad * shares[target] - peak
        dx.scatter_(1, target, at_target.to(dx.dtype))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield from _CrossEntropy._shared_samples(grad_loss=normal(1), log_prob=normal(3, 70).log_softmax(1))
        tensors = {"log_prob": normal(2, 5).log_softmax(1), "target": torch.tensor([4, -100])}
        yield Sample(tensors, grad_loss=normal())
        yield Sample(tensors, grad_loss=normal(2), reduction="none")
        yield Sample(tensors, grad_loss=normal(2), refused=(TILING, "grad_loss"))

"""`npu_cross_entropy_loss` and its backward pass.

With smoothing e, C classes and class weights w, a row whose target is t has the loss
`-(1 - e) * w[t] * log_prob[t] - e / C * sum(w * log_prob)`. PyTorch's 16-bit log-softmax on the CPU rounds the sum of
the exponentials, which makes a confident row's loss 0, so it is not used.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend import layers
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.rules import check_indices, check_matches, check_unused
from uncann.ascend.rules import layers as rules
from uncann.runtime.definition import Spec


def _plan(a: Arguments) -> list[Spec]:
    specs = rules.plan_cross_entropy(a.input, a.target, a.weight, a.reduction, a.label_smoothing)
    check_unused("npu_cross_entropy_loss", a, "lse_square_scale_for_zloss", "return_zloss")
    return [*specs, *[Spec((0,), a.input.dtype)] * 2]


def _targets(a: Arguments, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Columns: whether each row is ignored, its class, and that class's weight. An ignored row has 0 for both."""
    ignored = a.target[:, None] == a.ignore_index
    target = a.target[:, None].masked_fill(ignored, 0)
    check_indices("target", target, classes)
    return (
        ignored,
        target,
        (~ignored).float() if a.weight is None else a.weight.float()[target].masked_fill_(ignored, 0),
    )


def _shares(a: Arguments, classes: int) -> Tensor:
    """What smoothing gives each class."""
    weight = a.target.new_ones(classes, dtype=torch.float32) if a.weight is None else a.weight.float()
    return a.label_smoothing / classes * weight


def _loss(a: Arguments) -> list[Tensor]:
    classes, smoothing = a.input.shape[1], a.label_smoothing
    ignored, target, weights = _targets(a, classes)
    log_prob, picked, spread = layers.log_softmax(a.input, target, _shares(a, classes))
    # Without smoothing, a logit of -Inf leaves NaN in `spread`.
    losses = ((smoothing - 1) * weights * picked - (spread if smoothing else 0)).masked_fill_(ignored, 0)
    if a.reduction != "none":
        losses = losses.sum() / (weights.sum() if a.reduction == "mean" else 1)
    return [losses.flatten().to(log_prob.dtype), log_prob, log_prob.new_empty(0), log_prob.new_empty(0)]


def _plan_backward(a: Arguments) -> list[Spec]:
    loss, log_prob = rules.plan_cross_entropy(a.log_prob, a.target, a.weight, a.reduction, a.label_smoothing)
    check_matches("grad", a.grad, loss)
    return [log_prob]


def _backward(a: Arguments) -> list[Tensor]:
    """A loss of `-sum(q * log_prob)` has the gradient `softmax * sum(q) - q`."""
    classes, smoothing = a.log_prob.shape[1], a.label_smoothing
    ignored, target, weights = _targets(a, classes)
    grad = (a.grad.float()[:, None] / (weights.sum() if a.reduction == "mean" else 1)).masked_fill(ignored, 0)
    shares, peak = _shares(a, classes), (1 - smoothing) * weights * grad
    total = grad * shares.sum() + peak
    dx = layers.softmax_less_shares(a.log_prob, total, grad, shares)
    # The target's entry is computed again, as most of it may cancel.
    at_target = a.log_prob.gather(1, target).float().exp() * total - grad * shares[target] - peak
    return [dx.scatter_(1, target, at_target.to(dx.dtype))]


def _gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    options = (a.target, a.weight, a.reduction, a.ignore_index, a.label_smoothing)
    return {"input": torch.ops.npu._npu_cross_entropy_loss_backward(*grads, *kept, *options)}


_OPTIONS = "Tensor target, Tensor? weight=None, str reduction='mean', int ignore_index=-100, float label_smoothing=0.0"
define(
    f"npu_cross_entropy_loss(Tensor input, {_OPTIONS}, float lse_square_scale_for_zloss=0.0, bool return_zloss=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _plan,
    _loss,
    Gradient(lambda a: 1, (1,), _gradient, unread=("input",)),
    note="Missing, as at the vendor: `lse_square_scale_for_zloss` and `return_zloss`",
)
define(
    f"_npu_cross_entropy_loss_backward(Tensor grad, Tensor log_prob, {_OPTIONS}) -> Tensor", _plan_backward, _backward
)

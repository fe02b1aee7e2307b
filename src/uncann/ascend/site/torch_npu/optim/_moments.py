"""Adam and the optimisers that keep its two moments."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from torch_npu.optim._stepping import Batch, Fused, Group, below_one, not_negative
from torch_npu.optim.npu_fused_optim_base import clip_

Betas = tuple[float, float]


class _WithMoments(Fused):
    def _buffers(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0} | ({"max_exp_avg_sq": 0} if group.get("amsgrad") else {})


def _check(betas: Betas, **others: float) -> None:
    not_negative(**others)
    below_one(**{"betas[0]": betas[0], "betas[1]": betas[1]})


def _moments(batch: Batch, grad: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    mean = batch.state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
    return mean, batch.state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)


def _adam(group: Group, batch: Batch, grad: Tensor) -> tuple[Tensor, Tensor, float]:
    """The step's numerator, denominator and size."""
    mean, square = _moments(batch, grad, *group["betas"])
    if group.get("amsgrad"):
        square = batch.state["max_exp_avg_sq"].clamp_(min=square)
    first, second = (1 - beta ** batch.state["step"] for beta in group["betas"])
    return mean, (square.sqrt() / math.sqrt(second)).add_(group["eps"]), group["lr"] / first


class NpuFusedAdam(_WithMoments):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        _check(betas, lr=lr, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad))

    def _update(self, group: Group, batch: Batch) -> None:
        mean, root, size = _adam(group, batch, batch.decayed_grad(group))
        batch.param.addcdiv_(mean, root, value=-size)


class NpuFusedAdamW(_WithMoments):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        _check(betas, lr=lr, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad))

    def _update(self, group: Group, batch: Batch) -> None:
        mean, root, size = _adam(group, batch, batch.grad)
        batch.param.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(mean, root, value=-size)


def _project_(update: Tensor, weight: Tensor, grad: Tensor, group: Group) -> bool:
    """If the gradient is nearly normal to each row, or else to the whole, take that direction out of the update."""
    for count in (len(weight), 1):
        rows, grads, updates = (tensor.reshape(count, -1) for tensor in (weight, grad, update))
        lengths, grad_lengths = (tensor.norm(dim=1, keepdim=True) + group["eps"] for tensor in (rows, grads))
        cosines = (rows * grads).sum(1, keepdim=True).abs() / grad_lengths / lengths
        if cosines.max() < group["delta"] / math.sqrt(rows.shape[1]):
            units = rows / lengths
            updates -= units * (units * updates).sum(1, keepdim=True)
            return True
    return False


class NpuFusedAdamP(_WithMoments):
    _closure_may_run_backward = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        own = dict(delta=delta, wd_ratio=wd_ratio, nesterov=nesterov)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own))

    def _update(self, group: Group, batch: Batch) -> None:
        (mean, root, size), beta = _adam(group, batch, batch.grad), group["betas"][0]
        update = (beta * mean + (1 - beta) * batch.grad if group["nesterov"] else mean) / root
        ratios = torch.ones_like(update)
        for weight, part, ratio in zip(batch.members, batch.split(update), batch.split(ratios), strict=True):
            if weight.ndim > 1 and weight.numel():
                if weight.grad is None:
                    raise RuntimeError("NpuFusedAdamP needs the gradient of each matrix at every step, got None")
                if _project_(part, weight, weight.grad, group):
                    ratio.fill_(group["wd_ratio"])
        if group["weight_decay"] > 0:
            batch.param.mul_(1 - group["lr"] * group["weight_decay"] * ratios)
        batch.param.add_(update, alpha=-size)


class NpuFusedLamb(_WithMoments):
    """LAMB. Its moments are not corrected for their bias, and a weight's norm counts as 10 at most."""

    _closure_may_run_backward = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        _check(betas, lr=lr, eps=eps)
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def _update(self, group: Group, batch: Batch) -> None:
        if self.use_global_grad_norm:
            raise NotImplementedError("use_global_grad_norm must be False: with it, the vendor's step raises too")
        mean, square = _moments(batch, batch.grad, *group["betas"])
        update = mean / square.sqrt().add_(group["eps"])
        if group["weight_decay"]:
            update.add_(batch.param, alpha=group["weight_decay"])
        ratios = torch.ones_like(update)
        for weight, part, ratio in (
            () if self.adam else zip(*map(batch.split, (batch.param, update, ratios)), strict=True)
        ):
            above, below = weight.square().sum().sqrt().clamp(max=10), part.square().sum().sqrt()
            ratio.copy_(torch.where((above == 0) | (below == 0), 1, above / below))
        batch.param.addcmul_(update, ratios, value=-group["lr"])


_SCHEDULES = ("warmup_constant", "warmup_cosine", "warmup_linear", "warmup_poly")


def _share_of_rate(schedule: str, progress: float, warmup: float) -> float:
    if progress < warmup:
        return progress / warmup
    if schedule == "warmup_cosine":
        raise NotImplementedError("schedule 'warmup_cosine' ends with its warmup: the vendor's step raises there too")
    if schedule == "warmup_linear":
        return max((1 - progress) / (1 - warmup), 0)
    if schedule == "warmup_poly" and progress > 1:
        raise RuntimeError("schedule 'warmup_poly' has no rate after t_total steps")
    return math.sqrt(1 - progress) if schedule == "warmup_poly" else 1


class NpuFusedBertAdam(_WithMoments):
    """BERT's Adam.

    Its moments are not corrected for their bias. The `step` that it saves stays 0, so resuming warms up again.
    """

    _saves_step = False

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        not_negative(lr=0 if lr is required else lr, e=e)
        below_one(warmup=0 if warmup == -1 else warmup, b1=b1, b2=b2)
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, got {schedule!r}")
        self.max_grad_norm = max_grad_norm  # a group's own is not read
        rate = dict(lr=lr, schedule=schedule, warmup=warmup, t_total=t_total)
        super().__init__(params, dict(rate, b1=b1, b2=b2, e=e, weight_decay=weight_decay, max_grad_norm=max_grad_norm))

    def _update(self, group: Group, batch: Batch) -> None:
        rate = group["lr"]
        if group["t_total"] != -1:
            progress = (batch.state["step"] - 1) / group["t_total"]
            rate = rate * _share_of_rate(group["schedule"], progress, group["warmup"])
        if self.max_grad_norm > 0:
            clip_([batch.grad], self.max_grad_norm, 2.0)
        mean, square = _moments(batch, batch.grad, group["b1"], group["b2"])
        update = mean / (square.sqrt() + group["e"])
        if group["weight_decay"] > 0:
            update += group["weight_decay"] * batch.param
        batch.param.sub_(rate * update)

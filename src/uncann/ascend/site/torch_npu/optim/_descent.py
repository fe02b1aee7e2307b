"""SGD, Adadelta and the two RMSprops."""

from typing import Any

from torch.optim.optimizer import required

from torch_npu.optim._stepping import Batch, Fused, Group, not_negative


class NpuFusedSGD(Fused):
    _saves_step = False

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        not_negative(lr=0 if lr is required else lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (not momentum or abs(dampening) > 1e-15):
            raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum} and {dampening}")
        inertia = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, **inertia))

    def _start(self, state: dict[str, Any]) -> None:
        """Do nothing: this optimiser saves no step count."""

    def _buffers(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0} if group["momentum"] else {}

    def _update(self, group: Group, batch: Batch) -> None:
        grad = batch.decayed_grad(group)
        if momentum := group["momentum"]:
            share = 1 if batch.state["step"] == 1 else 1 - group["dampening"]
            velocity = batch.state["momentum_buffer"].mul_(momentum).add_(grad, alpha=share)
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        batch.param.add_(grad, alpha=-group["lr"])


class NpuFusedAdadelta(Fused):
    def __init__(
        self, params: Any, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if not 0 <= rho <= 1:
            raise ValueError(f"rho must be from 0 to 1, got {rho}")
        super().__init__(params, dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _buffers(self, group: Group) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    def _update(self, group: Group, batch: Batch) -> None:
        grad, rho, eps = batch.decayed_grad(group), group["rho"], group["eps"]
        squares = batch.state["square_avg"].mul_(rho).addcmul_(grad, grad, value=1 - rho)
        update = (batch.state["acc_delta"] + eps).sqrt() / (squares + eps).sqrt() * grad
        batch.state["acc_delta"].mul_(rho).addcmul_(update, update, value=1 - rho)
        batch.param.add_(update, alpha=-group["lr"])


def _rms_buffers(group: Group, first_square: float) -> dict[str, float]:
    optional = {"momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
    return {"square_avg": first_square} | {name: 0 for name, wanted in optional.items() if wanted}


class NpuFusedRMSprop(Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        numbers = dict(lr=lr, momentum=momentum, alpha=alpha, eps=eps, weight_decay=weight_decay)
        not_negative(**numbers)
        super().__init__(params, dict(numbers, centered=centered))

    def _buffers(self, group: Group) -> dict[str, float]:
        return _rms_buffers(group, 0)

    def _update(self, group: Group, batch: Batch) -> None:
        grad, alpha, state = batch.decayed_grad(group), group["alpha"], batch.state
        variance = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if group["centered"]:
            mean = state["grad_avg"].mul_(alpha).add_(grad, alpha=1 - alpha)
            variance = variance.addcmul(mean, mean, value=-1)
        root = variance.sqrt().add_(group["eps"])
        if group["momentum"] > 0:
            batch.param.add_(state["momentum_buffer"].mul_(group["momentum"]).addcdiv_(grad, root), alpha=-group["lr"])
        else:
            batch.param.addcdiv_(grad, root, value=-group["lr"])


class NpuFusedRMSpropTF(Fused):
    """RMSprop as TensorFlow has it.

    The mean square starts at 1, and `eps` is under the root. A decoupled decay is not multiplied by the rate.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        numbers = dict(lr=lr, momentum=momentum, alpha=alpha, eps=eps, weight_decay=weight_decay)
        not_negative(**numbers)
        modes = dict(centered=centered, decoupled_decay=decoupled_decay, lr_in_momentum=lr_in_momentum)
        super().__init__(params, numbers | modes)

    def _buffers(self, group: Group) -> dict[str, float]:
        return _rms_buffers(group, 1)

    def _update(self, group: Group, batch: Batch) -> None:
        share, state = 1 - group["alpha"], batch.state
        grad = batch.grad if group["decoupled_decay"] else batch.decayed_grad(group)
        if group["decoupled_decay"] and group["weight_decay"]:
            batch.param.add_(batch.param, alpha=-group["weight_decay"])
        variance = state["square_avg"].add_(grad.square() - state["square_avg"], alpha=share)
        if group["centered"]:
            mean = state["grad_avg"].add_(grad - state["grad_avg"], alpha=share)
            variance = variance.addcmul(mean, mean, value=-1)
        root = (variance + group["eps"]).sqrt()
        if group["momentum"] > 0:
            inside, outside = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
            velocity = state["momentum_buffer"].mul_(group["momentum"]).addcdiv_(grad, root, value=inside)
            batch.param.add_(velocity, alpha=-outside)
        else:
            batch.param.addcdiv_(grad, root, value=-group["lr"])

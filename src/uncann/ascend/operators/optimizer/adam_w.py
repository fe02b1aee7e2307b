"""One step of AdamW."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID, NULL, Refusal

_NUMBERS = ("beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon")
_PARAMETERS = (
    f"{', '.join(f'Scalar {name}' for name in _NUMBERS)}, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, "
    "bool? maximize"
)
_RESULTS = "(Tensor, Tensor, Tensor)"
_WITHOUT_OUT = f"npu_apply_adam_w({_PARAMETERS}) -> {_RESULTS}"


def _refuse(*args: Any) -> NoReturn:
    raise Refusal(INVALID, "npu_apply_adam_w is not implemented for Tensor results: it needs out=(var, m, v)")


def _register_without_out(library: torch.library.Library) -> None:
    library.define(_WITHOUT_OUT)
    library.impl("npu_apply_adam_w", _refuse, "CompositeImplicitAutograd")


def _with_out(*args: Any, out: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Call an operator whose schema tells a tracer that `out` is written, which the vendor's hides."""
    if len(out) != 3:
        raise Refusal(INVALID, f"out must hold var, m and v, got {len(out)} tensors")
    torch.ops.npu._npu_apply_adam_w_in_place(*args, *out)
    return tuple(out)


@vendor(
    Torch(_WITHOUT_OUT, register=_register_without_out, returns=("new_var", "new_m", "new_v")),
    Torch(f"npu_apply_adam_w.out({_PARAMETERS}, *, Tensor[] out) -> {_RESULTS}", composite=_with_out),
    Torch(
        f"_npu_apply_adam_w_in_place({_PARAMETERS}, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> ()",
        private=True,
        returns=(),
        **{role: name for name in ("var", "m", "v") for role in (name, f"new_{name}")},  # type: ignore[arg-type]
    ),
    C(
        "ApplyAdamW(aclTensor* varRef, aclTensor* mRef, aclTensor* vRef, beta1Power, beta2Power, lr, weightDecay, "
        "beta1, beta2, eps, grad, maxGradNormOptional, bool amsgrad, bool maximize)",
        chips=ONLY_950,
        epsilon="eps",
        **{role: f"{name}Ref" for name in ("var", "m", "v") for role in (name, f"new_{name}")},  # type: ignore[arg-type]
    ),
)
class ApplyAdamW(VendorOperator):
    """Updates the parameter `var` and its moments `m` and `v`, which PyTorch takes and returns as `out=(var, m, v)`.

    1. `m = beta1 * m + (1 - beta1) * grad` and `v = beta2 * v + (1 - beta2) * grad ** 2`. `maximize` negates `grad`.
    2. `step = m / (1 - beta1_power * beta1) / (sqrt(v / (1 - beta2_power * beta2)) + epsilon)`, so the two powers are
       those of the step before. With `amsgrad`, the larger of `v` and `max_grad_norm` goes under the root, and is not
       stored.
    3. `var = var * (1 - lr * weight_decay) - lr * step`.

    All tensors have one shape and one float dtype. The seven numbers are first rounded to that dtype, in which a
    `beta2` of 0.999 becomes 1 for bfloat16. C takes each as a tensor of one element. Without `out`, the call raises,
    as the vendor's does.

    ```python
    var, m, v = torch.ones(4).npu(), torch.zeros(4).npu(), torch.zeros(4).npu()
    grad = torch.full((4,), 3.0).npu()
    torch_npu.npu_apply_adam_w(1, 1, 0.5, 0, 0.5, 0.75, 0, grad, None, False, False, out=(var, m, v))
    assert var.tolist() == [0.5] * 4
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/ApplyAdamWKernelNpuOpApi.cpp",
        "pytorch: torchnpugen/custom_functions.py",
        "ops-nn: optim/apply_adam_w",
    )
    in_place = {"new_var": ("var",), "new_m": ("m",), "new_v": ("v",)}

    beta1_power: Any
    beta2_power: Any
    lr: Any
    weight_decay: Any
    beta1: Any
    beta2: Any
    epsilon: Any
    grad: Tensor
    max_grad_norm: Tensor | None = None
    amsgrad: bool | None = False
    maximize: bool | None = False
    var: Any = None
    m: Any = None
    v: Any = None
    out: list[Tensor] | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.amsgrad:
            given.require("max_grad_norm", why=" with amsgrad")
        given.check_dtype(FLOATS, "var")
        given.check_matches(like(self.var), "m", "v", "grad", "max_grad_norm")
        given.check_dtype((self.var.dtype,), *_NUMBERS)
        for role in _NUMBERS:
            if isinstance(number := given[role], Tensor) and number.numel() != 1:
                raise given.refusal(role, "must have one element", f"shape {list(number.shape)}")
            if isinstance(number, complex):
                raise given.refusal(role, "must be real", number)
        return dict.fromkeys(self.outputs, like(self.var))

    def _coefficients(self) -> list[float]:
        """The step's coefficients, computed in a tensor, where a division by zero does not raise."""
        given = [float(self.given[role]) for role in _NUMBERS]
        power1, power2, lr, decay, beta1, beta2, epsilon = torch.tensor(given, device="cpu").to(self.var.dtype).float()
        rate, correction = lr / (power1 * beta1 - 1), 1 - power2 * beta2
        return torch.stack([beta1, beta2, epsilon, 1 - lr * decay, rate, correction]).tolist()

    def compute(self, new_var: Tensor, new_m: Tensor, new_v: Tensor) -> None:
        beta1, beta2, epsilon, kept, rate, correction = self._coefficients()
        grad, var, m, v = (tensor.float() for tensor in (self.grad, self.var, self.m, self.v))
        m.mul_(beta1).add_(grad, alpha=beta1 - 1 if self.maximize else 1 - beta1)
        v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        largest = torch.maximum(v, self.max_grad_norm) if self.amsgrad and self.max_grad_norm is not None else v
        var.mul_(kept).addcdiv_(m, (largest / correction).sqrt_().add_(epsilon), value=rate)
        for out, values in ((new_var, var), (new_m, m), (new_v, v)):
            if not out.is_set_to(values):
                out.copy_(values)

    @staticmethod
    def samples() -> Iterator[Sample]:
        numbers = dict(zip(_NUMBERS, (0.5, 0.5, 0.25, 0.125, 0.5, 0.75, 0.125), strict=True))
        in_c = {role: torch.tensor([number]).bfloat16() for role, number in numbers.items()}
        common = {"grad": normal(2, 3), "max_grad_norm": None, "amsgrad": False, "maximize": False, **numbers}
        state = {"var": normal(2, 3), "m": normal(2, 3), "v": normal(2, 3).abs()}
        yield Sample(common | state, in_c=in_c)
        yield Sample(common | state, amsgrad=True, in_c=in_c, refused=(NULL, "max_grad_norm"))
        yield Sample(common | state, m=normal(3), in_c=in_c, refused=(INVALID, "m"))

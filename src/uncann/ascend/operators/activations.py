"""`npu_swiglu` and `npu_geglu`, with their backward passes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend import layers
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.rules import check_matches, check_option, like
from uncann.ascend.rules import layers as rules
from uncann.runtime.definition import Spec

_GELU_FORMS = {0: "none", 1: "tanh"}


def _plan_swiglu_backward(a: Arguments) -> list[Spec]:
    check_matches("grad_output", a.grad_output, rules.plan_gated(a.self, a.dim))
    return [like(a.self)]


define(
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    lambda a: [rules.plan_gated(a.self, a.dim)],
    lambda a: [layers.swiglu(a.self, a.dim)],
    Gradient(lambda a: 1, (), lambda a, _, grads: {"self": torch.ops.npu.npu_swiglu_backward(*grads, a.self, a.dim)}),
)
define(
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    _plan_swiglu_backward,
    lambda a: [layers.swiglu_backward(a.grad_output, a.self, a.dim)],
)


def _plan_geglu(a: Arguments) -> list[Spec]:
    half = rules.plan_gated(a.self, a.dim)
    check_option("approximate", a.approximate, _GELU_FORMS)
    return [half, half]


def _gate_and_factor(x: Tensor, a: Arguments) -> Sequence[Tensor]:
    return x.tensor_split(2, a.dim)[:: 1 if a.activate_left else -1]


def _geglu(a: Arguments) -> list[Tensor]:
    gate, factor = _gate_and_factor(a.self, a)
    gelu = F.gelu(gate, approximate=_GELU_FORMS[a.approximate])
    return [factor * gelu, gelu]


def _plan_geglu_backward(a: Arguments) -> list[Spec]:
    for name, spec in zip(("grad", "gelu"), _plan_geglu(a), strict=True):
        check_matches(name, getattr(a, name), spec)
    return [like(a.self)]


def _geglu_backward(a: Arguments) -> list[Tensor]:
    dx = a.self.new_empty(a.self.shape)
    (gate, factor), (grad_gate, grad_factor) = _gate_and_factor(a.self, a), _gate_and_factor(dx, a)
    torch.mul(a.grad, a.gelu, out=grad_factor)
    grad_gate.copy_(torch.ops.aten.gelu_backward(a.grad * factor, gate, approximate=_GELU_FORMS[a.approximate]))
    return [dx]


_GEGLU = "Tensor self, int dim=-1, int approximate=1, bool activate_left=False"
define(
    f"npu_geglu({_GEGLU}) -> (Tensor, Tensor)",
    _plan_geglu,
    _geglu,
    Gradient(lambda a: 1, (1,), lambda a, kept, g: {"self": torch.ops.npu._npu_geglu_backward(*g, *kept, **vars(a))}),
)
define(f"_npu_geglu_backward(Tensor grad, Tensor gelu, {_GEGLU}) -> Tensor", _plan_geglu_backward, _geglu_backward)

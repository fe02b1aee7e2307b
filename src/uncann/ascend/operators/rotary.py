"""The rotary embeddings: `y = x * cos + turn(x) * sin`, where `turn` takes each pair (a, b) to (-b, a)."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from uncann.ascend import layers, settings
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.operators.registry import OPERATORS, VendorOperator, library
from uncann.ascend.rules import FLOATS, check_matches, check_operand, like
from uncann.ascend.rules import layers as rules
from uncann.ascend.settings import BOTH_CHIPS
from uncann.ascend.status import INVALID, Refusal
from uncann.runtime.definition import Spec


def _span(x: Tensor, mode: str) -> int:
    """The distance between the members of a pair."""
    return {"half": x.shape[-1] // 2, "quarter": x.shape[-1] // 4, "interleave": 1}[mode]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str, form: str = "plain") -> Tensor:
    return layers.rotate(x, cos, sin, _span(x, mode), form)


def _rotary_mul(a: Arguments) -> list[Tensor]:
    if a.rotate is None:
        return [_rotate(a.self, a.r1, a.r2, a.rotary_mode)]
    x = a.self.float()
    return [(x @ a.rotate.float()).mul_(a.r2).addcmul_(x, a.r1).to(a.self.dtype)]


def _plan_backward(a: Arguments) -> list[Spec]:
    dx = rules.plan_rotary_mul(a.self, a.r1, a.r2, a.rotary_mode, getattr(a, "rotate", None))
    check_matches("grad", a.grad, dx)
    return [dx, like(a.r1), like(a.r2)]


def _backward(a: Arguments) -> list[Tensor]:
    dx = _rotate(a.grad, a.r1, a.r2, a.rotary_mode, "transposed")
    shape = torch.broadcast_shapes(a.r1.shape, a.r2.shape, (*[1] * (dx.ndim - 1), dx.shape[-1]))
    sums = layers.table_gradients(a.grad, a.self, shape, _span(dx, a.rotary_mode))
    return [dx, *(total.sum_to_size(t.shape).to(t.dtype) for total, t in zip(sums, (a.r1, a.r2), strict=True))]


def _matrix_backward(a: Arguments) -> list[Tensor]:
    grad, x, rotate = a.grad.float(), a.self.float(), a.rotate.float()
    grad_turned = grad * a.r2
    return [
        (grad_turned @ rotate.T).addcmul_(grad, a.r1).to(a.self.dtype),
        (grad * x).sum_to_size(a.r1.shape).to(a.r1.dtype),
        (x @ rotate).mul_(grad).sum_to_size(a.r2.shape).to(a.r2.dtype),
        (x[None].flatten(0, -2).T @ grad_turned[None].flatten(0, -2)).to(a.rotate.dtype),
    ]


def _gradients(a: Arguments, _: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    if a.rotate is not None:
        found = torch.ops.npu._npu_rotary_matrix_backward(*grads, a.self, a.r1, a.r2, a.rotary_mode, a.rotate)
    elif a.r1.requires_grad or a.r2.requires_grad:
        found = torch.ops.npu.npu_rotary_mul_backward(*grads, a.self, a.r1, a.r2, a.rotary_mode)
    else:  # as nearly always, and less than half the work
        found = [torch.ops.npu._npu_rotary_mul_transposed(*grads, a.r1, a.r2, a.rotary_mode)]
    return dict(zip(("self", "r1", "r2", "rotate"), found, strict=False))


_OPERANDS = "Tensor self, Tensor r1, Tensor r2"
define(
    f"npu_rotary_mul({_OPERANDS}, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    lambda a: [rules.plan_rotary_mul(a.self, a.r1, a.r2, a.rotary_mode, a.rotate)],
    _rotary_mul,
    Gradient(lambda a: 1, (), _gradients),
)
define(
    f"npu_rotary_mul_backward(Tensor grad, {_OPERANDS}, str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    _plan_backward,
    _backward,
)
define(
    f"_npu_rotary_mul_transposed({_OPERANDS}, str rotary_mode) -> Tensor",
    lambda a: [rules.plan_rotary_mul(a.self, a.r1, a.r2, a.rotary_mode)],
    lambda a: [_rotate(a.self, a.r1, a.r2, a.rotary_mode, "transposed")],
)
define(
    f"_npu_rotary_matrix_backward(Tensor grad, {_OPERANDS}, str rotary_mode, Tensor rotate) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    lambda a: [*_plan_backward(a), like(a.rotate)],
    _matrix_backward,
)


def _plan_interleave_rope(a: Arguments) -> list[Spec]:
    check_operand("x", a.x, FLOATS, 4)
    rules.check_rotation("x", a.x, 2, cos=a.cos, sin=a.sin)
    return [like(a.x)]


define(
    "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    _plan_interleave_rope,
    lambda a: [_rotate(a.x, a.cos, a.sin, "half", "dealt")],
)


def _apply_in_place(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """The vendor's schema hides the writes. As two plain copies, autograd and compilers see them."""
    rotated = torch.ops.npu._npu_rotary_pair(query, key, cos, sin, layout, rotary_mode)
    for name, x in (("query", query), ("key", key)):
        if any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
            raise Refusal(INVALID, f"{name} is written in place and must not be expanded, got strides {x.stride()}")
    return query.copy_(rotated[0]), key.copy_(rotated[1])


def _no_gradient(*_: object) -> NoReturn:
    raise RuntimeError("npu_apply_rotary_pos_emb has no gradient: train with npu_rotary_mul")


_PAIR = "(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND', str rotary_mode='half')"
define(
    f"_npu_rotary_pair{_PAIR} -> (Tensor, Tensor)",
    lambda a: rules.plan_rotary_pair(a.query, a.key, a.cos, a.sin, a.layout, a.rotary_mode, settings.chip()),
    lambda a: [_rotate(x, a.cos, a.sin, a.rotary_mode) for x in (a.query, a.key)],
    Gradient(lambda a: 2, (), _no_gradient, unread=("query", "key")),
)
_APPLY = "npu_apply_rotary_pos_emb"
library("npu").define(f"{_APPLY}{_PAIR} -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag])
library("npu").impl(_APPLY, _apply_in_place, "CompositeImplicitAutograd")
OPERATORS.append(VendorOperator("npu", _APPLY, BOTH_CHIPS, False, "In place. The 910B has only BSND, TND and `half`"))

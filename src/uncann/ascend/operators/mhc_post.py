"""Post and its backward pass, which several of the vendor's packages bind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.rules import mhc as rules
from uncann.ascend.rules.operands import Operands
from uncann.mhc.post import backward_raw, mhc_post


def post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> list[Tensor]:
    """An empty `x` may have any number of streams."""
    return [mhc_post(x, h_res, h_out, h_post) if x.numel() else x.new_empty(x.shape)]


def define_post(namespace: str, name: str, backward_name: str, **options: Any) -> None:
    tensors = "Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post"

    def backward(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
        operator = getattr(getattr(torch.ops, namespace), backward_name)
        return dict(zip(("x", "h_res", "h_out", "h_post"), operator(*grads, **vars(a)), strict=True))

    define(
        f"{name}({tensors}) -> Tensor",
        lambda a: [*rules.plan_post(Operands(vars(a)), settings.chip()).values()],
        lambda a: post(a.x, a.h_res, a.h_out, a.h_post),
        Gradient(lambda a: 1, (), backward),
        namespace=namespace,
        **options,
    )
    define(
        f"{backward_name}(Tensor grad_y, {tensors}) -> (Tensor, Tensor, Tensor, Tensor)",
        lambda a: [*rules.plan_post_backward(Operands(vars(a)), settings.chip()).values()],
        lambda a: backward_raw((a.x, a.h_res, a.h_out, a.h_post, a.grad_y), ()),
        namespace=namespace,
        **options,
    )

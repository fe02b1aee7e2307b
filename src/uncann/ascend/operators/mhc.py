"""torch_npu's six mHC operators. Only the 950 has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.operators import mhc_steps
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.operators.mhc_post import define_post
from uncann.ascend.rules import mhc as rules
from uncann.ascend.rules.operands import Operands
from uncann.ascend.settings import ONLY_950
from uncann.mhc import vendor_modes
from uncann.mhc.sinkhorn import sinkhorn


def _flagged(results: Sequence[Any], always: int, out_flag: int) -> list[Any]:
    """Without `out_flag=1`, all results but the first `always` are None."""
    return [result if index < always or out_flag == 1 else None for index, result in enumerate(results)]


def _pre(a: Arguments) -> list[Tensor | None]:
    results = vendor_modes.pre(a.x, a.phi, a.alpha, a.bias, a.gamma, a.norm_eps, a.hc_eps, a.inner_precise == 1)
    return _flagged(results, 3, a.out_flag)


def _pre_gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    h_post, *saved = kept
    found = torch.ops.npu.npu_mhc_pre_backward(a.x, a.phi, a.alpha, *grads, *saved, h_post, a.gamma, a.hc_eps)
    return dict(zip(("x", "phi", "alpha", "bias", "gamma"), found, strict=True))


def _pre_backward(a: Arguments) -> list[Tensor]:
    def rows(tensor: Any) -> Any:
        return None if tensor is None else tensor.flatten(0, a.x.ndim - 3)

    by_token = map(rows, (a.grad_h_in, a.grad_h_post, a.grad_h_res, a.inv_rms, a.h_mix, a.h_pre, a.h_post))
    arguments = [rows(a.x), a.phi, a.alpha, *by_token, a.gamma, a.hc_eps, rows(a.grad_x_post)]
    grad_x, *others = vendor_modes.pre_backward(*arguments)
    return [grad_x.view(a.x.shape), *others]


def _sinkhorn(a: Arguments) -> list[Tensor | None]:
    y = sinkhorn(a.x, iters=a.num_iters, eps=a.eps)
    if a.out_flag != 1:
        return [y, None, None]
    return [y, *mhc_steps.pack(*vendor_modes.sinkhorn_steps(a.x.flatten(0, -3), a.num_iters, a.eps))]


def _sinkhorn_gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    return {"x": torch.ops.npu.npu_mhc_sinkhorn_backward(*grads, *kept)}


def _sinkhorn_backward(a: Arguments) -> list[Tensor]:
    grad = a.grad_y.flatten(0, -3)
    steps = mhc_steps.unpack(a.norm, a.sum, *grad.shape[:2])
    return [vendor_modes.sinkhorn_backward(grad, *steps).reshape(a.grad_y.shape)]


define(
    "npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None, float norm_eps=1e-6, "
    "float hc_eps=1e-6, int out_flag=0, int inner_precise=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda a: _flagged([*rules.plan_pre(Operands(vars(a))).values()], 3, a.out_flag),
    _pre,
    Gradient(lambda a: 3, (1, 3, 4, 5), _pre_gradient),
    chips=ONLY_950,
    note="`inner_precise=1` with `gamma` runs in plain PyTorch. Backward needs `out_flag=1` and an `alpha` of 3",
)
define(
    "npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in, Tensor grad_h_post, Tensor grad_h_res, "
    "Tensor inv_rms, Tensor h_mix, Tensor h_pre, Tensor h_post, Tensor? gamma=None, float hc_eps=1e-6, "
    "Tensor? grad_x_post=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda a: [*rules.plan_pre_backward(Operands(vars(a))).values()],
    _pre_backward,
    chips=ONLY_950,
    note="Runs in plain PyTorch",
)
define(
    "npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, int num_iters=20, int out_flag=0) -> (Tensor, Tensor, Tensor)",
    lambda a: _flagged([*rules.plan_sinkhorn(Operands(vars(a))).values()], 1, a.out_flag),
    _sinkhorn,
    Gradient(lambda a: 1, (1, 2), _sinkhorn_gradient),
    chips=ONLY_950,
    note="Backward needs `out_flag=1`, whose saved steps are computed in plain PyTorch",
)
define(
    "npu_mhc_sinkhorn_backward(Tensor grad_y, Tensor norm, Tensor sum) -> Tensor",
    lambda a: [*rules.plan_sinkhorn_backward(Operands(vars(a), x="grad_y")).values()],
    _sinkhorn_backward,
    chips=ONLY_950,
    note="Runs in plain PyTorch",
)
define_post("npu", "npu_mhc_post", "npu_mhc_post_backward", chips=ONLY_950)

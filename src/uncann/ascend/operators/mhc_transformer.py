"""The fused mHC operators of `cann_ops_transformer`, and the two functions of its module `ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.operators.adapter import Arguments, Gradient, define
from uncann.ascend.operators.mhc_post import define_post
from uncann.ascend.rules import mhc as rules
from uncann.ascend.rules.operands import Operands
from uncann.ascend.status import INVALID, Refusal
from uncann.mhc.pre import MHCPreTraceResult, mhc_pre_sinkhorn_mixed, mhc_pre_sinkhorn_trace
from uncann.mhc.pre_backward import pre_gradients
from uncann.runtime.definition import Spec

_NAMESPACE = "cann_ops_transformer"
_FORWARD_NAMES = {"hc_mult": "hcMult", "num_iters": "numIters", "need_backward": "outFlag"}
_BACKWARD_NAMES = {
    "grad_h_in": "gradHin",
    "grad_h_post": "gradHPost",
    "grad_h_res": "gradHRes",
    "h_pre": "hPre",
    "hc_before_norm": "hcBeforeNorm",
    "inv_rms": "invRms",
    "sum_out": "sumOut",
    "norm_out": "normOut",
}
_BACKWARD_ARGUMENTS = (
    "Tensor gradHin, Tensor gradHPost, Tensor gradHRes, Tensor x, Tensor phi, Tensor alpha, Tensor bias, Tensor hPre, "
    "Tensor hcBeforeNorm, Tensor invRms, Tensor sumOut, Tensor normOut, float hcEps"
)


def _plan(a: Arguments) -> list[Spec]:
    written = rules.plan_pre_sinkhorn(Operands(vars(a), **_FORWARD_NAMES), settings.chip())
    return [written.get(role, Spec((0,), torch.float32)) for role in MHCPreTraceResult._fields]


def _forward(a: Arguments) -> list[Tensor]:
    form = mhc_pre_sinkhorn_trace if a.outFlag else mhc_pre_sinkhorn_mixed
    h_in, h_post, h_res, *saved = form(
        a.x, a.phi, a.alpha, a.bias, a.pre_mix, iters=a.numIters, hc_eps=a.hcEps, norm_eps=a.normEps
    )
    saved = saved if a.outFlag or a.pre_mix is not None else []
    return [h_in, h_post, h_res.flatten(-2), *saved, *(h_post.new_empty(0) for _ in rules.SAVED[len(saved) :])]


def _gradient(a: Arguments, kept: Sequence[Tensor], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    if not a.outFlag:
        raise Refusal(INVALID, "outFlag must be True for mhc_pre_sinkhorn to have a backward pass, got False")
    arguments = (*grads[:3], a.x, a.phi, a.alpha, a.bias, *kept, a.hcEps)
    if a.pre_mix is None:
        found = torch.ops.cann_ops_transformer.mhc_pre_sinkhorn_backward(*arguments)
    else:
        found = torch.ops.cann_ops_transformer._mhc_pre_sinkhorn_backward_v2(*arguments, a.pre_mix, grads[3])
    return dict(zip(("x", "phi", "alpha", "bias", "pre_mix"), found, strict=False))


def _plan_backward(a: Arguments) -> list[Spec]:
    return [*rules.plan_pre_sinkhorn_backward(Operands(vars(a), **_BACKWARD_NAMES), settings.chip()).values()]


def _backward(a: Arguments, pre_mix: Tensor | None = None, grad_h_pre: Tensor | None = None) -> Sequence[Tensor]:
    """The kernel runs the iteration again from `hcBeforeNorm` and `invRms`, so it needs no `norm_eps`."""
    n = a.x.shape[-2]
    grad_h_res = a.gradHRes.reshape(*a.x.shape[:-2], n, n)
    grads = {"h_in": a.gradHin, "h_post": a.gradHPost, "h_res": grad_h_res, "h_pre": grad_h_pre}
    inputs, options = (a.x, a.phi, a.alpha, a.bias, pre_mix), (rules.FUSED_ITERS, a.hcEps, None)
    return pre_gradients(inputs, (a.hcBeforeNorm, a.invRms), grads, options, with_phi=True)


define(
    "mhc_pre_sinkhorn(Tensor x, Tensor phi, Tensor alpha, Tensor bias, int hcMult, int numIters, float hcEps, "
    f"float normEps, bool outFlag, Tensor? pre_mix=None) -> ({', '.join(['Tensor'] * 8)})",
    _plan,
    _forward,
    Gradient(lambda a: 3 if a.pre_mix is None else 4, range(3, 8), _gradient),
    namespace=_NAMESPACE,
    note="`pre_mix` needs the 910B. The projection is float32, never HF32",
)
define(
    f"mhc_pre_sinkhorn_backward({_BACKWARD_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    lambda a: _backward(a)[:4],
    namespace=_NAMESPACE,
    note="`hPre`, `sumOut` and `normOut` are checked, and then computed again from `hcBeforeNorm` and `invRms`",
)
define(
    f"_mhc_pre_sinkhorn_backward_v2({_BACKWARD_ARGUMENTS}, Tensor pre_mix, Tensor grad_h_pre) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    lambda a: _backward(a, a.pre_mix, a.grad_h_pre),
    namespace=_NAMESPACE,
)
define_post(_NAMESPACE, "mhc_post", "_mhc_post_backward")


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int,
    num_iters: int,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    *,
    pre_mix: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`h_in`, `h_post` and a flat `h_res`; and `h_pre` too, if `pre_mix` is given and an input requires a gradient."""
    training = any(isinstance(t, Tensor) and t.requires_grad for t in (x, phi, alpha, bias, pre_mix))
    results = torch.ops.cann_ops_transformer.mhc_pre_sinkhorn(
        x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, training and torch.is_grad_enabled(), pre_mix
    )
    return results[: 4 if training and pre_mix is not None else 3]


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """The new streams. `h_res` is `[..., n, n]`, not flat, or on the 950 None."""
    return torch.ops.cann_ops_transformer.mhc_post(x, h_res, h_out, h_post)

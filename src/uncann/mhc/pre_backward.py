"""The gradient that every form of pre + Sinkhorn shares."""

from typing import Any

import torch
from torch import Tensor

from uncann.mhc import reference
from uncann.mhc.shapes import check_like, check_options, check_parameters, collapsed, like, per_token
from uncann.runtime.checks import check_choice
from uncann.runtime.definition import Definition, Spec, kernels_in
from uncann.runtime.operator import Operator


def _plan(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None,
    m: Tensor,
    r: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor | None,
    grad_h_res: Tensor | None,
    grad_h_pre: Tensor | None,
    carried: Tensor | None,
    iters: int,
    hc_eps: float,
    with_phi: bool,
) -> list[Spec]:
    head = isinstance(alpha, Tensor) and alpha.shape == (1,)
    check_parameters(x, phi, alpha, bias, head=head)
    check_options(iters, hc_eps=hc_eps)
    check_choice("with_phi", with_phi, (True, False))
    n = x.shape[-2]
    check_like("hc_before_norm", m, per_token(x, phi.shape[0]), x)
    check_like("inv_rms", r, per_token(x, 1), x)
    check_like("grad_h_in", grad_h_in, collapsed(x), x)
    for name, tensor, spec in (
        ("pre_mix", pre_mix, per_token(x, n)),
        ("grad_h_post", grad_h_post, per_token(x, n)),
        ("grad_h_res", grad_h_res, per_token(x, n, n)),
        ("grad_h_pre", grad_h_pre, per_token(x, n)),
        ("carried", carried, like(x)),
    ):
        check_like(name, tensor, spec, x, optional=True)
        if head and tensor is not None and name in ("grad_h_post", "grad_h_res"):
            raise ValueError(f"{name} must be None for the head, whose alpha has one entry, got a tensor")
    grad_phi = like(phi) if with_phi else Spec((0, phi.shape[1]), phi.dtype)
    return [like(x), grad_phi, like(alpha), like(bias), per_token(x, n)]


# `carried` is another gradient of x, which is added before the rounding. Without `with_phi`, half the work is skipped.
backward_raw = Operator(
    Definition(
        name="mhc_pre_backward",
        tensors="Tensor x, Tensor phi, Tensor alpha, Tensor bias, Tensor? pre_mix, Tensor hc_before_norm, "
        "Tensor inv_rms, Tensor grad_h_in, Tensor? grad_h_post, Tensor? grad_h_res, Tensor? grad_h_pre, "
        "Tensor? carried",
        options="int iters, float hc_eps, bool with_phi",
        outputs=["out.grad_x", "out.grad_phi", "out.grad_alpha", "out.grad_bias", "out.grad_mix"],
        plan=_plan,
        reference=reference.pre_backward,
        kernels=kernels_in("uncann.mhc", "pre_backward:mhc_pre_backward"),
    )
)


def pre_gradients(
    *,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    m: Tensor,
    r: Tensor,
    grad_h_in: Tensor | None,
    grad_h_post: Tensor | None,
    grad_h_res: Tensor | None,
    grad_h_pre: Tensor | None = None,
    carried: Tensor | None = None,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    with_phi: bool,
) -> dict[str, Any]:
    """The gradients of x, phi, alpha, bias and pre_mix, by those names. One that is not wanted is None."""
    if torch.is_grad_enabled():  # `create_graph=True`, for which the saved m and r would pass for constants
        m, r = reference.statistics(x, phi, norm_eps)
    grad_h_in = x.new_zeros(collapsed(x).shape) if grad_h_in is None else grad_h_in
    grad_x, grad_phi, grad_alpha, grad_bias, grad_mix = backward_raw.differentiable(
        (x, phi, alpha, bias, pre_mix, m, r, grad_h_in, grad_h_post, grad_h_res, grad_h_pre, carried),
        (iters, hc_eps, with_phi),
    )
    return {
        "x": grad_x,
        "phi": grad_phi if with_phi else None,
        "alpha": grad_alpha,
        "bias": grad_bias,
        "pre_mix": None if pre_mix is None else grad_mix,
    }

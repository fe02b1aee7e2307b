"""The two functions of `cann_ops_transformer.ops`."""

import torch
from torch import Tensor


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
    h_in, h_post, h_res, h_pre, *_ = results
    return (h_in, h_post, h_res, h_pre) if training and pre_mix is not None else (h_in, h_post, h_res)


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """The new streams. `h_res` is `[..., n, n]`, not flat, or on the 950 None."""
    return torch.ops.cann_ops_transformer.mhc_post(x, h_res, h_out, h_post)

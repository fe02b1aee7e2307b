"""Pre and Sinkhorn as separate operators, whose backward passes start from what their forward passes saved.

Only the vendor has these forms. They use the kernels where those compute the same, and plain PyTorch elsewhere.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from uncann.mhc import reference
from uncann.mhc.pre import mhc_pre_sinkhorn_trace
from uncann.mhc.shapes import logit_count

_CPU_CHUNK = 2**20
"""The values of x that the backward pass widens at a time, so that its float32 temporaries stay in the cache."""


def _to_hf32(values: Tensor) -> Tensor:
    """Round float32 to 10 mantissa bits, ties away from zero: add half of the last kept bit, and drop the other 13."""
    rounded = ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)


def pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    hf32: bool,
) -> tuple[Tensor, ...]:
    """h_in, h_post, the residual logits, r, m and h_pre, where `m = phi @ (v * gamma)`. `x` has 16 bits.

    With two entries in `alpha` there are no residual logits, and `h_post` gets `hc_eps` too.
    """
    n, logits = x.shape[-2], len(phi)
    phi = _to_hf32(phi) if hf32 else phi  # x has at most 10 mantissa bits already
    if hf32 and gamma is not None:
        m = reference.statistics(_to_hf32(x * gamma), phi, norm_eps)[0]
        r = reference.statistics(x, phi[:0], norm_eps)[1]
        gates = (m * r * reference.alpha_by_logit(alpha, n) + bias)[..., : 2 * n].sigmoid()
        h_pre, h_post = gates[..., :n] + hc_eps, 2 * gates[..., n:]
        h_in = reference.collapse(x, h_pre)
    else:
        parameters = [phi if gamma is None else phi * gamma.flatten(), alpha, bias]
        if missing := logit_count(n) - logits:
            parameters = [pad(parameters[0], (0, 0, 0, missing)), pad(alpha, (0, 1)), pad(bias, (0, missing))]
        h_in, h_post, _, h_pre, m, r, _, _ = mhc_pre_sinkhorn_trace(
            x, *parameters, iters=1, hc_eps=hc_eps, norm_eps=norm_eps
        )
    if len(alpha) == 2:
        return h_in, h_post + hc_eps, m.new_zeros(1), r[..., 0], m[..., :logits], h_pre
    h_res = m[..., 2 * n :] * r * alpha[2] + bias[2 * n :]
    return h_in, h_post, h_res.unflatten(-1, (n, n)), r[..., 0], m, h_pre


def pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor,
    r: Tensor,
    m: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None,
    hc_eps: float,
    carried: Tensor | None,
) -> tuple[Tensor, ...]:
    """The gradients of x (with `carried` added), phi, alpha, bias and gamma. Tensors have one leading dimension."""
    (tokens, n, hidden), r = x.shape, r[:, None]
    weights = phi if gamma is None else phi * gamma.flatten()
    scales, p, q = reference.alpha_by_logit(alpha, n), h_pre - hc_eps, h_post / 2
    # The first n columns still lack their factor x @ grad_h_in.
    dz = torch.cat([p * (1 - p), 2 * grad_h_post * q * (1 - q), grad_h_res.flatten(1)], 1)
    grad_x, grad_weights = x.new_empty(x.shape), phi.new_zeros(phi.shape)
    step = max(_CPU_CHUNK // (n * hidden), 1) if x.is_cpu else tokens
    for rows in (slice(first, first + step) for first in range(0, tokens, step)):
        v, upstream = x[rows].flatten(1).float(), grad_h_in[rows, None].float()
        dz[rows, :n] *= (upstream @ v.unflatten(1, (n, hidden)).mT)[:, 0]
        w = dz[rows] * scales * r[rows]
        grad_weights.addmm_(w.T, v)
        # grad_x = w @ phi - v * r^2 * dot(w, m) / (n * D) + outer(h_pre, grad_h_in)
        shrink = (w * m[rows] * r[rows]).sum(1, keepdim=True) * r[rows] / (n * hidden)
        grad = (w @ weights).addcmul_(v, -shrink).unflatten(1, (n, hidden)).addcmul_(h_pre[rows, :, None], upstream)
        grad_x[rows] = grad if carried is None else grad.add_(carried[rows])
    by_logit = (dz * m * r).sum(0, dtype=torch.float64)
    grad_alpha = torch.stack([part.sum() for part in by_logit.split([n, n, n * n])]).float()
    grad_bias = dz.sum(0, dtype=torch.float64).float()
    if gamma is None:
        return grad_x, grad_weights, grad_alpha, grad_bias, phi.new_zeros(n, hidden)
    return grad_x, grad_weights * gamma.flatten(), grad_alpha, grad_bias, (grad_weights * phi).sum(0).reshape(n, hidden)


def sinkhorn_steps(logits: Tensor, iters: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each step's matrix and divisors, stacked. Step 0 is the softmax without `eps`, and ones."""
    _, *steps = reference.sinkhorn_trace(logits, iters, eps)
    matrices = [logits.softmax(-1), *(matrix for matrix, _, _ in steps)]
    divisors = [logits.new_ones(logits.shape[:-1]), *(sums.squeeze(dim) for _, sums, dim in steps)]
    return torch.stack(matrices), torch.stack(divisors)


def sinkhorn_backward(grad: Tensor, matrices: Tensor, divisors: Tensor) -> Tensor:
    """The gradient of the logits, from the results of `sinkhorn_steps`."""
    for k in range(len(matrices) - 1, 0, -1):
        dim = -2 if k % 2 else -1
        grad = (grad - (grad * matrices[k]).sum(dim, keepdim=True)) / divisors[k].unsqueeze(dim)
    return matrices[0] * (grad - (grad * matrices[0]).sum(-1, keepdim=True))

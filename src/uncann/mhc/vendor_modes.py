"""Pre and Sinkhorn as separate operators, whose backward passes start from what their forward passes saved.

Only the vendor has these forms. They use the kernels where those compute the same, and plain PyTorch elsewhere.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from uncann.mhc import reference
from uncann.mhc.pre import training_raw
from uncann.mhc.shapes import logit_count
from uncann.runtime.staging import allocator

_CPU_CHUNK = 2**20
"""The values of x that the backward pass widens at a time, so that its float32 temporaries stay in the cache."""


def _to_hf32(values: Tensor) -> Tensor:
    """Round float32 to 10 mantissa bits, ties away from zero: add half of the last kept bit, and drop the other 13."""
    rounded = ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)


@functools.lru_cache(1024)
def _allocators(gates: torch.Size, device: torch.device) -> list[Callable[[], Tensor]]:
    """The allocators of h_pre, m and r. They cost less than `new_empty`, which shows in a call on one token."""
    *leading, n = gates
    return [allocator((*leading, width), torch.float32, device) for width in (n, logit_count(n), 1)]


def pre(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    norm_eps: float,
    hc_eps: float,
    hf32: bool,
    out: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """Fill h_in, h_post, the residual logits, r, m and h_pre, from x (which has 16 bits), phi, alpha, bias and gamma.

    `m = phi @ (v * gamma)`. The outputs are contiguous, and the last three may be None. With two entries in `alpha`
    there are no residual logits, and `h_post` gets `hc_eps` too.
    """
    (x, phi, alpha, bias, gamma), (h_in, h_post, h_res, inv_rms, h_mix, h_pre) = inputs, out
    *leading, n = h_post.shape
    new_h_pre, new_m, new_r = _allocators(h_post.shape, h_post.device)
    h_pre = new_h_pre() if h_pre is None else h_pre
    m = new_m() if h_mix is None or h_res is None else h_mix
    r = new_r() if inv_rms is None else inv_rms.unsqueeze(-1)
    phi = _to_hf32(phi) if hf32 else phi  # x has at most 10 mantissa bits already
    if h_res is None:
        phi, alpha, bias = pad(phi, (0, 0, 0, n * n)), pad(alpha, (0, 1)), pad(bias, (0, n * n))
    if hf32 and gamma is not None:
        m.copy_(reference.statistics(_to_hf32(x * gamma), phi, norm_eps)[0])
        r.copy_(reference.statistics(x, phi[:0], norm_eps)[1])
        gates = (m * r * reference.alpha_by_logit(alpha, n) + bias)[..., : 2 * n].sigmoid()
        torch.add(gates[..., :n], hc_eps, out=h_pre)
        torch.mul(gates[..., n:], 2, out=h_post)
        h_in.copy_(reference.collapse(x, h_pre))
    else:
        weights = phi if gamma is None else phi * gamma.flatten()
        unused = h_post.new_empty((*leading, n, n)) if h_res is None else h_res  # for one iteration's matrices
        training_raw.fill((x, weights, alpha, bias, None), (1, hc_eps, norm_eps), (h_in, h_post, unused, h_pre, m, r))
    if h_res is not None:
        logits = torch.mul(m.narrow(-1, 2 * n, n * n), r, out=h_res.flatten(-2))  # indexing costs more than `narrow`
        logits.mul_(alpha.select(0, 2)).add_(bias.narrow(0, 2 * n, n * n))
        return
    h_post.add_(hc_eps)
    if h_mix is not None:
        h_mix.copy_(m[..., : 2 * n])


def pre_backward(
    parameters: tuple[Tensor, Tensor, Tensor | None],
    by_token: Sequence[Tensor],
    carried: Tensor | None,
    hc_eps: float,
    hf32: bool,
    out: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
) -> None:
    """Fill the gradients of x (with `carried` added), phi, alpha, bias, and gamma if there is one.

    `parameters` are phi, alpha and gamma. `by_token` are x, the gradients of h_in, h_post and the logits, r, m, h_pre
    and h_post, with one leading dimension. `hf32` rounds the operands of the two products that undo the projection.
    """
    (phi, alpha, gamma), (grad_x, grad_phi, grad_alpha, grad_bias, grad_gamma) = parameters, out
    x, grad_h_in, grad_h_post, grad_h_res, r, m, h_pre, h_post = by_token
    (tokens, n, hidden), r = x.shape, r[:, None]
    phi = _to_hf32(phi) if hf32 else phi
    weights = phi if gamma is None else phi * gamma.flatten()
    scales, p, q = reference.alpha_by_logit(alpha, n), h_pre - hc_eps, h_post / 2
    # The first n columns still lack their factor x @ grad_h_in.
    dz = torch.cat([p * (1 - p), 2 * grad_h_post * q * (1 - q), grad_h_res.flatten(1)], 1)
    grad_weights = grad_phi.zero_() if gamma is None else phi.new_zeros(phi.shape)
    if hf32 and gamma is not None:
        grad_phi.zero_()
    step = max(_CPU_CHUNK // (n * hidden), 1) if x.is_cpu else tokens
    for rows in (slice(first, first + step) for first in range(0, tokens, step)):
        v, upstream = x[rows].flatten(1).float(), grad_h_in[rows, None].float()
        dz[rows, :n] *= (upstream @ v.unflatten(1, (n, hidden)).mT)[:, 0]
        w = dz[rows] * scales * r[rows]
        # grad_x = w @ phi - v * r^2 * dot(w, m) / (n * D) + outer(h_pre, grad_h_in)
        shrink = (w * m[rows] * r[rows]).sum(1, keepdim=True) * r[rows] / (n * hidden)
        w = _to_hf32(w) if hf32 else w
        grad_weights.addmm_(w.T, v)
        if hf32 and gamma is not None:  # a rounded product, from which gamma cannot be factored out
            grad_phi.addmm_(w.T, _to_hf32(v * gamma.flatten()))
        grad = (w @ weights).addcmul_(v, -shrink).unflatten(1, (n, hidden)).addcmul_(h_pre[rows, :, None], upstream)
        grad_x[rows] = grad if carried is None else grad.add_(carried[rows])
    by_logit = (dz * m * r).sum(0, dtype=torch.float64)
    grad_alpha.copy_(torch.stack([part.sum() for part in by_logit.split([n, n, n * n])]))
    grad_bias.copy_(dz.sum(0, dtype=torch.float64))
    if gamma is not None and grad_gamma is not None:
        torch.sum(grad_weights * phi, 0, out=grad_gamma.view(-1))
        if not hf32:
            torch.mul(grad_weights, gamma.flatten(), out=grad_phi)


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

"""Pre with `n!` residual logits, one for each permutation of the streams, where the core's has `n^2`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from uncann.mhc import vendor_modes
from uncann.mhc.shapes import logit_count


def pre(inputs: Sequence[Any], norm_eps: float, hc_eps: float, out: Sequence[Any]) -> None:
    """Like `vendor_modes.pre`, which gives the gates from the first rows of `phi`."""
    (x, phi, alpha, bias, gamma), (h_in, h_post, h_res, inv_rms, h_mix, h_pre) = inputs, out
    *leading, n = h_post.shape
    r, first = h_post.new_empty(leading) if inv_rms is None else inv_rms, logit_count(n)
    gates = (h_in, h_post, h_post.new_empty(*leading, n, n), r, None, h_pre)
    vendor_modes.pre((x, phi[:first], alpha, bias[:first], gamma), norm_eps, hc_eps, False, gates)
    m = torch.matmul((x.float() if gamma is None else x * gamma).flatten(-2), phi.T, out=h_mix)
    torch.mul(m[..., 2 * n :], r[..., None], out=h_res).mul_(alpha[2]).add_(bias[2 * n :])


def pre_backward(
    parameters: Sequence[Any], by_token: Sequence[Tensor], carried: Tensor | None, hc_eps: float, out: Sequence[Any]
) -> None:
    """Like `vendor_modes.pre_backward`, in two passes, since gradients add up over the logits.

    The first has the rows of `phi` that the core has. The second has the rest, as residual logits among zeros.
    """
    (phi, alpha, gamma), (grad_x, grad_phi, grad_alpha, grad_bias, grad_gamma) = parameters, out
    x, grad_h_in, grad_h_post, grad_h_res, r, m, h_pre, h_post = by_token
    n = x.shape[-2]
    first = logit_count(n)
    rest = slice(2 * n, 2 * n + len(phi) - first)
    around = (rest.start, first - rest.stop)

    partial = torch.empty_like(grad_x, dtype=torch.float32)
    tokens = (x, grad_h_in, grad_h_post, grad_h_res[:, : n * n], r, m[:, :first], h_pre, h_post)
    found = (partial, grad_phi[:first], grad_alpha, grad_bias[:first], grad_gamma)
    vendor_modes.pre_backward((phi[:first], alpha, gamma), tokens, carried, hc_eps, False, found)

    upstream = (torch.zeros_like(grad_h_in), torch.zeros_like(grad_h_post), pad(grad_h_res[:, n * n :], (0, around[1])))
    tokens = (x, *upstream, r, pad(m[:, first:], around), h_pre, h_post)
    more: Any = (grad_x, *(t if t is None else torch.empty_like(t) for t in found[1:]))
    weights = pad(phi[first:], (0, 0, *around))
    vendor_modes.pre_backward((weights, alpha, gamma), tokens, partial, hc_eps, False, more)
    grad_phi[first:], grad_bias[first:] = more[1][rest], more[3][rest]
    grad_alpha += more[2]
    if grad_gamma is not None:
        grad_gamma += more[4]

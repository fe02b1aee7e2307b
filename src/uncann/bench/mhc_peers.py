"""mHC as a user would write it without uncann.

Sums over streams are written in the way that is fastest for eager and for Inductor.
"""

import torch
from torch import Tensor

_ITERS, _EPS = 20, 1e-6


def _weigh(weights: Tensor, x: Tensor) -> Tensor:
    """`weights @ x`, in float32."""
    if not torch.compiler.is_compiling():
        return weights @ x.float()
    first, *others = (weights[..., i, None] * x[..., None, i, :] for i in range(x.shape[-2]))
    return sum(others, first)


def sinkhorn(logits: Tensor) -> Tensor:
    matrix = logits.softmax(-1) + _EPS
    for step in range(1, 2 * _ITERS):
        matrix = matrix / (matrix.sum(-2 if step % 2 else -1, keepdim=True) + _EPS)
    return matrix


def pre_sinkhorn(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, wide = x.shape[-2], x.float()
    v = wide.flatten(-2)
    r = torch.rsqrt(torch.linalg.vector_norm(v, dim=-1, keepdim=True).square() / v.shape[-1] + _EPS)
    z = (v @ phi.T) * r
    h_pre = torch.sigmoid(z[..., :n] * alpha[0] + bias[:n]) + _EPS
    h_post = 2 * torch.sigmoid(z[..., n : 2 * n] * alpha[1] + bias[n : 2 * n])
    h_res = sinkhorn((z[..., 2 * n :] * alpha[2] + bias[2 * n :]).unflatten(-1, (n, n)))
    return _weigh(h_pre[..., None, :], wide).squeeze(-2).to(x.dtype), h_post, h_res


def post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor]:
    return (torch.addcmul(_weigh(h_res.mT, x), h_post[..., None], h_out[..., None, :].float()).to(x.dtype),)

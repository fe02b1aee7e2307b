"""The mHC operators in plain PyTorch: the definition that every kernel is tested against.

Arithmetic is float32, except that long dot products are summed in float64 and rounded once, so that neither autocast,
TF32 nor the size of the batch can change them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.mx import reference as mx


def _contract(equation: str, a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum(equation, a.double(), b.double()).float()


def sinkhorn_trace(logits: Tensor, iters: int, eps: float) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yield for each step k the matrix N[k], its divisors S[k], and the dimension that they sum over."""
    e = (logits - logits.amax(-1, keepdim=True)).exp()
    sums = e.sum(-1, keepdim=True)
    matrix = e / sums + eps
    yield matrix, sums + eps, -1
    for k in range(1, 2 * iters):
        dim = -2 if k % 2 else -1
        sums = matrix.sum(dim, keepdim=True) + eps
        matrix = matrix / sums
        yield matrix, sums, dim


def sinkhorn(logits: Tensor, iters: int, eps: float) -> tuple[Tensor]:
    return (deque(sinkhorn_trace(logits.float(), iters, eps), maxlen=1)[0][0],)


def sinkhorn_backward(logits: Tensor, grad: Tensor, iters: int, eps: float) -> tuple[Tensor]:
    for matrix, sums, dim in reversed(list(sinkhorn_trace(logits.float(), iters, eps))[1:]):
        grad = (grad - (grad * matrix).sum(dim, keepdim=True)) / sums
    p = logits.float().softmax(-1)
    return ((p * (grad - (grad * p).sum(-1, keepdim=True))).to(logits.dtype),)


def statistics(x: Tensor, phi: Tensor, norm_eps: float) -> tuple[Tensor, Tensor]:
    """m, the projection of the raw streams, and r, their inverse RMS."""
    v = x.flatten(-2).float()
    mean = _contract("...k,...k->...", v, v)[..., None] / max(v.shape[-1], 1)
    return _contract("...k,mk->...m", v, phi), 1 / (mean + norm_eps).sqrt()


def alpha_by_logit(alpha: Tensor, n: int) -> Tensor:
    """Repeat the entries of alpha, so that each logit has its own."""
    return torch.cat([a.expand(count) for a, count in zip(alpha.float(), (n, n, n * n), strict=False)])


def collapse(x: Tensor, mix: Tensor) -> Tensor:
    first, *others = (mix[..., None] * x.float()).unbind(-2)
    return sum(others, first).to(x.dtype)


def pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    wanted: Sequence[str],
) -> list[Tensor]:
    """The `wanted` outputs of pre + Sinkhorn, or of the head."""
    n = x.shape[-2]
    m, r = statistics(x, phi, norm_eps)
    z = m * r * alpha_by_logit(alpha, n) + bias.float()
    h_pre = z[..., :n].sigmoid() + hc_eps
    out = {
        "h_in": collapse(x, h_pre if pre_mix is None else pre_mix),
        "h_pre": h_pre,
        "hc_before_norm": m,
        "inv_rms": r,
    }
    if "h_res" in wanted:
        logits = z[..., 2 * n :].unflatten(-1, (n, n))
        out |= {"h_post": 2 * z[..., n : 2 * n].sigmoid(), "h_res": sinkhorn(logits, iters, hc_eps)[0]}
    if "norm_out" in wanted:
        steps = list(sinkhorn_trace(logits, iters, hc_eps))
        out["norm_out"] = torch.stack([matrix for matrix, _, _ in steps])
        out["sum_out"] = torch.stack([sums.squeeze(dim) for _, sums, dim in steps])
    return [out[name] for name in wanted]


def pre_backward(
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
) -> tuple[Tensor, ...]:
    """The gradients of x (with `carried` added), phi, alpha, bias, and whichever weights collapsed the streams."""
    n, v, scales = x.shape[-2], x.flatten(-2).float(), alpha_by_logit(alpha, x.shape[-2])
    z = m * r * scales + bias.float()
    slope = z.sigmoid() * (-z).sigmoid()
    grad_mix = _contract("...id,...d->...i", x, grad_h_in)
    grad_gate = grad_mix if pre_mix is None else torch.zeros_like(grad_mix)
    parts = [(grad_gate if grad_h_pre is None else grad_gate + grad_h_pre) * slope[..., :n]]
    if len(alpha) > 1:
        logits = z[..., 2 * n :].unflatten(-1, (n, n))
        grad_h_res = torch.zeros_like(logits) if grad_h_res is None else grad_h_res
        parts.append(2 * (0 if grad_h_post is None else grad_h_post) * slope[..., n : 2 * n])
        parts.append(sinkhorn_backward(logits, grad_h_res, iters, hc_eps)[0].flatten(-2))
    dz = torch.cat(parts, -1)

    w = dz * scales * r
    grad_v = _contract("...m,mk->...k", w, phi) - v * ((w * m * r).sum(-1, keepdim=True) * r / max(v.shape[-1], 1))
    mix = z[..., :n].sigmoid() + hc_eps if pre_mix is None else pre_mix
    grad_x = grad_v.reshape(x.shape) + mix[..., None] * grad_h_in.float()[..., None, :]
    grad_phi = _contract("...m,...k->mk", w, v) if with_phi else phi[:0]
    by_logit = _contract("...m,...m->m", dz, m * r)
    grad_alpha = torch.stack([part.sum() for part in by_logit.split([part.shape[-1] for part in parts])])
    grads = (
        grad_x if carried is None else grad_x + carried.float(),
        grad_phi,
        grad_alpha,
        dz.double().sum_to_size(bias.shape),
    )
    return *(grad.to(tensor.dtype) for grad, tensor in zip(grads, (x, phi, alpha, bias), strict=True)), grad_mix


def post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> tuple[Tensor]:
    out = h_post[..., None] * h_out.float()[..., None, :]
    if h_res is None:
        return ((out + x.float()).to(x.dtype),)
    for i in range(x.shape[-2]):
        out = out + h_res[..., i, :, None] * x[..., i, None, :].float()
    return (out.to(x.dtype),)


def post_backward(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    grad_x = grad if h_res is None else _contract("...ij,...jd->...id", h_res, grad).to(x.dtype)
    grad_h_out = _contract("...j,...jd->...d", h_post, grad).to(h_out.dtype)
    return grad_x, _contract("...id,...jd->...ij", x, grad), grad_h_out, _contract("...jd,...d->...j", grad, h_out)


def step(
    x: Tensor,
    h_res: Tensor | None,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    eps: float,
    *quantizer: Any,
) -> dict[str, Tensor]:
    """The results of post, pre and the norm, by name. `quantizer` is fmt, scale_rule and rounding, or nothing."""
    (streams,) = post(x, h_res, h_out, h_post)
    wanted = ("h_in", "h_post", "h_res", "hc_before_norm", "inv_rms")
    out = dict(zip(wanted, pre(streams, phi, alpha, bias, None, iters, hc_eps, norm_eps, wanted), strict=True))
    if quantizer:
        out["y.codes"], out["y.scales"], out["rstd"] = mx.rms_norm_mx_quant(out["h_in"], gamma, None, eps, *quantizer)
    else:
        out["y"], out["rstd"] = mx.rms_norm(out["h_in"], gamma, eps)
    return out | {"streams": streams}

"""The vendor's formulas in float64, for autograd to differentiate. It shares no code with the reference."""

import torch

from uncann.bench import inputs


def wide(*tensors):
    return [None if t is None else t.detach().double().requires_grad_() for t in tensors]


def leaves_of(*tensors):
    return [None if t is None else t.detach().requires_grad_() for t in tensors]


def sinkhorn_steps(z, iters=20, eps=1e-6):
    """Every S[k], and every N[k]."""
    sums, norms = [(z - z.amax(-1, keepdim=True)).exp().sum(-1) + eps], [z.softmax(-1) + eps]
    for k in range(1, 2 * iters):
        sums.append(norms[-1].sum(-2 if k % 2 else -1) + eps)
        norms.append(norms[-1] / sums[-1].unsqueeze(-2 if k % 2 else -1))
    return sums, norms


def sinkhorn(z, iters=20, eps=1e-6):
    return sinkhorn_steps(z, iters, eps)[1][-1]


def trace(x, phi, alpha, bias, pre_mix=None, *, iters=20, hc_eps=1e-6, norm_eps=1e-6):
    """The vendor's eight outputs, or with the head's parameters, the first."""
    n, v = x.shape[-2], x.flatten(-2)
    m, r = v @ phi.T, (v.square().mean(-1, keepdim=True) + norm_eps) ** -0.5
    z = m * r * alpha[([0] * n + [1] * n + [2] * n * n)[: len(phi)]] + bias
    h_pre = z[..., :n].sigmoid() + hc_eps
    h_in = torch.einsum("...i,...id->...d", h_pre if pre_mix is None else pre_mix, x)
    if len(alpha) == 1:
        return (h_in,)
    sums, norms = sinkhorn_steps(z[..., 2 * n :].unflatten(-1, (n, n)), iters, hc_eps)
    return h_in, 2 * z[..., n : 2 * n].sigmoid(), norms[-1], h_pre, m, r, torch.stack(sums), torch.stack(norms)


def post(x, h_res, h_out, h_post):
    return (x if h_res is None else h_res.mT @ x) + h_post[..., None] * h_out[..., None, :]


def pre_operands(leading, n, width, dtype=torch.bfloat16, **kind):
    return inputs.normal(*leading, n, width, dtype=dtype), *inputs.mhc_parameters(n, width, **kind)


def step_operands(leading, n, width, dtype=torch.bfloat16):
    mixing = inputs.post_operands(leading, n, width, dtype)
    return *mixing, *inputs.mhc_parameters(n, width), inputs.norm_weight(width, dtype)


def upstream_for(results):
    return [inputs.normal(*t.shape, dtype=t.dtype, seed=20 + index) for index, t in enumerate(results)]


def gradients(results, tensors, upstream=None):
    upstream = [g.to(t.dtype) for g, t in zip(upstream or upstream_for(results), results, strict=True)]
    return torch.autograd.grad(results, [t for t in tensors if t is not None], upstream)

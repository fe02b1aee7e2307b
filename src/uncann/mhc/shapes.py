"""The checks on mHC's arguments, and the shapes that follow from them."""

from typing import Any

import torch
from torch import Tensor

from uncann.runtime.checks import FLOATS, check_count, check_number, check_tensor
from uncann.runtime.definition import Spec

MAX_STREAMS = 8
MAX_ITERS = 10_000
"""A backward pass keeps every step of a few tokens: at this many, 92 MB a thread for eight streams."""

FLOAT32 = (torch.float32,)


def check_streams(name: str, x: Any) -> None:
    check_tensor(name, x, FLOATS)
    if x.ndim < 2 or not 1 <= x.shape[-2] <= MAX_STREAMS:
        expected = f"[..., streams, hidden], with 1 to {MAX_STREAMS} streams"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(x.shape)}")


def check_like(name: str, tensor: Any, spec: Spec, x: Tensor, *, optional: bool = False) -> None:
    if tensor is not None or not optional:
        check_tensor(name, tensor, (spec.dtype,), spec.shape, x.device)


def per_token(x: Tensor, *shape: int) -> Spec:
    """Float32 coefficients of this shape for each token of `x`."""
    return Spec((*x.shape[:-2], *shape), torch.float32)


def collapsed(x: Tensor) -> Spec:
    return Spec((*x.shape[:-2], x.shape[-1]), x.dtype)


def like(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, tensor.dtype)


def logit_count(n: int, *, head: bool = False) -> int:
    return n if head else n * n + 2 * n


def check_parameters(x: Tensor, phi: Any, alpha: Any, bias: Any, *, head: bool = False) -> None:
    check_streams("x", x)
    logits = logit_count(x.shape[-2], head=head)
    check_tensor("phi", phi, FLOATS, (logits, x.shape[-2] * x.shape[-1]), x.device)
    check_tensor("alpha", alpha, FLOATS, (1 if head else 3,), x.device)
    check_tensor("bias", bias, FLOATS, (logits,), x.device)


def check_options(iters: Any, **epsilons: Any) -> None:
    check_count("iters", iters, MAX_ITERS)
    for name, value in epsilons.items():
        check_number(name, value)


def check_post(x: Tensor, h_res: Any, h_out: Any, h_post: Any) -> None:
    check_streams("x", x)
    n = x.shape[-2]
    check_like("h_res", h_res, per_token(x, n, n), x, optional=True)
    check_tensor("h_out", h_out, FLOATS, collapsed(x).shape, x.device)
    check_like("h_post", h_post, per_token(x, n), x)


def needs_gradient(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False

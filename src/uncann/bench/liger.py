"""Liger's Triton kernels as a peer on the GPU, for the operators that it has."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def rival(operator: str, tensors: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]] | None:
    """A forward pass on `tensors`, with the first few of our results. Raises ImportError without Liger."""
    from liger_kernel.transformers import functional as liger

    def in_its_layout(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        return phi.T.to(x.dtype).contiguous(), bias, *alpha.unbind()

    def pre(x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        h_pre, h_post, h_res = liger.liger_mhc_coeffs(x, *parameters, pre_eps=1e-6)
        return liger.liger_mhc_pre(x, h_pre).to(x.dtype), h_post, h_res

    def post(x: Tensor, transposed: Tensor, h_out: Tensor, h_post: Tensor) -> Sequence[Tensor]:
        return (liger.liger_mhc_post_res(x, h_out, h_post, transposed).to(x.dtype),)

    def training(x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        h_in, h_post, h_res = pre(x, *in_its_layout(x, *parameters))
        return post(x, h_res.mT.contiguous(), h_in, h_post)

    if operator == "mhc_pre_sinkhorn":
        parameters = in_its_layout(*tensors)
        return lambda x, *_: pre(x, *parameters)
    if operator == "mhc_post":
        transposed = tensors[1].mT.contiguous()
        return lambda x, _, *rest: post(x, transposed, *rest)
    others: dict[str, Any] = {
        "mhc_training": training,
        "rms_norm": lambda x, gamma: (liger.liger_rms_norm(x, gamma, 1e-6),),
        "add_rms_norm": lambda x, residual, gamma: liger.liger_fused_add_rms_norm(x, residual, gamma, 1e-6),
    }
    return others.get(operator)

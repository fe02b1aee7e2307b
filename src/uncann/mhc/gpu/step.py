"""`mhc_step` in Triton: the separate operators' kernels, one after another, behind one call's checks."""

from typing import Any

import torch
from torch import Tensor

from uncann.mhc.gpu.post import launch_post
from uncann.mhc.gpu.pre import launch_pre
from uncann.mhc.step_forms import OUTPUT_NEEDS, step_forms
from uncann.mx.gpu.norm import launch_norm
from uncann.runtime.definition import Run
from uncann.runtime.gpu.launch import prepared
from uncann.runtime.staging import contiguous, dense, rows, streams


def _launch(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor, *rest: Any) -> None:
    phi, alpha, bias, gamma, mixed, y, codes, scales, next_post, next_res, m, r, h_in, rstd = rest[:14]
    iters, hc_eps, norm_eps, *norm_options = rest[14:]
    if h_in is None:
        h_in, rstd = x.new_empty(h_out.shape), x.new_empty((*x.shape[:-2], 1), dtype=torch.float32)
    launch_post(x, h_res, h_out, h_post, mixed)
    launch_pre(
        mixed, phi, alpha, bias, None, h_in, next_post, next_res, None, m, r, None, None, iters, hc_eps, norm_eps
    )
    launch_norm(h_in, None, gamma, None, y, None, codes, scales, rstd, *norm_options)


def _prepare(inputs: tuple[Any, ...], outputs: tuple[Tensor | None, ...], options: tuple[Any, ...]) -> Run:
    kinds = [streams, dense, rows, dense, rows, contiguous, contiguous, rows, *OUTPUT_NEEDS]
    needs = [need(tensor) for need, tensor in zip(kinds, inputs + outputs, strict=True)]
    return prepared(_launch, needs[:8], needs[8:], *options)


mhc_step, mhc_step_training, mhc_step_mx_quant = step_forms(_prepare)

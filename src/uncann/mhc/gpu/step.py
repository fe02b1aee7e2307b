"""`mhc_step` in Triton: the separate operators' kernels, one after another, behind one call's checks."""

from typing import Any

import torch
from torch import Tensor

from uncann.mhc.gpu.post import launch_post
from uncann.mhc.gpu.pre import launch_pre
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
    kinds = [streams, dense, rows, dense, rows, contiguous, contiguous, rows]
    kinds += [streams, rows, rows, rows, dense, dense, dense, dense, rows, rows]
    needs = [need(tensor) for need, tensor in zip(kinds, inputs + outputs, strict=True)]
    return prepared(_launch, needs[:8], needs[8:], *options)


def mhc_step(*args: Any) -> Run:
    mixed, y, h_post, h_res = args[8:12]
    return _prepare(args[:8], (mixed, y, None, None, h_post, h_res, None, None, None, None), args[12:])


def mhc_step_training(*args: Any) -> Run:
    mixed, y, *rest = args[8:16]
    return _prepare(args[:8], (mixed, y, None, None, *rest), args[16:])


def mhc_step_mx_quant(*args: Any) -> Run:
    mixed, codes, scales, h_post, h_res = args[8:13]
    return _prepare(args[:8], (mixed, None, codes, scales, h_post, h_res, None, None, None, None), args[13:])

"""`mhc_step` in Triton: pre's sweep, with post before each projection and the norm after each collapse.

The new streams are written once, and read back only from the L2 cache. Each phase is the separate operator's own device
function, so the bytes are theirs.
"""

from torch import Tensor

from uncann.mhc.gpu.coefficients import add_coefficients
from uncann.mhc.gpu.pre import SWEEPS
from uncann.mhc.gpu.sweep import HELD, Norm, Post, add_sweep
from uncann.mhc.step_forms import step_forms
from uncann.mx.gpu.norm import add_norm
from uncann.runtime.definition import Run
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.staging import contiguous, dense, rows, streams

_SETTINGS = Settings("mhc_step", *SWEEPS, SWEEPS[0]._replace(post_stages=3))


def _prepare(
    *,
    x: Tensor,
    h_res: Tensor | None,
    h_out: Tensor,
    h_post: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor,
    mixed: Tensor,
    y: Tensor | None = None,
    codes: Tensor | None = None,
    scales: Tensor | None = None,
    next_post: Tensor,
    next_res: Tensor,
    m: Tensor | None = None,
    r: Tensor | None = None,
    h_in: Tensor | None = None,
    rstd: Tensor | None = None,
    iters: int,
    hc_eps: float,
    norm_eps: float,
    eps: float,
    **quantizer: str,
) -> Run:
    schedule = Schedule(x)
    x, h_res, h_out, h_post = schedule.reads(streams(x), dense(h_res), rows(h_out), dense(h_post))
    phi, alpha, bias, gamma = schedule.reads(rows(phi), contiguous(alpha), contiguous(bias), rows(gamma))
    mixed, y, codes, scales = schedule.writes(streams(mixed), rows(y), rows(codes), rows(scales))
    next_post, next_res, m, r = schedule.writes(dense(next_post), dense(next_res), dense(m), dense(r))
    h_in, rstd = schedule.writes(rows(h_in), rows(rstd))
    tokens, width = x.shape[:-2].numel(), x.shape[-1]
    sweep = schedule.choose(_SETTINGS, tokens, width, x.dtype, len(phi), quantizer.get("fmt", "unquantised"))
    norm = Norm()  # a row that the registers cannot hold is normalised by a launch of its own
    if width <= HELD * 32 * sweep.warps:
        norm = Norm(gamma=gamma, y=y, codes=codes, scales=scales, rstd=rstd, eps=eps, quantizer=quantizer)
    elif h_in is None:
        h_in, rstd = schedule.scratch(tokens, width, dtype=x.dtype), schedule.scratch(tokens, 1)
    m, r = add_sweep(
        schedule,
        sweep,
        post=Post(x=x, h_res=h_res, h_out=h_out, h_post=h_post),
        x=mixed,
        phi=phi,
        alpha=alpha,
        bias=bias,
        h_in=h_in,
        m=m,
        r=r,
        norm=norm,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
    )
    if norm.gamma is None:
        add_norm(
            schedule, x=h_in, gamma=gamma, y=y, codes=codes, scales=scales, rstd=rstd, eps=eps, quantizer=quantizer
        )
    add_coefficients(
        schedule, m=m, r=r, alpha=alpha, bias=bias, h_post=next_post, h_res=next_res, iters=iters, hc_eps=hc_eps
    )
    return schedule.finish()


mhc_step, mhc_step_training, mhc_step_mx_quant = step_forms(_prepare)

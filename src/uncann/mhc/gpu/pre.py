"""Pre + Sinkhorn in Triton, in all its forms: phi's pieces, one sweep of the streams, and the coefficients."""

from torch import Tensor

from uncann.mhc.gpu.coefficients import add_coefficients
from uncann.mhc.gpu.sweep import Sweep, add_sweep
from uncann.mhc.pre_forms import pre_forms
from uncann.runtime.definition import Run
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.settings import Settings
from uncann.runtime.staging import contiguous, dense, rows, streams

# An H100's L2 cache is two halves, and a line that both read takes room in each. So some candidates keep less in it.
SWEEPS = (
    Sweep(band=128, resident=2, stages=4, lag=64),
    Sweep(band=128, resident=1, stages=6, lag=32),  # half as much in the cache, but a program's phases do not overlap
    Sweep(band=64, resident=3, stages=4, lag=96),  # a quarter less in the cache, for twice the reads of phi
    Sweep(band=128, resident=2, stages=4, lag=0),
)
_SETTINGS = Settings("mhc_pre", *SWEEPS)


def _prepare(
    *,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    h_in: Tensor,
    h_post: Tensor | None = None,
    h_res: Tensor | None = None,
    h_pre: Tensor | None = None,
    m: Tensor | None = None,
    r: Tensor | None = None,
    step_sums: Tensor | None = None,
    step_norms: Tensor | None = None,
    iters: int = 1,
    hc_eps: float,
    norm_eps: float,
) -> Run:
    schedule = Schedule(x)
    x, phi, alpha, bias, pre_mix = schedule.reads(
        streams(x), rows(phi), contiguous(alpha), contiguous(bias), dense(pre_mix)
    )
    h_in, h_post, h_res, h_pre = schedule.writes(rows(h_in), dense(h_post), dense(h_res), dense(h_pre))
    m, r, step_sums, step_norms = schedule.writes(dense(m), dense(r), dense(step_sums), dense(step_norms))
    m, r = add_sweep(
        schedule,
        schedule.choose(_SETTINGS, x.shape[:-2].numel(), x.shape[-1], x.dtype, len(phi)),
        x=x,
        phi=phi,
        alpha=alpha,
        bias=bias,
        pre_mix=pre_mix,
        h_in=h_in,
        h_pre=h_pre,
        m=m,
        r=r,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
    )
    if h_post is not None and h_res is not None:  # the head has neither
        add_coefficients(
            schedule,
            m=m,
            r=r,
            alpha=alpha,
            bias=bias,
            h_post=h_post,
            h_res=h_res,
            step_sums=step_sums,
            step_norms=step_norms,
            iters=iters,
            hc_eps=hc_eps,
        )
    return schedule.finish()


(
    mhc_pre_sinkhorn,
    mhc_pre_sinkhorn_mixed,
    mhc_pre_sinkhorn_training,
    mhc_pre_sinkhorn_trace,
    mhc_head,
    mhc_head_training,
) = pre_forms(_prepare)

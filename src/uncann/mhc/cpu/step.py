"""`mhc_step` on the CPU: post, pre and the norm on one group of tokens after another, while it is in the cache.

The three are the separate operators' own code, so the bytes are theirs.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from uncann.mhc.cpu import pre
from uncann.mhc.cpu.operands import MAX_LOGITS, Streams, as_streams, at_token, or_absent, staged_by_name, stream_count
from uncann.mhc.cpu.planes import plane
from uncann.mhc.cpu.post import post_tokens
from uncann.mhc.cpu.pre import Coefficients, Parameters, PreSettings, collapse, find_coefficients
from uncann.mhc.step_forms import step_forms
from uncann.mx.cpu.codec import Codec, make_codec
from uncann.mx.cpu.norm import norm_rows
from uncann.runtime.cpu.arrays import vectors
from uncann.runtime.cpu.blocks import Weights
from uncann.runtime.cpu.job import Absent, Scratch
from uncann.runtime.cpu.kernel import Kernel
from uncann.runtime.cpu.pointer import Ptr, cached, fetching, present, retype, seek, stack
from uncann.runtime.definition import Run
from uncann.runtime.staging import dense, rows, streams

_post, _norm = post_tokens.body, norm_rows.body
_AHEAD = 512  # elements


@Kernel
def _step(
    start: int,
    stop: int,
    x: Streams,
    h_res: Ptr,
    h_out: Ptr,
    h_post: Ptr,
    weights: Parameters,
    gamma: Weights,
    mixed: Streams,
    y: Ptr | None,
    codes: Ptr | None,
    scales: Ptr | None,
    out: Coefficients,
    h_in: Ptr,
    rstd: Ptr,
    scratch: Ptr,
    n: int,
    s: PreSettings,
    inverse_width: float,
    eps: float,
    codec: Codec | None,
) -> None:
    """Take groups of tokens through post, pre and the norm, into either `y`, or `codes` and `scales` by `codec`.

    Only training has `h_in` and `rstd`. Otherwise the collapsed row goes to `scratch`.
    """
    z = vectors(plane(0.0), MAX_LOGITS)
    h_in = cached(h_in) if present(h_in) else retype(scratch, h_in)
    rstd = rstd if present(rstd) else stack("float32", 1)
    mixed, scalars = Streams(fetching(cached(mixed.first), 0, _AHEAD), mixed.step), (s.width, inverse_width, eps)
    for first in range(start * s.group, stop * s.group, s.group):
        count = min(s.group, s.tokens - first)
        _post(first, first + count, x, h_res, h_out, h_post, mixed, n, s.width)
        find_coefficients(z, mixed, first, count, n, weights, out, scratch, s)
        for token in range(first, first + count):
            collapse(s.width, at_token(mixed, token, 0), n, z, token - first, seek(h_in, token, 0))
            _norm(token, token + 1, h_in, None, gamma, None, y, None, codes, scales, rstd, *scalars, codec)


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
    **quantizer: Any,
) -> Run:
    n, width, settings = x.shape[-2], x.shape[-1], pre.settings_for(x, phi, iters, hc_eps, norm_eps)

    def prepare(t: SimpleNamespace) -> Run:
        coefficients = Coefficients(t.next_post, t.next_res, h_pre=None, m=t.m, r=t.r, sums=None, norms=None)
        return _step.prepare(
            -(-settings.tokens // settings.group),
            *(as_streams(t.x), or_absent(t.h_res), t.h_out, t.h_post, Parameters(t.phi, t.alpha, t.bias), t.gamma),
            *(as_streams(t.mixed), t.y, t.codes, t.scales),
            Coefficients(*map(or_absent, coefficients)),
            *(Absent(x.dtype) if t.h_in is None else t.h_in, or_absent(t.rstd), Scratch(width)),
            *(stream_count(n), settings, 1 / width, float(eps), make_codec(**quantizer) if quantizer else None),
            traffic=2 * (x.nbytes + h_out.nbytes) + phi.nbytes,
            flops=pre.pre_flops(n, settings),
        )

    inputs = dict(x=streams(x), h_res=dense(h_res), h_out=rows(h_out), h_post=dense(h_post))
    inputs |= dict(phi=rows(phi), alpha=dense(alpha), bias=dense(bias), gamma=rows(gamma))
    outputs = dict(mixed=streams(mixed), y=rows(y), codes=rows(codes), scales=rows(scales))
    outputs |= dict(next_post=dense(next_post), next_res=dense(next_res), m=dense(m), r=dense(r))
    outputs |= dict(h_in=rows(h_in), rstd=rows(rstd))
    return staged_by_name(prepare, inputs, outputs)


mhc_step, mhc_step_training, mhc_step_mx_quant = step_forms(_prepare)

"""From m and r to the coefficients that `mhc_post` takes: the gates, and Sinkhorn's matrix."""

import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.sinkhorn import coefficient_tiling, gate_entries, iterate, matrix_entries, tokens_from
from uncann.runtime.gpu.floats import Tile, sigmoid, widen
from uncann.runtime.gpu.launch import as_float32
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.tiles import Ptr, Scalar, load_flat, program


@triton.jit
def logits_of(KIND: tl.constexpr, N: tl.constexpr, P: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Locate a tile's entries: within their KIND, among all the logits, and whether they are real and not padding.

    KIND is 0 for pre's gates, 1 for post's and 2 for the matrix.
    """
    if KIND == 2:
        entry, real = matrix_entries(N, P)
    else:
        entry, real = gate_entries(N, P)
    return entry, KIND * N + entry, real


@triton.jit
def to_logits(m: Tile, r: Tile, alpha: Ptr, bias: Ptr, logit: Tile, real: Tile, KIND: tl.constexpr) -> Tile:
    return m * r * widen(tl.load(alpha + KIND)) + load_flat(bias, logit, real)


@triton.jit(do_not_specialize=["iters"])
def _coefficients(
    m: Ptr,
    r: Ptr,
    alpha: Ptr,
    bias: Ptr,
    h_post: Ptr,
    h_res: Ptr,
    step_sums: Ptr,
    step_norms: Ptr,
    tokens: Scalar,
    iters: Scalar,
    hc_eps: Scalar,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write h_post and h_res. Each Sinkhorn step goes to `step_sums` and `step_norms`, unless both are None."""
    token, eps = tokens_from(program() * ROWS, ROWS), tl.cast(hc_eps, tl.float32)
    inside = token < tokens
    for KIND in tl.static_range(1, 3):
        entry, logit, real = logits_of(KIND, N, COLUMNS)
        products = load_flat(m, token * (N * N + 2 * N) + logit, inside & real)
        z = to_logits(products, load_flat(r, token, inside), alpha, bias, logit, real, KIND)
        if KIND == 1:
            tl.store(h_post + token * N + entry, 2.0 * sigmoid(z), inside & real)
        elif step_norms is None:
            tl.store(h_res + token * N * N + entry, iterate(z, None, iters, eps, N), inside & real)
        else:
            steps = (step_norms, step_sums, token, tokens)
            tl.store(h_res + token * N * N + entry, iterate(z, steps, iters, eps, N), inside & real)


def add_coefficients(
    schedule: Schedule,
    *,
    m: Tensor,
    r: Tensor,
    alpha: Tensor,
    bias: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    step_sums: Tensor | None = None,
    step_norms: Tensor | None = None,
    iters: int,
    hc_eps: float,
) -> None:
    tokens, n = r.numel(), h_post.shape[-1]
    tiling = coefficient_tiling(schedule, tokens, n)
    schedule.launch(
        _coefficients,
        tiling.tiles(tokens, 1),
        tiling,
        m=m,
        r=r,
        alpha=alpha,
        bias=bias,
        h_post=h_post,
        h_res=h_res,
        step_sums=step_sums,
        step_norms=step_norms,
        tokens=tokens,
        iters=int(iters),
        hc_eps=as_float32(hc_eps),
        N=n,
    )

"""The one pass over the streams that pre and `mhc_step` make: (post,) projection, collapse (and norm).

The collapse needs a token's whole projection, so the streams must be kept somewhere meanwhile. Take 4 x 4096 bfloat16
values a token, which is 32 KiB, on an H100:

- A multiprocessor cannot keep them. It has room for 7 tokens, and would read all 2.25 MiB of phi's pieces for each 7:
  ten times the streams' bytes, from an L2 cache that is about twice as fast as memory. So tokens go in *bands* of 128,
  for which phi costs 0.56 of the streams.
- Nor can the L2 cache keep a band for each program. 132 bands are 528 MiB, and it has 50 MB.

So a band is shared among programs, each of which projects one *part*: 128 columns of every stream, or 128 KiB. It then
collapses a few whole tokens of an earlier band, which the cache should still hold: two resident programs on each
multiprocessor have read at most 33 MiB, and the `lag` behind them is 8 MiB. What is read or written for the last time
is marked to be evicted first. Smaller parts would hold less, but each costs 100 bytes a token in partial sums, written
and read: at 128 columns, a tenth of the streams each way. In units of the streams' bytes, at best:

                          memory                            L2 cache
    pre                   1 + 1/4 + 0.1 (sums) = 1.35       2 + 1/4 + 0.56 + 0.2 = 3.0
    pre, in two passes    2 + 1/4 + 0.2        = 2.45       the same
    step                  2 + 2/4 + 0.1        = 2.6        4 + 2/4 + 0.56 + 0.2 = 5.3

A program learns its work from a *ticket*, which counts the programs that have started. It waits only for projections of
lower tickets. Their programs are running, and project before they wait, so no order of scheduling can deadlock.

A part is published as in a split-K product: all threads write, they meet at a barrier, and one raises the band's count
with a release. A reader acquires the count in one thread, which clears the multiprocessor's L1 cache, and hands it to
the others across a barrier. Only these integers are added atomically, so the order of programs changes no bit.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uncann.mhc.gpu.collapse import Gating, collapse_tile, gate_tile
from uncann.mhc.gpu.operands import LAST_USE, Streams, as_streams
from uncann.mhc.gpu.post import post_tile
from uncann.mhc.gpu.projection import Cut, add_split, cut_for, project_part
from uncann.mx.gpu.codec import make_codec
from uncann.mx.gpu.norm import normalise_rows
from uncann.runtime.gpu.floats import widen
from uncann.runtime.gpu.launch import Tiling, as_float32, matrix, power_of_two
from uncann.runtime.gpu.schedule import Schedule
from uncann.runtime.gpu.tiles import Matrix, Ptr, Scalar, columns_from, rows_from, span

HELD = 32
"""The most values of a collapsed row that a thread holds."""


class Sweep(NamedTuple):
    """A candidate for the sweep's launch."""

    band: int
    """A band's tokens: 64 for each four warps, which are the rows of one Hopper matrix instruction."""
    resident: int
    """How many programs a multiprocessor is to hold. They share its registers."""
    stages: int
    """The projection's steps that have their loads in flight."""
    lag: int
    """How many programs the collapse is behind the projection. With 0 it is a launch of its own, and a second pass."""
    post_stages: int = 1
    """The same as `stages`, for post. Pipelined loads take more instructions, and cannot be marked for eviction."""

    @property
    def warps(self) -> int:
        return self.band // 16


class Post(NamedTuple):
    """The arguments of the `mhc_post` that makes the streams. Without `x`, there is none.

    The kernel takes them one by one, since Triton 3.6 loses a stride of 1 that lies in a tuple within a tuple.
    """

    x: Tensor | None = None
    h_res: Tensor | None = None
    h_out: Tensor | None = None
    h_post: Tensor | None = None


class Norm(NamedTuple):
    """The norm of the collapsed rows, into either `y`, or `codes` and `scales`."""

    gamma: Tensor | None = None
    y: Tensor | None = None
    codes: Tensor | None = None
    scales: Tensor | None = None
    rstd: Tensor | None = None
    eps: float = 0.0
    quantizer: Mapping[str, str] | None = None


_NO_POST, _NO_NORM = Post(), Norm()


class _Tiles(NamedTuple):
    """A program collapses a `share` of a band's tokens. The rest are the rows and columns of each phase's tile."""

    share: int
    post_rows: int
    post_stages: int
    gate_rows: int
    gate_columns: int
    collapse_rows: int
    collapse_columns: int


@triton.jit(do_not_specialize=["parts", "bands", "behind", "mode"])
def _sweep(
    old_x: Streams,
    h_res: Ptr,
    h_out: Matrix,
    h_post: Ptr,
    x: Streams,
    pieces: Ptr,
    sums: Ptr,
    gating: Gating,
    mix: Ptr,
    h_in: Matrix,
    gamma: Ptr,
    y: Matrix,
    codes: Matrix,
    scales: Matrix,
    rstds: Matrix,
    counters: Ptr,
    tokens: Scalar,
    width: Scalar,
    parts: Scalar,
    bands: Scalar,
    behind: Scalar,
    inverse_width: Scalar,
    eps: Scalar,
    mode: Scalar,
    CUT: tl.constexpr,
    TILES: tl.constexpr,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Project a part of a band, and collapse a share of the band that is so many `behind`.

    `counters` has the next ticket, and then each band's count of projected parts. The first of two passes has neither
    them nor `gating`, and the second neither them nor `pieces`. Post comes first if there is `old_x`, and the norm
    last if there is `gamma`.
    """
    N: tl.constexpr = CUT.streams
    ticket = tl.program_id(0) if counters is None else tl.atomic_add(counters, 1, sem="relaxed")
    band, part = (ticket // parts).to(tl.int64), (ticket % parts).to(tl.int64)
    if pieces is not None and band < bands:
        if old_x is not None:
            stop = tl.minimum(band * ROWS + ROWS, tokens)
            for row in span(band * ROWS, stop, TILES.post_rows, num_stages=TILES.post_stages):
                token, column = rows_from(row, TILES.post_rows), columns_from(part * CUT.part, CUT.part)
                post_tile(old_x, h_res, h_out, h_post, x, token, token < tokens, column, width, N, LAST_USE)
            tl.debug_barrier()  # the projection reads the tile back from the cache, in another layout
        project_part(x, pieces, sums, rows_from(band * ROWS, ROWS), part, tokens, width, CUT)
        if counters is not None:
            tl.debug_barrier()  # one thread releases what all have written
            tl.atomic_add(counters + 1 + band, 1, sem="release")
    if gating is not None:
        # A second pass starts from the last band, which the first has left in the cache.
        band = bands - 1 - band if counters is None else band - behind
        first = band * ROWS + part * TILES.share
        last = tl.minimum(first + TILES.share, tl.minimum(band * ROWS + ROWS, tokens))
        if (band >= 0) & (first < last):
            if counters is not None:
                while tl.atomic_add(counters + 1 + band, 0, sem="acquire") < parts:
                    pass
            for row in span(first, last, TILES.gate_rows):
                token = rows_from(row, TILES.gate_rows)
                gate_tile(sums, gating, token, token < last, columns_from(0, TILES.gate_columns), tokens, parts, CUT)
            tl.debug_barrier()  # `mix` may be the h_pre that other threads have just written
            for row in span(first, last, TILES.collapse_rows):
                token, column = rows_from(row, TILES.collapse_rows), columns_from(0, TILES.collapse_columns)
                mine = token < last
                if gamma is None:
                    for start in span(0, tl.cast(width, tl.int64), TILES.collapse_columns):
                        collapse_tile(x, mix, h_in, token, mine, start + column, width, N)
                else:
                    s = collapse_tile(x, mix, h_in, token, mine, column, width, N)
                    normalise_rows(
                        widen(s), (gamma,), y, codes, scales, rstds, token, mine, width, inverse_width, eps, mode,
                        s.dtype, CODEC,
                    )  # fmt: skip


def _tiles(x: Tensor, cut: Cut, sweep: Sweep, threads: int, whole_rows: bool) -> _Tiles:
    """Size each tile to give a thread at least one 128-bit load of its own, or one sum of parts."""
    n, width = x.shape[-2:]
    share, gate_columns = power_of_two(-(-sweep.band // -(-width // cut.part))), power_of_two(cut.logits + 1)
    values = threads * max(min(256 // (power_of_two(n) * x.element_size()), HELD), 8)  # 64 registers for the loads
    columns = max(power_of_two(width), 128)
    while not whole_rows and (columns > values or (columns > 8 * threads and -width % columns > width // 8)):
        columns //= 2
    return _Tiles(
        share=share,
        post_rows=min(8 * threads // cut.part, sweep.band),
        post_stages=sweep.post_stages,
        gate_rows=max(threads // gate_columns, 1),
        gate_columns=gate_columns,
        collapse_rows=max(min(values // columns, share), 8 * threads // columns, 1),
        collapse_columns=columns,
    )


def _tiling(schedule: Schedule, x: Tensor, cut: Cut, sweep: Sweep) -> Tiling:
    # Streams of several pieces or of unaligned rows need more registers, and more than four streams more of the cache.
    resident = sweep.resident if x.dtype == torch.bfloat16 and x.shape[-1] % 16 == 0 and cut.streams <= 4 else 1
    registers = min(65536 // (resident * sweep.warps * 32) // 8 * 8, 255)  # they are allotted in eights
    # A stage holds a step's tiles of x and phi: 28 KiB for 128 tokens of bfloat16. The matrix units read them in place,
    # so there is one more buffer than `Gpu.stages` counts on. Blackwell takes two more besides.
    stage = cut.columns * (sweep.band * x.element_size() + cut.pieces * cut.group * 2)
    stages = schedule.gpu.stages(sweep.stages + 1, stage) - (3 if schedule.gpu.architecture // 10 == 10 else 1)
    return Tiling(sweep.band, cut.columns, sweep.warps, stages, registers)


def add_sweep(
    schedule: Schedule,
    sweep: Sweep,
    *,
    post: Post = _NO_POST,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    pre_mix: Tensor | None = None,
    h_in: Tensor | None,
    h_pre: Tensor | None = None,
    m: Tensor | None,
    r: Tensor | None,
    norm: Norm = _NO_NORM,
    hc_eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor]:
    """Add the launches of a sweep. With `post`, it writes x first. Returns m and r, as scratch if they were None."""
    tokens, (n, width), cut = x.shape[:-2].numel(), x.shape[-2:], cut_for(schedule, x, phi)
    bands, parts = -(-tokens // sweep.band), -(-width // cut.part)
    behind = min(-(-sweep.lag // parts), bands)
    counters = schedule.scratch(1 + bands, dtype=torch.int32) if behind else None
    pieces = add_split(schedule, phi=phi, cut=cut, counters=counters)
    m = schedule.scratch(tokens, cut.logits) if m is None else m
    r = schedule.scratch(tokens) if r is None else r
    h_pre = schedule.scratch(tokens, n) if h_pre is None else h_pre
    gating = Gating(alpha, bias, m, r, h_pre, 1 / (n * width), as_float32(hc_eps), as_float32(norm_eps))
    sums = schedule.scratch(parts, tokens, cut.logits + 1)
    threads = 32 * sweep.warps * (1 if schedule.gpu.architecture else 32)  # the interpreter prefers large tiles
    mode, codec = make_codec(**norm.quantizer) if norm.quantizer else (0, None)
    passes = [(pieces, gating)] if behind else [(pieces, None), (None, gating)]
    for given_pieces, given_gating in passes:
        schedule.launch(
            _sweep,
            (bands + behind) * parts,
            _tiling(schedule, x, cut, sweep),
            old_x=as_streams(post.x),
            h_res=post.h_res,
            h_out=matrix(post.h_out),
            h_post=post.h_post,
            x=as_streams(x),
            pieces=given_pieces,
            sums=sums,
            gating=given_gating,
            mix=h_pre if pre_mix is None else pre_mix,
            h_in=matrix(h_in),
            gamma=norm.gamma,
            y=matrix(norm.y),
            codes=matrix(norm.codes),
            scales=matrix(norm.scales),
            rstds=matrix(norm.rstd),
            counters=counters,
            tokens=tokens,
            width=width,
            parts=parts,
            bands=bands,
            behind=behind,
            inverse_width=1 / width,
            eps=as_float32(norm.eps),
            mode=mode,
            CUT=cut,
            TILES=_tiles(x, cut, sweep, threads, whole_rows=norm.gamma is not None),
            CODEC=codec,
        )
    return m, r

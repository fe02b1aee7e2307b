"""What training adds to the scores without ever holding it whole: ALiBi, a packed bias, and a prefix's mask."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from uncann.ascend.operators.attention.problem import Segment, Term


def _ahead(rows: slice, columns: slice, device: torch.device) -> Tensor:
    """`j - i`, for each query `i` and key `j`."""
    return (
        torch.arange(columns.start, columns.stop, device=device)
        - torch.arange(rows.start, rows.stop, device=device)[:, None]
    )


def alibi(slopes: Tensor, shifts: Sequence[int], *, rooted: bool) -> Term:
    """`-slope * abs(j - i + shift)`, or that with the distance's square root. `slopes` is `[N]` or `[B, N]`."""

    def term(sequence: int, heads: slice, rows: slice, columns: slice) -> Tensor:
        distances = _ahead(rows, columns, slopes.device).add_(shifts[sequence]).abs_().float()
        own = slopes if slopes.ndim == 1 else slopes[sequence]
        return -own[heads, None, None] * (distances.sqrt_() if rooted else distances)

    return term


def compressed(bias: Tensor, segments: Sequence[Segment], scale: float) -> Term:
    """A bias that depends only on the distance, of which `bias` holds the last rows. The very last has them all."""

    def term(sequence: int, heads: slice, rows: slice, columns: slice) -> Tensor:
        own, last_row = segments[sequence], bias[sequence % len(bias), heads, -1].float() * scale
        distances = _ahead(rows, columns, bias.device).sub_(own.keys - own.queries).abs_()
        return last_row[:, (bias.shape[3] - 1 - distances).clamp_(min=0)]

    return term


def flat(bias: Tensor, heads: int, segments: Sequence[Segment], scale: float) -> Term:
    """A bias that holds each sequence's `[N, 1, Skv]` in turn, or else each one's `[N, Sq, Skv]`."""
    has_rows = len(bias) != heads * sum(segment.keys for segment in segments)
    shapes = [(heads, segment.queries if has_rows else 1, segment.keys) for segment in segments]
    starts = [0, *accumulate(heads * rows * keys for _, rows, keys in shapes)]

    def term(sequence: int, own: slice, rows: slice, columns: slice) -> Tensor:
        whole = bias[starts[sequence] : starts[sequence + 1]].view(shapes[sequence])
        return whole[own, rows if has_rows else slice(None), columns].float() * scale

    return term


def prefix(lengths: Sequence[int], segments: Sequence[Segment], device: torch.device) -> Term:
    """Hides what is neither among a sequence's first `length` keys, nor causal from the bottom right."""

    def term(sequence: int, heads: slice, rows: slice, columns: slice) -> Tensor:
        masked = _ahead(rows, columns, device) > segments[sequence].keys - segments[sequence].queries
        masked[:, : max(lengths[sequence] - columns.start, 0)] = False
        return torch.where(masked, -torch.inf, 0.0)

    return term

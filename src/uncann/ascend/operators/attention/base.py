"""What training and inference share: the operands, the sparse modes, and the choice of a kernel."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, Operands, VendorOperator
from uncann.ascend.contract.checks import may_read
from uncann.ascend.contract.kernels import runs_kernels
from uncann.ascend.operators.attention import tiles
from uncann.ascend.operators.attention.layouts import Extent, as_bnsd
from uncann.ascend.operators.attention.problem import LOWEST, Problem, Segment, Softmax

TRIANGLE = (2048, 2048)
"""The shape of the mask that sparse modes 2 to 4 take, whatever the lengths."""

UNBOUNDED = 2**31 - 1


class Attention(VendorOperator):
    """The inputs that every attention operator has."""

    query: Tensor
    key: Tensor
    value: Tensor
    heads: int
    input_layout: str
    atten_mask: Tensor | None = None
    scale: float = 1.0
    pre_tokens: int = UNBOUNDED
    next_tokens: int = UNBOUNDED
    sparse_mode: int = 0
    inner_precise: int = 0
    query_lengths: list[int] | None = None
    key_lengths: list[int] | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None

    def check_operands(self, given: Operands, mask_dtypes: Sequence[torch.dtype]) -> None:
        self.check_options(given, range(9))
        given.check_dtype(FLOATS, "query")
        given.check_dtype((self.query.dtype,), "key", "value")
        given.check_dtype(mask_dtypes, "atten_mask")

    def check_options(self, given: Operands, sparse_modes: range) -> None:
        if math.inf > abs(self.scale) > torch.finfo(torch.float32).max:
            raise given.refusal("scale", "must be within the range of float32", self.scale)
        given.check_option("sparse_mode", sparse_modes)
        given.check_option("inner_precise", range(4))

    def segments(self, extents: Sequence[Extent], mode: int) -> list[Segment]:
        """Each sequence with its band in this sparse mode. It checks the triangle's values."""
        if (mask := self.atten_mask) is None:
            mode = 1
        elif mode not in (0, 1, 5) and may_read(mask):
            # The mode says what is masked. A corner of the triangle is enough to catch an inverted or a shifted one.
            corner = mask[..., :2, :2].reshape(2, 2).bool().tolist()
            if corner != [[False, True], [False, False]]:
                expected = f"must be true just above its diagonal, not on or below it, for sparse_mode {mode}"
                raise self.given.refusal("atten_mask", expected, f"one that starts {corner}")
        modes = [{5: 1, 6: 3, 7: 3, 8: 2}.get(mode, mode)] * len(extents)
        if mode in (7, 8) and (used := [index for index, extent in enumerate(extents) if extent.queries]):
            modes[used[-1 if mode == 7 else 0]] = 4  # the sequence that was cut between two devices
        return list(map(self._segment, extents, modes))

    def _segment(self, extent: Extent, mode: int) -> Segment:
        queries, keys = extent.queries, extent.keys
        low, high, shift = -queries, keys, keys - queries if mode in (3, 4) else 0
        if mode in (2, 3):
            high = shift
        elif mode in (0, 4):
            low, high = (min(max(edge, -queries), keys) for edge in (shift - self.pre_tokens, shift + self.next_tokens))
        return Segment(*extent, low, high)


def blank_softmax(out: Tensor, rows: Sequence[int], sink: Tensor | None) -> Softmax:
    """The statistics of `[B, N, Sq]` rows that have seen no key."""
    largest, total = (out.new_full((*rows, 1), start, dtype=torch.float32) for start in (LOWEST, 0))
    if sink is not None:
        largest.copy_(sink[:, None, None]).clamp_(min=LOWEST)
        torch.exp(sink[:, None, None] - largest, out=total)
    return Softmax(largest, total)


def attend(p: Problem, out: Tensor, layout: str, sink: Tensor | None = None) -> Softmax:
    """Fill `out`, which has this layout. The statistics are `[B, N, Sq, 1]`, or `[1, N, T, 1]` if it is packed."""
    sequences, heads, tokens, _ = p.query.shape
    largest, total = blank_softmax(out, (1 if "T" in layout else sequences, heads, tokens), sink)
    if out.numel():
        forward = tiles.forward
        if p.keep == 1 and not p.terms and runs_kernels(out):
            from uncann.ascend.operators.attention.cpu.flash import forward
        views = (tensor.expand(sequences, -1, -1, -1) for tensor in (largest, total))
        forward(p, as_bnsd(out.zero_(), layout, heads, sequences), Softmax(*views))
    return Softmax(largest, total)


@functools.cache
def triangle() -> Tensor:
    """The mask of sparse modes 2 to 4, for a sample."""
    return torch.ones(TRIANGLE, dtype=torch.bool).triu_(1)

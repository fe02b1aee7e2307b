"""What the training and the inference operator share: layouts, sparse modes, and the choice of a kernel."""

import torch
from torch import Tensor

from uncann.ascend.attention_problem import LOWEST, Problem, Softmax, Span
from uncann.ascend.layers import runs_kernels
from uncann.ascend.operators import attention_tiles
from uncann.ascend.rules import may_read
from uncann.ascend.rules.attention import Extent
from uncann.ascend.rules.operands import Operands


def as_bnsd(tensor: Tensor, layout: str, heads: int, sequences: int) -> Tensor:
    """A view. In TND, each sequence is given all the tokens."""
    layout = layout.upper()
    if layout == "TND":
        tensor, layout = tensor.expand(sequences, *tensor.shape), "BSND"
    elif "H" in layout:
        tensor, layout = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads)), layout.replace("H", "ND")
    return tensor.permute(*map(layout.index, "BNSD"))


def _span(given: Operands, extent: Extent) -> Span:
    mode, queries, keys = given["sparse_mode"], extent.queries, extent.keys
    low, high, shift = -queries, keys, keys - queries if mode in (3, 4) else 0
    if given["atten_mask"] is not None and mode in (2, 3):
        high = shift
    elif given["atten_mask"] is not None and mode in (0, 4):
        window = shift - given["pre_tockens"], shift + given["next_tockens"]
        low, high = (min(max(edge, -queries), keys) for edge in window)
    return Span(*extent, low, high)


def masking(given: Operands, extents: list[Extent]) -> tuple[list[Span], Tensor | None]:
    """A problem's `spans` and `hidden`."""
    mask, mode, spans = given["atten_mask"], given["sparse_mode"], [_span(given, extent) for extent in extents]
    if mask is None:
        return spans, None
    if mode in (0, 1):
        return spans, mask[None, None] if mask.ndim == 2 else mask
    # The mode says what is hidden. A corner of the mask is enough to catch an inverted or a shifted one.
    if may_read(mask) and (corner := mask[:2, :2].bool().tolist()) != [[False, True], [False, False]]:
        expected = f"must be true just above its diagonal, not on or below it, for sparse_mode {mode}"
        raise given.refusal("atten_mask", expected, f"one that starts {corner}")
    return spans, None


def attend(p: Problem, out: Tensor, layout: str, sink: Tensor | None = None) -> Softmax:
    """Fill `out`, which holds zeros. The statistics are `[B, N, Sq, 1]`, or `[1, N, T, 1]` for TND."""
    sequences, heads, tokens, _ = p.query.shape
    shape = (1 if layout.upper() == "TND" else sequences, heads, tokens, 1)
    largest, total = (out.new_full(shape, start, dtype=torch.float32) for start in (LOWEST, 0))
    if sink is not None:
        largest.copy_(sink[:, None, None]).clamp_(min=LOWEST)
        torch.exp(sink[:, None, None] - largest, out=total)
    if out.numel():
        forward = attention_tiles.forward
        if p.keep == 1 and runs_kernels(out):
            from uncann.ascend.cpu.attention import forward
        views = (tensor.expand(sequences, -1, -1, -1) for tensor in (largest, total))
        forward(p, as_bnsd(out, layout, heads, sequences), Softmax(*views))
    return Softmax(largest, total)

"""Reading one sequence's keys, values or scales out of what holds them all, and decoding them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.operators.quant import hifloat8

_SIGNED = (1, -1)
NIBBLES = {
    "int4": [*range(8), *range(-8, 0)],
    "float4_e2m1fn_x2": [sign * size for sign in _SIGNED for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    "float4_e1m2fn_x2": [sign * code / 4 for sign in _SIGNED for code in range(8)],
}
"""The values of the 4-bit kinds, by code."""


class Place(NamedTuple):
    """Where one sequence's keys lie."""

    sequence: int
    first: int
    keys: int
    pages: Tensor | None
    """The blocks that hold them, in a paged cache."""
    column: int = 0
    """Where they start in what has a row for each sequence, such as a scale."""

    def in_rows(self) -> "Place":
        return self._replace(first=self.column, pages=None)

    def read(self, tensor: Tensor) -> Tensor:
        """`[N, keys, ...]`, from `[sequences or blocks, N, tokens, ...]`. Only the sequence's own blocks are copied."""
        if self.pages is None:
            return tensor[self.sequence, :, self.first : self.first + self.keys]
        return tensor.index_select(0, self.pages).transpose(0, 1).flatten(1, 2)[:, : self.keys]


def movable(tensor: Tensor) -> Tensor:
    """PyTorch cannot index or join all the dtypes of one byte."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def decoded(codes: Tensor, kind: str) -> Tensor:
    """A new float32 tensor. Codes of 4 bits are unpacked along the last dimension, with the low nibble first."""
    if kind == "hifloat8":
        return hifloat8.decode(codes)
    if kind not in NIBBLES:
        return codes.view(getattr(torch, kind)).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values = torch.tensor(NIBBLES[kind], dtype=torch.float32, device=codes.device)
    in_bytes = codes.contiguous().view(-1).view(torch.uint8).view(*codes.shape[:-1], codes.shape[-1] * codes.itemsize)
    return F.embedding(in_bytes.int(), torch.cartesian_prod(values, values).flip(1)).flatten(-2)

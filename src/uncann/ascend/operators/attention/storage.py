"""Reading one sequence's keys, values or scales out of what holds them all."""

from typing import NamedTuple

import torch
from torch import Tensor


class KeyPlace(NamedTuple):
    """Where one sequence's keys lie."""

    sequence: int
    first: int
    keys: int
    pages: Tensor | None
    """The blocks that hold the keys, in a paged cache."""
    column: int = 0
    """Where the keys start in a tensor that has a row for each sequence, such as a scale."""

    def in_rows(self) -> "KeyPlace":
        return self._replace(first=self.column, pages=None)

    def read(self, tensor: Tensor) -> Tensor:
        """The sequence's `[N, keys, ...]`, from `[sequences or blocks, N, tokens, ...]`.

        Only the sequence's own blocks are copied.
        """
        if self.pages is None:
            return tensor[self.sequence, :, self.first : self.first + self.keys]
        return tensor.index_select(0, self.pages).transpose(0, 1).flatten(1, 2)[:, : self.keys]


def movable(tensor: Tensor) -> Tensor:
    """A view of the tensor that can be indexed and joined, which PyTorch cannot do for all dtypes of one byte."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor

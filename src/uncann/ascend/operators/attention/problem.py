"""Attention as every layout, sparse mode and operator comes down to it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
"""The largest score of a query that sees no key. Its sum, its output and its gradient are 0."""

Term: TypeAlias = Callable[[int, slice, slice, slice], Tensor]
"""What is added to the scaled scores of one sequence's heads, queries and keys. It broadcasts to those three."""


class Segment(NamedTuple):
    """One sequence. Counting from its first ones, query `i` may see key `j` if `low <= j - i <= high`."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    low: int
    high: int


class Problem(NamedTuple):
    """`softmax(scale * (query @ key^T + bias)) @ value`, on `[sequences, heads, tokens, width]` views.

    Packed sequences all view the same tokens, with a stride of 0, and their segments tell them apart.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    segments: list[Segment]
    mask: Tensor | None = None
    """`[sequences or 1, heads or 1, queries, keys]`, of one byte each: what is not 0 hides a key."""
    bias: Tensor | None = None
    """`[sequences or 1, heads, queries or 1, keys]`"""
    pages: Tensor | None = None
    """If given, key and value are `[blocks, heads, tokens, width]`, and this lists each sequence's blocks."""
    keep: float = 1.0
    """The share of the probabilities that dropout keeps."""
    seed: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    """Further columns of query and key, which are laid out and paged as those are. Only a forward pass takes them."""
    bias_scale: float | None = None
    """What `bias` is multiplied by, if not by `scale`."""
    terms: tuple[Term, ...] = ()
    bits: Tensor | None = None
    """Dropout's mask, in place of the one from `seed`: a bit for each of every sequence's `[heads, queries, keys]`."""

    @property
    def bias_factor(self) -> float:
        return self.scale if self.bias_scale is None else self.bias_scale


class Softmax(NamedTuple):
    """Each row's largest score and its sum of `exp(score - largest)`: float32 `[sequences, heads, tokens, 1]`."""

    largest: Tensor
    total: Tensor

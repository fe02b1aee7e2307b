"""Attention as every layout, sparse mode and operator comes down to it."""

from typing import NamedTuple

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
"""The largest score of a query that sees no key. Its sum, its output and its gradient are 0."""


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


class Softmax(NamedTuple):
    """Each row's largest score and its sum of `exp(score - largest)`: float32 `[sequences, heads, tokens, 1]`."""

    largest: Tensor
    total: Tensor

"""How a plan describes an operator's results. A plain tensor is a `Spec`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from uncann.runtime.definition import Spec

UNKNOWN = -1
"""A size that depends on values that C's first phase cannot read. The launch checks it."""


class Packed(NamedTuple):
    """A tensor that PyTorch holds as `dtype`, and whose elements are the vendor's `holds`, such as "int4".

    Where those are narrower, C counts more of them along the last dimension.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    holds: str


class Placeholder(NamedTuple):
    """A result that this call does not compute. PyTorch gets zeros, C's tensor stays, and `compute` gets None."""

    shape: Sequence[int]
    dtype: torch.dtype


Output: TypeAlias = Spec | Packed | Placeholder | list[Spec] | int | None

Outputs: TypeAlias = Mapping[str, Output]
"""A plan's results, by role. One that is left out is None, in PyTorch's results too."""

"""`Split`: a way to shard an operator's work among processes. `runtime/sharding.py` applies it to DTensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Split(NamedTuple):
    """Each process runs the operator on its own part of one dimension."""

    dim: int | None
    """The index of the split dimension in every input and output that `others` does not name."""
    others: Mapping[str, int | None]
    """The index of the split dimension in the other tensors, or None for one that lacks it.

    Every process needs all of such an input, and has a partial sum of such an output.
    """
    units: int | None = None
    """The equal pieces of a dimension that cannot be cut just anywhere. All processes must get equally many."""

    def dim_of(self, name: str) -> int | None:
        return self.others.get(name, self.dim)


def by_tokens(inner: int, *parameters: str, stacked: tuple[str, ...] = ()) -> Callable[..., list[Split]]:
    """The splits of an operator on tokens, each of which is the last `inner` dimensions of its first argument.

    All tensors but `parameters` start with the tokens' dimensions. Those in `stacked` have one more in front.
    """

    def splits(x: Tensor, *_: Any) -> list[Split]:
        return [
            Split(dim, {**dict.fromkeys(parameters), **dict.fromkeys(stacked, dim + 1)})
            for dim in range(x.ndim - inner)
        ]

    return splits

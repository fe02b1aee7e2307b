"""`Workload`: what the benchmark needs to know about one operator on one set of inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from uncann.bench.compare import assert_same_bits


class Workload(NamedTuple):
    """Each function takes `tensors`. Unless there is an `upstream`, `ours` also takes `out=`."""

    tensors: Sequence[Tensor]
    per_token: int
    """How many of the tensors, which come first, have a row for each token."""
    ours: Callable[..., Any]
    reference: Callable[..., Sequence[Tensor]]
    chain: Callable[..., Sequence[Tensor]]
    """Takes a `peers.Library` first."""
    compare: Callable[[Any, Sequence[Tensor]], None] = assert_same_bits
    flops: int = 0
    """Of its matrix products, where those bound it."""
    separate: Callable[..., Any] | None = None
    """Our own calls that it fuses."""
    upstream: Tensor | None = None
    """A gradient of the result. With it, the backward pass is timed as well."""

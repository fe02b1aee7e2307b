"""`Workload`: what the benchmark needs to know about one operator on one set of inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.bench.compare import assert_same_bits, leaves


class Workload(NamedTuple):
    """One operator on one set of inputs.

    Each function takes `tensors`. Unless there is an `upstream`, `ours` also takes `out=`.
    """

    tensors: Sequence[Tensor]
    per_token: int
    """How many of the tensors, which come first, have a row for each token."""
    ours: Callable[..., Any]
    reference: Callable[..., Sequence[Tensor]]
    chain: Callable[..., Sequence[Tensor]]
    """The unfused operators. This function takes a `peers.Library` first."""
    compare: Callable[[Any, Sequence[Tensor]], None] = assert_same_bits
    flops: int = 0
    """The arithmetic operations of the workload's matrix products, where those bound it."""
    separate: Callable[..., Any] | None = None
    """Our own calls that the operator fuses."""
    upstream: Tensor | None = None
    """A gradient of the result. With it, the backward pass is timed as well."""

    def whole_call(self, forward: Callable[..., Any]) -> Callable[[], Any]:
        """`forward` on the tensors, and the backward pass if there is one."""

        def with_gradients() -> Sequence[Tensor]:
            (result,) = leaves(forward(*self.tensors))
            return result.detach(), *torch.autograd.grad(result, self.tensors, self.upstream)

        return partial(forward, *self.tensors) if self.upstream is None else with_gradients

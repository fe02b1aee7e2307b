"""The operands of mHC's CPU kernels: streams as they address them, and tensors that may be absent."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from uncann.mhc import shapes
from uncann.runtime.cpu.inlining import inline
from uncann.runtime.cpu.job import Absent, Fixed
from uncann.runtime.cpu.pointer import Ptr, seek
from uncann.runtime.definition import Run
from uncann.runtime.staging import Need, staged

MAX_STREAMS = 8
MAX_MATRIX = MAX_STREAMS * MAX_STREAMS
MAX_LOGITS = MAX_MATRIX + 2 * MAX_STREAMS
assert MAX_STREAMS == shapes.MAX_STREAMS, "the kernels' scratch is sized by a constant that the cache's key covers"


class Streams(NamedTuple):
    """`[..., n, D]`: the first stream's rows, one for each token, and the distance from a stream to the next."""

    first: Ptr
    step: int


@inline
def at_token(x: Streams, token: int, column: int) -> Streams:
    return Streams(seek(x.first, token, column), x.step)


@inline
def stream(x: Streams, index: int) -> Ptr:
    return seek(x.first, 0, index * x.step)


def as_streams(x: Tensor | None, dtype: torch.dtype | None = None) -> Streams:
    """Describe `x` to a kernel. None becomes absent streams of this dtype."""
    return Streams(Absent(dtype or torch.float32), 0) if x is None else Streams(x.select(-2, 0), x.stride(-2))


def or_absent(tensor: Tensor | None) -> Tensor | Absent:
    return Absent() if tensor is None else tensor


def stream_count(n: int) -> Fixed | int:
    """Four streams get kernels of their own, with the loops over streams unrolled. All other counts share one."""
    return Fixed(n) if n == 4 else n


def staged_by_name(
    prepare: Callable[[SimpleNamespace], Run], inputs: Mapping[str, Need], outputs: Mapping[str, Need]
) -> Run:
    """Call `staged`, but hand `prepare` the tensors as attributes. The mappings are in the operator's order."""
    return staged(
        lambda *tensors: prepare(SimpleNamespace(**dict(zip([*inputs, *outputs], tensors, strict=True)))),
        list(inputs.values()),
        list(outputs.values()),
    )

"""`copy`, for tensors and for `MXTensor`s."""

from typing import TypeVar

from torch import Tensor

from uncann.mx.tensor import MXTensor
from uncann.runtime.checks import check_choice
from uncann.runtime.transfer import apart_from, check_copy, move_bits

_Data = TypeVar("_Data", Tensor, MXTensor)


def _pairs(dst: _Data, src: _Data) -> dict[str, tuple[Tensor, Tensor]]:
    if not isinstance(dst, MXTensor):
        return {"": (dst, src)}
    if not isinstance(src, MXTensor):
        raise TypeError(f"src must be an MXTensor, like dst, got {type(src).__name__}")
    if src._layout() != dst._layout():
        raise ValueError(f"src must have the shape, format and axis of dst, {dst}, got {src}")
    return {".codes": (dst.codes, src.codes), ".scales": (dst.scales, src.scales)}


def copy(dst: _Data, src: _Data, *, non_blocking: bool = False) -> _Data:
    """Give `dst` the bits of `src`, and return it. Both are tensors or both are `MXTensor`s.

    They have one shape, and one dtype or format. They may have any strides and offsets, lie on any devices, and
    overlap. Nothing is converted or broadcast, nothing outside `dst` is written, and a `dst` that overlaps itself is
    refused. No gradient is recorded.

    Args:
        non_blocking: As in `Tensor.copy_`.
    """
    check_choice("non_blocking", non_blocking, (True, False))
    pairs = _pairs(dst, src)
    for part, pair in pairs.items():
        check_copy(*pair, part)
    targets = [target for target, _ in pairs.values()]
    sources = [apart_from(source, *targets) for _, source in pairs.values()]
    for target, source in zip(targets, sources, strict=True):
        move_bits(target, source, non_blocking)
    return dst

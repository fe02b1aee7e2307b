"""What the rotary embeddings share: the arithmetic, and the checks of the tables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, Operands
from uncann.ascend.contract.kernels import cpu_kernel_in
from uncann.ascend.status import TILING, Status

MODES = ("half", "interleave", "quarter", "interleave-half")
"""The rotary modes, in the order of their numbers in C."""


def span_of(mode: str, width: int) -> int:
    """The distance between the members of a pair."""
    return 1 if mode == "interleave" else width // (4 if mode == "quarter" else 2)


def deinterleaved(x: Tensor) -> Tensor:
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def _rotated(x: Tensor, span: int) -> Tensor:
    if not x.numel():
        return x
    a, b = x.unflatten(-1, (-1, 2, span)).unbind(-2)
    return torch.stack([-b, a], -2).flatten(-3)


@cpu_kernel_in("rotation")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, span: int, form: str, y: Tensor) -> None:
    """`y = x * cos + rotated(x) * sin`, in the "plain" form. The rows of `y` are contiguous and evenly spaced.

    The "transposed" form is its gradient for `x`. The "deinterleaved" one first moves the even elements to the front.
    """
    wide = (deinterleaved(x) if form == "deinterleaved" else x).float()
    rotated = -_rotated(wide * sin, span) if form == "transposed" else _rotated(wide, span) * sin
    y.copy_(rotated.addcmul_(wide, cos))


@cpu_kernel_in("rotation")
def table_gradients(grad: Tensor, x: Tensor, shape: Sequence[int], span: int) -> tuple[Tensor, Tensor]:
    """The float32 gradients of `rotate` for tables of this shape, which has the rank and the last dimension of `x`."""
    grad = grad.float()
    return (grad * x).sum_to_size(shape), (grad * _rotated(x, span)).sum_to_size(shape)


def check_pairs(given: Operands, role: str, mode: str, status: Status = TILING) -> None:
    if (shape := tuple(given[role].shape))[-1] % (parts := 4 if mode == "quarter" else 2):
        raise given.refusal(role, f"must have a last dimension that is a multiple of {parts}", f"shape {shape}", status)


def check_tables(given: Operands, role: str, shape: Sequence[int], status: Status = TILING) -> None:
    """Check that `cos` and `sin` broadcast to `shape`, which is that of the rotated part of `role`."""
    given.check_dtype(FLOATS, "cos", "sin")
    given.check_rank((1, len(shape)), "cos", "sin", status=status)
    for table in ("cos", "sin"):
        sizes = tuple(given[table].shape)
        if any(size != full and size != 1 for size, full in zip(sizes[::-1], shape[::-1], strict=False)):
            raise given.refusal(table, f"must broadcast to {given.name(role)}'s shape, {tuple(shape)}", sizes, status)


def check_whole_tables(given: Operands, role: str) -> None:
    """Check, for a limit, that the tables have one shape, with the rank and the head size of `role`."""
    x, cos = given[role], given["cos"]
    given.check_rank((x.ndim,), "cos", status=TILING)
    given.check_shape("cos", (*cos.shape[:-1], x.shape[-1]), status=TILING)
    given.check_shape("sin", cos.shape, status=TILING)


def check_head_size(given: Operands, role: str, most: int, status: Status = TILING) -> None:
    """Check a head's size, for a limit. An empty tensor reaches no kernel, so it passes."""
    if (x := given[role]).numel() and x.shape[-1] > most:
        raise given.refusal(role, f"must have a last dimension of at most {most}", f"shape {tuple(x.shape)}", status)

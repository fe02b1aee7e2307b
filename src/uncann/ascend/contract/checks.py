"""The checks that all plans are made of, on any tensor under any name. `Operands` makes them by role.

They word a dtype, a rank and a shape as the vendor's own tests expect. Sizes may be symbolic.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.dtypes import torch_name
from uncann.ascend.status import INVALID, NO_KERNEL, Refusal, Status
from uncann.runtime.checks import either
from uncann.runtime.definition import Spec

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
MAX_RANK = 8
"""The most dimensions that a tensor on the chip can have."""


def like(operand: Tensor) -> Spec:
    return Spec(operand.shape, operand.dtype)


def check_chip(what: str, chips: Collection[str]) -> None:
    if (chip := settings.chip()) not in chips:
        raise Refusal(NO_KERNEL, f"{what} needs {either(chips)}, but the chip is {chip}")


def check_not_empty(name: str, operand: Tensor) -> None:
    if 0 in operand.shape:
        raise Refusal(INVALID, f"{name} must not be empty, got shape {list(operand.shape)}")


def check_dtype(
    name: str, operand: Tensor, dtypes: Collection[torch.dtype], *, got: str | None = None, status: Status = INVALID
) -> None:
    """Refuse any other dtype. `got` is the caller's name for the operand's dtype, where PyTorch has none."""
    if operand.dtype not in dtypes:
        expected = either(torch_name(dtype).upper() for dtype in dict.fromkeys(dtypes))
        raise Refusal(status, f"{name} dtype must be {expected}, got {(got or torch_name(operand.dtype)).upper()}")


def check_rank(name: str, operand: Tensor, least: int, most: int | None = None, *, status: Status = INVALID) -> None:
    """Refuse a rank outside `least` to `most`. Without `most`, the rank must be exactly `least`."""
    most = least if most is None else most
    if not least <= len(operand.shape) <= most:
        raise Refusal(status, f"{name} dim must be {_one_of(range(least, most + 1))}, got shape {list(operand.shape)}")


def has_shape(operand: Tensor, shape: Sequence[int]) -> bool:
    """Whether a tensor has this shape.

    Ranks are compared first: comparing sizes of unrelated dimensions would make `torch.compile` guard on them.
    """
    return len(operand.shape) == len(shape) and tuple(operand.shape) == tuple(shape)


def check_shape(name: str, operand: Tensor, *shapes: Sequence[int], status: Status = INVALID) -> None:
    """Refuse a tensor that has none of these shapes."""
    if not any(has_shape(operand, shape) for shape in shapes):
        raise Refusal(status, f"{name} shape must be {either(map(list, shapes))}, got {list(operand.shape)}")


def _one_of(choices: Collection[Any]) -> str:
    is_long_range = isinstance(choices, range) and len(choices) > 2
    return f"from {min(choices)} to {max(choices)}" if is_long_range else either(map(repr, choices))


def check_option(name: str, value: Any, choices: Collection[Any], case: str = "", *, status: Status = INVALID) -> None:
    """Refuse a value that is not among the choices. `case` says when these are the choices, as in "for FP8"."""
    if value not in choices:
        raise Refusal(status, f"{name} must be {_one_of(choices)}{case and ' '}{case}, got {value!r}")


def check_axis(name: str, axis: int, operand: Tensor) -> None:
    if not -(rank := len(operand.shape)) <= axis < rank:
        raise Refusal(INVALID, f"{name} must be from {-rank} to {rank - 1} for an input of rank {rank}, got {axis}")


def may_read(tensor: Tensor) -> bool:
    """Whether a check may wait for a tensor's values, which a CUDA graph's capture forbids."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_indices(name: str, indices: Tensor, count: int, lowest: int = 0) -> None:
    """Refuse an index outside `lowest` to `count - 1`. This reads values: a bad index would cost a GPU its context."""
    if indices.numel() and may_read(indices):
        for extreme in torch.stack(indices.aminmax()).tolist():
            if not lowest <= extreme < count:
                raise Refusal(INVALID, f"{name} must be from {lowest} to {count - 1}, got {extreme}")


def check_block_table(name: str, table: Tensor, counts: Sequence[int], blocks: int) -> None:
    """Refuse a block table that points outside a cache of so many `blocks`.

    Only the first `counts[i]` entries of row `i` are used. The others may hold anything.
    """
    table = table[: len(counts), : max(counts, default=0)]
    if not (table.numel() and may_read(table)):
        return
    least, most = torch.stack(table.aminmax()).tolist()
    if least < 0 or most >= blocks:
        used = torch.arange(table.shape[1], device=table.device) < table.new_tensor(counts)[:, None]
        for place in (used & ((table < 0) | (table >= blocks))).nonzero()[:1].tolist():
            got = f"{int(table[tuple(place)])} at {place}"
            raise Refusal(INVALID, f"{name} must be from 0 to {blocks - 1}, got {got}")

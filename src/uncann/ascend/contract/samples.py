"""Calls that a definition lists, and that the generic tests make through each of its forms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann.ascend.status import Status


class DType(NamedTuple):
    """A dtype argument, by its name in `dtypes.GE_NUMBERS`. Each interface numbers dtypes in its own way."""

    name: str


class Holding(NamedTuple):
    """A value for `Sample.in_c`: a tensor's bytes, as elements of the vendor's type `name`, such as "int4"."""

    tensor: Tensor
    name: str


class Sample:
    """A call's arguments, by role, with tensors on the CPU. Every form that has these roles makes it.

    Args:
        common: Arguments that several samples share.
        chip: The default is the first that the form runs on.
        in_c: Other values for the C forms, where they take an argument in another way. `...` takes a role away. An
            output's role gives its layout, where that is not the one that PyTorch's form returns.
        refused: The status that the call must get, or `NotImplementedError`, and the role that the message names.
        exceeds: The method of a `limit` that the call breaks. Without this or `refused`, it must break none.
        differentiable: False if it is made in a mode whose backward pass is refused.
    """

    def __init__(
        self,
        common: Mapping[str, Any] | None = None,
        /,
        *,
        chip: str | None = None,
        in_c: Mapping[str, Any] | None = None,
        refused: tuple[Status | type[NotImplementedError], str] | None = None,
        exceeds: str | None = None,
        differentiable: bool = True,
        **arguments: Any,
    ) -> None:
        self.arguments, self.chip, self.in_c = {**(common or {}), **arguments}, chip, in_c or {}
        self.refused, self.exceeds, self.differentiable = refused, exceeds, differentiable


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Random values for a sample."""
    return torch.randn(shape).to(dtype)

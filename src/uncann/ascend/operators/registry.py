"""Registers the vendor's operators with PyTorch, and remembers them for the vendor's packages and the docs."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from uncann.ascend.device.private import hide_code_from_dynamo, lasting_library
from uncann.ascend.rules import check_chip
from uncann.ascend.settings import BOTH_CHIPS


class VendorOperator(NamedTuple):
    namespace: str
    name: str
    chips: Collection[str]
    differentiable: bool
    note: str
    """For the list of what is supported: the modes that run on the reference, and those that are missing."""


OPERATORS: list[VendorOperator] = []
"""The public ones. Those of the namespace "npu" are also attributes of `torch_npu`."""


@functools.cache
def library(namespace: str) -> torch.library.Library:
    return lasting_library(namespace, "FRAGMENT")


def register(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    namespace: str = "npu",
    chips: Collection[str] = BOTH_CHIPS,
    autograd: Callable[..., Any] | None = None,
    differentiable: bool | None = None,
    note: str = "",
) -> None:
    """Define `torch.ops.<namespace>.<name>`. A name that starts with an underscore, or an overload, is not listed.

    `real` sees CPU or CUDA tensors only: the npu device hands it host views, which keep `requires_grad`. `fake` should
    make the same checks. `autograd` is the kernel for the Autograd key. Without one, no result requires a gradient.
    Each is called as the dispatcher calls: arguments that have their default values may be left out.
    `differentiable` is what the list of operators says. The default is whether there is an `autograd`.
    """
    name = schema.partition("(")[0]

    def on_its_chips(function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            check_chip(name, chips)
            return function(*args, **kwargs)

        hide_code_from_dynamo(checked.__code__)
        return checked

    lib = library(namespace)
    lib.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CPU", "CUDA"):
        lib.impl(name, on_its_chips(torch.no_grad()(real)), key)
    torch.library.register_fake(f"{namespace}::{name}", on_its_chips(fake), lib=lib)
    lib.impl(name, on_its_chips(autograd) if autograd else torch.library.fallthrough_kernel, "Autograd")
    if not name.startswith("_") and "." not in name:
        differentiable = autograd is not None if differentiable is None else differentiable
        OPERATORS.append(VendorOperator(namespace, name, chips, differentiable, note))

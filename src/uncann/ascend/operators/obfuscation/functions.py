"""The client's calls under the vendor's names: the fd is an npu tensor, and a refusal has a status code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.contract import Torch
from uncann.ascend.status import INVALID, Refusal
from uncann.obfuscation.client import calls, operators
from uncann.obfuscation.limits import ArgumentError


def _refusing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            raise Refusal(INVALID, str(error)) from None

    return call


def _on_npu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Move a function's result to the npu. Where "npu" is only another name, nothing translates it inside a kernel."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        is_a_device = torch._C._get_privateuse1_backend_name() == "npu"
        return function(*args, **kwargs).to("npu" if is_a_device else settings.backing())

    return call


def in_torch(name: str, **options: Any) -> Torch:
    """The client's own operator, which is an ordered effect and has its gradient, in `torch.ops.npu`."""
    kernels = [_on_npu(kernel) if name == "obfuscation_initialize" else kernel for kernel in operators.KERNELS[name]]

    def register(library: torch.library.Library) -> None:
        operators.define(library, name, *map(_refusing, kernels))

    return Torch(name + operators.SCHEMAS[name], register=register, **options)


@functools.wraps(calls.obfuscation_initialize, ("__name__", "__doc__"))
def _initialize(*args: Any, **kwargs: Any) -> Tensor:
    return calls.obfuscation_initialize(*args, **kwargs).to("npu")


FUNCTIONS = {
    function.__name__: _refusing(function)
    for function in (_initialize, calls.obfuscation_calculate, calls.obfuscation_finalize)
}
"""The calls for `torch_npu`.

They are functions, as the vendor's are: an operator cannot tell a dtype from another's code.
"""

"""The obfuscation calls under the vendor's names: the fd is an npu tensor, and a refusal has a status code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uncann.ascend import settings
from uncann.ascend.operators.registry import OPERATORS, VendorOperator, library
from uncann.ascend.status import INVALID, Refusal
from uncann.obfuscation.client import calls, operators
from uncann.obfuscation.limits import ArgumentError

_NOTE = "Also in `torch_npu.npu` and its `utils`. [The permutation is our own](obfuscation-service.md)"


def _refusing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        try:
            return function(*args, **kwargs)
        except ArgumentError as error:
            raise Refusal(INVALID, str(error)) from None

    return call


def _on_npu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Where "npu" is only another name, nothing translates it inside a kernel."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        npu = getattr(torch, "npu", None)
        return function(*args, **kwargs).to("npu" if hasattr(npu, "_on_host") else settings.backing())

    return call


for _name, (_real, _fake) in operators.KERNELS.items():
    if _name == "obfuscation_initialize":
        _real, _fake = _on_npu(_real), _on_npu(_fake)
    operators.define(library("npu"), _name, _refusing(_real), _refusing(_fake))
    OPERATORS.append(VendorOperator("npu", _name, settings.BOTH_CHIPS, _name == "obfuscation_calculate", _NOTE))


@functools.wraps(calls.obfuscation_initialize, ("__name__", "__doc__"))
def _initialize(*args: Any, **kwargs: Any) -> Tensor:
    return calls.obfuscation_initialize(*args, **kwargs).to("npu")


FUNCTIONS = {
    function.__name__: _refusing(function)
    for function in (_initialize, calls.obfuscation_calculate, calls.obfuscation_finalize)
}
"""For `torch_npu`. They are functions, as the vendor's are: an operator cannot tell a dtype from another's code."""

"""Puts the device, the operators and the constants behind the vendor's names."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

from uncann.ascend import device, dtypes, missing
from uncann.ascend.operators.registry import OPERATORS, VendorOperator

_OPERATOR_MODULES = ("mx", "norm", "swiglu", "mhc", "transformer", "vllm", "attention")


def operators() -> list[VendorOperator]:
    """All of the vendor's operators, registered."""
    for name in _OPERATOR_MODULES:
        importlib.import_module(f"uncann.ascend.operators.{name}")
    return OPERATORS


class _Namespace(torch._ops._OpNamespace):
    """`torch.ops.npu` and its kin."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(missing.explain(f"torch.ops.{self.name}.{name}")) from None


def fill_torch_npu(package: ModuleType) -> None:
    npu = device.create()
    for name, module in {"": npu, ".amp": npu.amp, ".random": npu.random}.items():
        sys.modules[f"torch.npu{name}"] = sys.modules[f"torch_npu.npu{name}"] = module
    for operator in operators():
        namespace = getattr(torch.ops, operator.namespace)
        namespace.__class__ = _Namespace
        if operator.namespace == "npu":
            setattr(package, operator.name, getattr(namespace, operator.name))
    vars(package).update(dtypes.CONSTANTS, __getattr__=missing.attribute_hook("torch_npu"))
    sys.meta_path.append(missing.ModuleFinder)

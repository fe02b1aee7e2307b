"""The vendor's operators: a folder for each family, and in it a file for each operator with its backward pass."""

import functools
import importlib
import pkgutil

from uncann.ascend.contract.definition import DEFINED, VendorOperator


@functools.cache
def definitions() -> list[type[VendorOperator]]:
    """Every operator's definition, in the order of their files.

    The kernels in a family's `cpu/` load when they are first needed.
    """
    for family in pkgutil.iter_modules(__path__, f"{__name__}."):
        package = importlib.import_module(family.name)
        for module in pkgutil.iter_modules(getattr(package, "__path__", []), f"{family.name}."):
            if not module.ispkg:
                importlib.import_module(module.name)
    return sorted(DEFINED, key=lambda operator: operator.__module__)

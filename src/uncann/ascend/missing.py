"""What a user is told about a vendor's name that uncann lacks."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, NoReturn

PACKAGES = ("torch_npu", "cann_ops_transformer", "acl", "torchair", "torch.npu")

_NO_TRITON = "No module named 'triton'. To run Triton kernels on npu tensors, install the extra uncann[triton]"


def explain(name: str) -> str:
    return f"uncann does not implement {name}. `uncann supported` and docs/ascend-support.md list what it does."


def attribute_hook(owner: str, *, loads_modules: bool = False) -> Callable[[str], Any]:
    """A module's `__getattr__`. It raises AttributeError, so `hasattr` stays false.

    With `loads_modules`, a package's own modules are imported when they are first named.
    """

    def find(name: str) -> Any:
        if name == "__path__":  # `from owner import absent` then asks `ModuleFinder`, and so is explained too
            return []
        if loads_modules and name[:2] != "__" and PathFinder.find_spec(f"{owner}.{name}", sys.modules[owner].__path__):
            return importlib.import_module(f"{owner}.{name}")
        raise AttributeError(explain(f"{owner}.{name}"))

    return find


def unimplemented(name: str, reason: str) -> Callable[..., NoReturn]:
    """A function that programs import whether or not they call it, and that cannot work here."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"uncann does not implement {name}: {reason}")

    return refuse


class ModuleFinder:
    """Goes last in `sys.meta_path`, and so is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        # An import statement gets the explanation. `importlib.util.find_spec` only asks, and gets its None.
        is_vendors = any(f"{name}.".startswith(f"{package}.") for package in PACKAGES)
        if (is_vendors or name == "triton") and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(explain(name)) if is_vendors else ModuleNotFoundError(_NO_TRITON, name=name)

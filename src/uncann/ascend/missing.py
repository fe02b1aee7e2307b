"""What a user is told about a vendor's name that uncann lacks."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

PACKAGES = ("torch_npu", "cann_ops_transformer", "acl", "torchair")


def explain(name: str) -> str:
    return f"uncann does not implement {name}. `uncann supported` and docs/ascend-support.md list what it does."


def attribute_hook(owner: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises AttributeError, so `hasattr` stays false."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(explain(f"{owner}.{name}"))

    return refuse


class ModuleFinder:
    """Goes last in `sys.meta_path`, and so is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        # An import statement gets the explanation. `importlib.util.find_spec` only asks, and gets its None.
        if name.partition(".")[0] in PACKAGES and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(explain(name))

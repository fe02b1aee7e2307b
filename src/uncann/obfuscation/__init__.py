"""Model obfuscation: a keyed shuffle of the hidden axis, made by a process that alone holds the keys.

That process passes through this module and must not load torch, so each name loads its module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uncann.obfuscation.client.calls import obfuscation_calculate, obfuscation_finalize, obfuscation_initialize
    from uncann.obfuscation.client.obfuscator import Obfuscator

__all__ = ["Obfuscator", "obfuscation_calculate", "obfuscation_finalize", "obfuscation_initialize"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "obfuscator" if name == "Obfuscator" else "calls"
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.client.{module}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)

"""`triton.runtime.libentry`, which only Triton-Ascend has."""

from collections.abc import Callable
from typing import Any

from uncann.ascend import missing


def libentry() -> Callable[[Any], Any]:
    """The vendor's decorator keeps a quicker cache of a kernel's specialisations. Triton's own serves here."""
    return lambda kernel: kernel


__getattr__ = missing.attribute_hook("triton.runtime.libentry")

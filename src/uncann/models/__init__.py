"""Hugging Face models on uncann's operators. Needs the `models` extra."""

from typing import TYPE_CHECKING, Any

from uncann.models.patching import patch
from uncann.models.recipe import Recipe

if TYPE_CHECKING:
    from uncann.models.loading import load

__all__ = ["Recipe", "load", "patch"]


def __getattr__(name: str) -> Any:
    """Import `load` when it is first used, since transformers takes seconds."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from uncann.models.loading import load

    return load

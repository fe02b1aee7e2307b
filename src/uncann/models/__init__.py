"""Hugging Face models on uncann's operators. Needs the `models` extra."""

from uncann.models.patching import patch
from uncann.models.recipe import Recipe

__all__ = ["Recipe", "patch"]

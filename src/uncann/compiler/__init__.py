"""`torch.compile(model, backend="uncann")`: Inductor, after a pass that swaps chains for fused operators."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)

from uncann.compiler.report import explain

__all__ = ["explain"]

_MORE_SPELLINGS: list[str] = []
"""Modules that add to the tables of `spellings`. They are slow to import, so the first compilation does that."""

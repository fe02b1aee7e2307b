"""Operator registration, and what kernels stand on."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)

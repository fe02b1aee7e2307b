"""Microscaling: the formats, `MXTensor`, and the operators that produce and consume it."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)

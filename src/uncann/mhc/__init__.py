"""Manifold-constrained hyper-connections (mHC): pre, Sinkhorn, post, the fused step, and modules."""

import torch  # noqa: F401 (under `uncann run`, torch imports the operators: none may be half imported by then)

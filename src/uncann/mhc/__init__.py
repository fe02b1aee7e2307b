"""Manifold-constrained hyper-connections (mHC): pre, Sinkhorn, post, the fused step, and modules."""

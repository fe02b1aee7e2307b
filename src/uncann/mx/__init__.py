"""Microscaling: the formats, `MXTensor`, and the operators that produce and consume it."""

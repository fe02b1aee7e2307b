"""Operator registration, and what kernels stand on."""

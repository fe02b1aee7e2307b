"""The mHC operators' CPU kernels."""

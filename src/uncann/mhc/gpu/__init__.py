"""The mHC kernels, in Triton."""

"""The MX kernels, in Triton."""

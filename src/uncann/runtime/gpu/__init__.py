"""What the Triton kernels stand on."""

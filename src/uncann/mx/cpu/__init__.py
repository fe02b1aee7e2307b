"""CPU kernels of the MX operators."""

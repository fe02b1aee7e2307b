"""The CPU kernels of a decoder layer for one token, and the plan that chains them."""

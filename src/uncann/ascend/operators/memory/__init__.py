"""# Memory

Tensors in a chosen format or in the host's memory, prefetching, and HANS, the lossless compression of floats with which
training frameworks keep activations and optimiser states.
"""

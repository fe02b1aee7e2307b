"""# Linear attention

In place of the keys and values so far, each head carries a state of a fixed size from token to token. The operators are
plain PyTorch, in float32, and round once. With CUDA tensors, a call waits for the device to read the lengths.
"""

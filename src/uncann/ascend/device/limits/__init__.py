"""The chip's limits on PyTorch's own operators.

`table` reads the facts in `data/`, and `rules` words them. `calls` checks a call, `kernels` puts that in front of the
device's operators, and `manual` lists it all.
"""

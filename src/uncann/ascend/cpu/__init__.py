"""CPU kernels for the functions of `uncann.ascend.layers`. No tensor that reaches them is empty."""

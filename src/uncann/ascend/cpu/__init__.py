"""CPU kernels that only the vendor's operators need: those of `uncann.ascend.layers`, and attention's."""

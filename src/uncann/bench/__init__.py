"""`uncann bench` and `uncann check`: speed beside the peers, and the kernels against the reference."""

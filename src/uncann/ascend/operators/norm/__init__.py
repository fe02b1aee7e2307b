"""# Norms

These run on the kernels of [uncann's own norms](../operators.md). Sums are in float32, and results are rounded once.
The fused norms take their dtype arguments, and lay out their scales, as the [quantisers](quant.md) do. The 910B lacks
those that quantise to MX.
"""

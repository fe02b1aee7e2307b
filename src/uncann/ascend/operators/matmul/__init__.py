"""# Matrix products

Products of quantised operands, of float activations with a quantised weight, and for each head or each expert of a
mixture. Both chips take int8 and int4. FP8, hifloat8, FP4 and MX scales need the Ascend 950. A dtype argument is a
`torch.dtype`, its number, or one of `torch_npu`'s constants. In C, the tensors carry their own dtypes, and the output's
is the dtype of the result.

Each `WeightNz` function takes its weight in [FRACTAL_NZ](format.md), and the others take that format or a plain one.
In PyTorch, a weight's format changes nothing.
"""

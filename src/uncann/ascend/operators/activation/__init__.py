"""# Activations

`x` is float16, bfloat16 or float32, with a rank of at most 8 and any strides, and a result has its dtype. The backward
operators take tensors of that one dtype.

All but FastGELU are gated: they cut `x` in two along `dim`, where its size must be even, and multiply one half by a
function of the other. Their result has the shape of a half.

On a CPU, SwiGLU has kernels of its own, which compile on first use. So has GeGLU, for 16-bit tensors whose GELU is not
rounded before the product. With CUDA tensors, or with `UNCANN_BACKEND=reference`, both are plain PyTorch, as the others
always are.
"""

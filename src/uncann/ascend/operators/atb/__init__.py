"""# ATB operators

These wrap the vendor's Ascend Transformer Boost library. They are in `torch.ops.atb`, and under the same names in
`torch_npu`. They are for inference, have no C form in CANN, and write their results to tensors that the caller brings.
Their schemas say so, and they work in a captured graph and under `torch.compile`. uncann runs each of them on both
chips, though the library has some of its attentions for only one, or for the 310P.

The attentions compute `softmax(scale_value * query @ key^T + mask) @ value`, in float32, on float16 or bfloat16
tensors. In a shape, B is the number of sequences and T that of their tokens, which are packed one sequence after
another. N is `num_heads`, D the size of a head and Dv that of a value's. Nkv is `num_kv_heads`, which divides N, or N
if that is 0. Rows of `out` that belong to no sequence, or that see no key, become zeros.

Lengths are int32, and are not running totals. They may be CPU tensors beside those of the npu, and a graph then keeps
the values that they had when it was captured.

A paged cache is [blocks, block_size, Nkv, D]. Token `s` of sequence `b` is row `s % block_size` of block
`block_table[b, s // block_size]`. The table is int32, and an entry that is used must lie within the cache. A cache may
also be [NZ](cache.md), which is [blocks, Nkv * D / 16, block_size, 16]. Where a shape fits both, the format FRACTAL_NZ
says that it is NZ.
"""

"""# Caches

A paged cache keeps the keys or values of all sequences in blocks of `block_size` tokens. A token's *slot* is
`block * block_size + row`. In a shape, T is the number of tokens, N the number of heads and D their size. C
elements take 32 bytes.

| Layout | A block holds |
|---|---|
| ND | Its tokens one after another: [block_size, N, D] |
| NZ | The first 32 bytes of every token, then the next 32, and so on: [N * D / C, block_size, C] |

A cache is written where it lies, whatever its strides, so a call costs by its tokens and never by the size of the
cache. A negative slot is padding, and its token is skipped. A slot past the end raises an error before anything is
written, where the chip would write outside the cache. If two tokens have the same slot, which of them stays is
undefined. While a CUDA graph is captured no value can be read, so a slot past the end is then skipped too.

The operators that write in place say so in their schemas, and work in a captured graph and under `torch.compile`. A
`_functional` form returns updated copies instead.
"""

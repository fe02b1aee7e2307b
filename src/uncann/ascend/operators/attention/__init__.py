"""# Attention

`npu_fusion_attention` is for training, and is what transformers' `flash_attention_2` calls on an npu.
`npu_fused_infer_attention_score` is for inference, with an optional paged cache. Both compute in float32 and round
once. Key and value may have fewer heads than the query, and the value may have another head size. The memory that they
need beyond the operands and their gradients is linear in the sequence length, but for a float32 copy of the gradient of
a whole `pse`.

## Layouts

A layout's letters are the batch (`B`), the sequence (`S`), the heads (`N`), the head size (`D`), `H = N * D`, and the
tokens of all sequences (`T`). `Sq` and `Skv` are the lengths of the query and of the key.

A packed layout, which is one with `T`, needs the running totals of the lengths. A repeated total is an empty sequence,
trailing zeros are unused slots, and tokens after the last total give zeros. In the shape of a mask, `B` is then the
number of sequences, and `Sq` and `Skv` are the longest lengths.

## Masks

Unlike in PyTorch's attention, `scale` defaults to 1, **true in `atten_mask` hides a key**, and a mask's query dimension
is not broadcast. Without a mask, attention is full whatever the mode. The window's two sides are called `pre_tockens`
and `next_tockens` in training, and `pre_tokens` and `next_tokens` in inference.

| `sparse_mode` | Query `i` sees key `j` where | `atten_mask` |
|---|---|---|
| 0 | The mask is false, and `i - pre_tokens <= j <= i + next_tokens` | A whole mask, with a flag for each score |
| 1 | The mask is false | A whole mask |
| 2 | `j <= i` | The triangle |
| 3 | `j <= i + Skv - Sq`, with each sequence's own lengths | The triangle |
| 4 | The window of mode 0 holds, around `i + Skv - Sq` | The triangle |
| 5, in training | The mask is false. It should hide what mode 6 does | A whole mask |
| 6, in training | `j < prefix[b]`, or mode 3 holds | `[3072, 2048]`: the triangle, over a rectangle |
| 7, in training with TND | Mode 4 holds in the last sequence, and mode 3 in the others | The triangle |
| 8, in training with TND | Mode 4 holds in the first sequence, and mode 2 in the others | The triangle |

The triangle is `[2048, 2048]` whatever the lengths, and is true above its diagonal. It may have leading dimensions of
1: two in training, and one or two in inference. uncann checks only its shape and its top left corner.

## What runs

- On the CPU, a forward pass without dropout runs uncann's flash attention. It keeps each row's largest score, skips
  what lies outside the band, and reads a paged cache in place. It multiplies in float32, so it does not use a CPU's
  bfloat16 matrix units.
- Quantised operands, an NZ cache, a shared prefix, padding on the left and a tree mask are first copied a sequence at a
  time, and dequantised to float32.
- On the CPU, a backward pass without `pse` or dropout runs PyTorch's flash attention, if the attention is full, is
  causal from the top left, or has a whole mask.
- Other calls, sparse mode 6, a `pse` that is not whole, all calls on a GPU, and a forward pass under
  `UNCANN_BACKEND=reference` run as float32 matrix products in plain PyTorch, over 128 queries at a time.

For speeds, see [Benchmarks](../benchmarks.md#overheads).
"""

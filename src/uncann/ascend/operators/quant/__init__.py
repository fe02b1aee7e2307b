"""# Quantisers

The MX operators run the kernels of [uncann's own functions](../operators.md), with the same
[arithmetic](../numerics.md). The quantisers with float scales are plain PyTorch. Only the cast has a gradient.

In PyTorch, a dtype argument takes a `torch.dtype`, PyTorch's number for it, or a `torch_npu` constant. In C it takes
aclnn's number, which is the constant less 256. aclnn's numbers mean something else in PyTorch.

| `torch_npu.` | Constant | PyTorch's number | Tensor |
|---|---|---|---|
| `float8_e5m2`, `float8_e4m3fn` | 291, 292 | 23, 24 | That dtype |
| `float4_e2m1fn_x2`, `float4_e1m2fn_x2` | 296, 297 | 45, none | uint8, with the last dimension halved |
| `hifloat8` | 290 | None | uint8 |
| `float32`, `float16`, `bfloat16` | 256, 257, 283 | 6, 5, 15 | That dtype |

The operators that quantise to MX, but for the grouped one, have `dst_type=296`, so **the default format is FP4**.

`mxscale` holds the scales in pairs. For `B` blocks along `axis`, it has `ceil(B / 2)` entries there, and a further last
dimension of 2. So for values of `[P, A, Q]` and `axis=1`, block `j` of column `q` is at `[p, j // 2, q, j % 2]`. A
spare entry is 0. The dtype is uint8 in PyTorch, and `ACL_FLOAT8_E8M0` in C.

hifloat8 is the 950's tapered float. It has 3 bits of mantissa from 2^-3 to 2^4, and fewer further out, from 2^-22 up to
32768. Its rounding `"round"` takes ties away from zero. `"hybrid"` does so from 2^-3 to 2^4, and elsewhere rounds
stochastically, with the last 14 bits of the float32 value as the threshold.

A call outside the conditions that an operator's section states gets the status 161002.
"""

"""The inference operator, `npu_fused_infer_attention_score`, and the query for its workspace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    DType,
    Holding,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    checks,
    limit,
    normal,
    vendor,
)
from uncann.ascend.operators.attention import infer_forms
from uncann.ascend.operators.attention.base import triangle
from uncann.ascend.operators.attention.inference import MISSING, InferenceAttention
from uncann.ascend.operators.attention.serving import Serving
from uncann.ascend.settings import ASCEND_910B, ASCEND_950, ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, TILING

_ADAPTER = "op-plugin: op_plugin/ops/opapi/FusedInferAttentionScoreKernelNpuOpApi.cpp"
_PAGE = "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_fused_infer_attention_score.md"
_FOLDER = "ops-transformer: attention/fused_infer_attention_score"
_V5_PAGE = f"{_FOLDER}/docs/aclnnFusedInferAttentionScoreV5.md at 05b365c716"
_MASK_CHECKS = f"{_FOLDER}/op_host/checkers/mask_checker.cpp at 141ecb8734"
_FEATURE_CHECKS = f"{_FOLDER}/op_host/fused_infer_attention_score_tiling_check_feature.cpp at c29bc10"

_OPERANDS = ("query", "key", "value")


def _sample(layout: str, query: tuple[int, ...], key: tuple[int, ...], /, **arguments: Any) -> Sample:
    dtype, in_c = arguments.pop("dtype", torch.bfloat16), arguments.pop("in_c", {})
    tensors = {role: normal(*shape, dtype=dtype) for role, shape in zip(_OPERANDS, (query, key, key), strict=True)}
    if "exceeds" in arguments or "block_table" in arguments:
        arguments["antiquant_mode"] = 0  # which the second version lacks, so that these are not made twice
    lists = {"key": [tensors["key"]], "value": [tensors["value"]]}
    return Sample(tensors, input_layout=layout, heads=2, scale=0.3, in_c=lists | in_c, **arguments)


@vendor(*infer_forms.FORMS)
class FusedInferAttentionScore(Serving):
    """`out = softmax(mask(scale * query @ key.T)) @ value`, for each head, with an optional paged cache.

    The layout is BSH, BSND, BNSD, NSD, TND or NTD. In BSH_BNSD, BSND_BNSD, BNSD_BSND, BSH_NBSD, BSND_NBSD, BNSD_NBSD,
    TND_NTD and NTD_TND, the second half is the output's layout. `num_key_value_heads` must be given where it differs
    from `num_heads`. `inner_precise` changes no result here.

    The second result is the log-sum-exp. With `softmax_lse_flag` it is float32 `[B, N, Sq, 1]`, or `[T, N, 1]` in a
    packed layout. Without the flag it is empty. A query that sees no key gives an output of zeros and a log-sum-exp of
    **positive** infinity, which is the vendor's mark for a row that is not valid.

    | Layout | `actual_seq_lengths` | `actual_seq_lengths_kv` |
    |---|---|---|
    | Packed | Running totals | Running totals; with a paged cache, each sequence's length |
    | The others | Each sequence's length, or None | Each sequence's length, or None without a paged cache |

    In the other layouts, one length serves the whole batch, and lengths beyond the batch are not read. Queries after a
    sequence's length see no key.

    A mask is bool, int8 or uint8. A whole one is `[B or 1, 1, Sq, Skv]`, `[B or 1, Sq, Skv]` or `[Sq, Skv]`, and may
    have more rows and columns than that. **On the 910B, one query in a layout that is not packed is a special case:**
    `sparse_mode`, `pre_tokens`, `next_tokens` and `actual_seq_lengths` have no effect, and a mask of rank 2 is
    `[B, Skv]`. The chip's kernel makes one exception: in BSH, with a paged cache and no mask, a positive `pre_tokens`
    is a sliding window, and the query sees only that many of the last keys.

    A paged cache is `[blocks, block_size, Nkv * D]`, `[blocks, Nkv, block_size, D]` or, in the NZ layout,
    `[blocks, Nkv, D / D0, block_size, D0]`. The 910B does not take the second with BSH or BSND. Token `s` of sequence
    `b` is row `s % block_size` of block `block_table[b, s // block_size]`. The table is int32, and an entry that is
    used must lie within the cache. Other entries and rows are never read into a result. `block_size` is read only with
    a `block_table`. A call costs by the tokens that it attends to, whatever the cache's size and strides.

    | Argument | What it is |
    |---|---|
    | `query_rope`, `key_rope` | Further columns of query and key, in their layouts. `key_rope` is paged as key is |
    | `learnable_sink` | `[N]`: one more logit in each row's softmax, which is not scaled and has no value |
    | `pse_shift` | `[B or 1, N, Sq or 1, Skv]` or larger. It is added **after** scaling |
    | `key_shared_prefix`, `value_shared_prefix` | Tokens before each sequence's own, with a batch of 1 |
    | `actual_shared_prefix_len` | A list of one number: how many of those are used |
    | `query_padding_size`, `kv_padding_size` | int64 `[1]`: each sequence ends this many tokens before the last |

    Masks, `pse_shift` and scales count the prefix and the padding among the tokens. Padding takes effect only with the
    sequences' lengths, and then sparse mode 0 has no window. Sparse mode 9 is for a tree of drafts, with rope parts or
    an NZ cache. Its mask covers each sequence's last `Sq` keys, and is `[B, Sq, Sq]` or, in a packed layout, each
    sequence's square in turn as one flat tensor.

    **A quantised cache** holds int8, or int4 in int32. On the 950 it may also hold FP8, hifloat8 or 4-bit floats, and
    `key_dtype` and `value_dtype` name what uint8 holds. A key or a value is `(code + offset) * scale`, and only
    integers take an offset. `antiquant_scale` and `antiquant_offset` hold the key's and the value's along a first
    dimension of 2, in mode 0 or 1. The separate ones take precedence.

    | `key_antiquant_mode`, `value_antiquant_mode` | A scale for each | Its shape |
    |---|---|---|
    | 0 | Tensor, or channel | Any with 1 or `Nkv * D` numbers |
    | 1 | Token | `[B, Skv]` or `[1, B, Skv]` |
    | 2 | Head | `[Nkv]` |
    | 3 | Token and head | `[B, Nkv, Skv]` |
    | 4 | Slot of a paged cache | `[blocks, block_size]` |
    | 5 | Slot and head | `[blocks, Nkv, block_size]` |
    | 6 | 32 channels of 4-bit floats | E8M0 `[1, B, Nkv, Skv, D / 32]` |

    **A quantised query** holds what its cache does, and is scaled in one of three ways.

    - int8 with `dequant_scale1`, `quant_scale1` and `dequant_scale2`, which are single numbers. The first scales the
      scores, and the product of the others scales the output.
    - `query_quant_mode` 3, where `dequant_scale_query` has a float32 for each token and head. It and the key's scale
      **multiply the rope parts too**. With a paged cache, mode 3 for the key means mode 5.
    - `query_quant_mode` 6, which is MXFP8 in TND, with modes 6 for the key and 8 for the value. Its E8M0 scales leave
      the rope parts alone, and have the shapes below.

    Unless `out_dtype` says otherwise, the output then has the rope parts' dtype, or else float16.

    | MXFP8's scale of | Without paging | In `P` blocks of `size` tokens | The same in NZ |
    |---|---|---|---|
    | Query | `[T, N, D/64, 2]` or `[Nkv, T, N/Nkv, D/64, 2]` | The same | The same |
    | Key | `[T, Nkv, D/64, 2]` | `[P, Nkv, size, D/64, 2]` | `[P, Nkv, size/16, D/64, 16, 2]` |
    | Value | `[sum(ceil(Skv/64)), Nkv, D, 2]` | `[P, Nkv, size/64, D, 2]` | `[P, Nkv, D/16, size/64, 16, 2]` |

    The chip also rounds the probabilities to the query's type, tile by tile. uncann does not, so its result is the
    more exact, and with FP8 `quant_scale1` changes nothing.

    **A quantised result** is `round(out * quant_scale2 + quant_offset2)`, saturated. Each holds 1 or `N * D` numbers.
    It is int8 or, on the 950, the FP8 or hifloat8 that `out_dtype` names. A query that sees no key still gives zeros.

    The second version is the same operator. It has no shared prefix, padding or joint scales, and renames these:

    | First version | Second version |
    |---|---|
    | `num_heads`, `scale`, `softmax_lse_flag` | `num_query_heads`, `softmax_scale`, `return_softmax_lse` |
    | `actual_seq_lengths`, `actual_seq_lengths_kv` | `actual_seq_qlen`, `actual_seq_kvlen` |
    | `key_antiquant_scale`, `_offset`, `_mode` | `dequant_scale_key`, `dequant_offset_key`, `key_quant_mode` |
    | `value_antiquant_scale`, `_offset`, `_mode` | `dequant_scale_value`, `dequant_offset_value`, `value_quant_mode` |
    | `quant_scale1`, `quant_scale2`, `quant_offset2` | `quant_scale_p`, `quant_scale_out`, `quant_offset_out` |

    The overload `.out`, which graph capture uses, fills and returns the two tensors of `out`. Without the flag, it
    leaves the second alone, whatever its shape and dtype. It does not use `workspace`.

    In C, `key` and `value` are lists. Each holds one tensor or, for BSH, BSND and BNSD without paging, one tensor with
    a batch of 1 for each sequence.

    ```python
    query, cache = torch.randn(2, 4, 128).half().npu(), torch.randn(8, 128, 128).half().npu()
    table = torch.tensor([[3, 5], [0, 0]], dtype=torch.int32).npu()
    out, _ = torch_npu.npu_fused_infer_attention_score(
        query, cache, cache, input_layout="TND", num_heads=4, num_key_value_heads=1, scale=128**-0.5,
        block_table=table, block_size=128, actual_seq_lengths=[1, 2], actual_seq_lengths_kv=[200, 31],
    )
    ```
    """

    sources = (
        _ADAPTER,
        _PAGE,
        "pytorch: torchnpugen/custom_functions.py",
        _FOLDER,
        "ops-transformer: attention/incre_flash_attention",
        "ops-transformer: attention/prompt_flash_attention/op_kernel",
        _V5_PAGE,
        _ADAPTER.replace("ScoreKernel", "ScoreV2Kernel"),
        _PAGE.replace(".md", "_v2.md"),
        f"{_FOLDER}/tests/pytest/fia_fullquant_mla_test at 5a79b9116f",
        f"{_FOLDER}/tests/pytest/fia_fullquant_mxfp8_test at 608334250d",
        _MASK_CHECKS,
    )
    missing = MISSING
    in_place = {"attention_out": _OPERANDS}

    workspace: Tensor | None = None
    out: list[Tensor] | None = None
    # These are for kinds of `pse_shift` that the chip refuses.
    pse_type: int = 0
    q_start_idx: list[int] | None = None
    kv_start_idx: list[int] | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("pse_type", (0,))
        out, lse = self.plan_results(given)
        if self.form.out_roles and not given.in_c:  # its caller knows them as the members of `out`
            for index, role, spec in [(0, "attention_out", out), (1, "softmax_lse", lse)][: 1 + self.softmax_lse_flag]:
                checks.check_dtype(f"out[{index}]", given[role], (spec.dtype,))
                checks.check_shape(f"out[{index}]", given[role], spec.shape)
        return {"attention_out": out, "softmax_lse": lse if self.softmax_lse_flag else Placeholder((0,), lse.dtype)}

    def compute(self, attention_out: Tensor, softmax_lse: Tensor | None) -> None:
        self.fill(attention_out, softmax_lse)

    @limit(_PAGE)
    def operand_dtype(self, given: Operands) -> None:
        """Query, key and value are float16 or bfloat16, unless they are quantised."""
        if self.has_plain_query:
            given.check_dtype(HALVES, "query")

    @limit(_V5_PAGE)
    def rope_sizes(self, given: Operands) -> None:
        """The rope parts have a head size of 64, beside one of 128 or 512. In MXFP8 that may be 64 too."""
        if self.rope_width and self.rope_width != 64:
            raise given.refusal("query_rope", "must have a head size of 64", self.rope_width, TILING)
        if self.rope_width and (width := self.geometry.query.width) not in (128, 512) and self.query_quant_mode != 6:
            raise given.refusal("query", "must have a head size of 128 or 512 with rope parts", width, TILING)

    @limit(_ADAPTER)
    def layout_case(self, given: Operands) -> None:
        """`input_layout` is in capital letters."""
        if not self.input_layout.isupper():
            raise given.refusal("input_layout", "must be in capital letters", repr(self.input_layout))

    @limit(_PAGE)
    def head_size(self, given: Operands) -> None:
        """The head size is at most 512."""
        for role, sizes in (("query", self.geometry.query), ("value", self.geometry.value)):
            if sizes.width > 512:
                raise given.refusal(role, "must have a head size of at most 512", sizes.width, TILING)

    @limit(_MASK_CHECKS, chips=ONLY_950)
    def mode_without_mask(self, given: Operands) -> None:
        """Without a mask, `sparse_mode` is 0."""
        if self.atten_mask is None:
            given.check_option("sparse_mode", (0,), f"without {given.name('atten_mask')}", status=TILING)

    @limit(_MASK_CHECKS, chips=ONLY_950)
    def whole_mask_shape(self, given: Operands) -> None:
        """A whole mask has rank 3 or 4, and is the same for every head."""
        mask = self.whole_mask()
        if mask is not None and (self.mask_dims == (0, 1) or mask.shape[1] != 1):
            expected = "shape must be [B or 1, Sq, Skv] or [B or 1, 1, Sq, Skv]"
            raise given.refusal("atten_mask", expected, list(given["atten_mask"].shape), TILING)

    @limit(_V5_PAGE, chips=ONLY_950)
    def empty_window(self, given: Operands) -> None:
        """In sparse modes 0 and 4, `pre_tokens + next_tokens` is not negative."""
        if self.mode in (0, 4) and self.pre_tokens + self.next_tokens < 0:
            expected = f"must be at least -{given.name('next_tokens')}, {-self.next_tokens}"
            raise given.refusal("pre_tokens", expected, self.pre_tokens, TILING)

    @limit(_V5_PAGE, chips=ONLY_950)
    def paged_block_size(self, given: Operands) -> None:
        """A paged cache's `block_size` is a multiple of 16, and at most 1024."""
        if self.block_table is not None and (self.block_size % 16 or self.block_size > 1024):
            raise given.refusal("block_size", "must be a multiple of 16, and at most 1024", self.block_size, TILING)

    @limit(_V5_PAGE, chips=ONLY_950)
    def packed_totals(self, given: Operands) -> None:
        """In a packed layout, the last running total is the number of tokens."""
        totals = {"query_lengths": self.geometry.query.tokens}
        if self.block_table is None:
            totals["key_lengths"] = self.geometry.key.tokens
        for role, tokens in totals.items() if self.is_packed else ():
            if given[role][-1] != tokens:
                raise given.refusal(role, f"must end with the number of tokens, {tokens}", given[role], TILING)

    @limit(_FEATURE_CHECKS, chips=ONLY_910B)
    def query_total(self, given: Operands) -> None:
        """In TND, the query's last running total is its number of tokens."""
        if self.layout == "TND" and (lengths := given["query_lengths"])[-1] != (tokens := self.geometry.query.tokens):
            raise given.refusal("query_lengths", f"must end with the number of tokens, {tokens}", lengths, TILING)

    @staticmethod
    def samples() -> Iterator[Sample]:
        batch, packed = ("BNSD", (2, 2, 3, 8), (2, 2, 5, 8)), ("TND", (4, 2, 8), (7, 2, 8))
        paging: dict[str, Any] = {"query_lengths": [1, 4], "key_lengths": [20, 3], "num_key_value_heads": 1}
        paging["block_table"] = torch.tensor([[2, 0], [1, -1]], dtype=torch.int32)
        causal: dict[str, Any] = {"atten_mask": triangle(), "sparse_mode": 3, "softmax_lse_flag": True}
        yield _sample(*batch, atten_mask=normal(2, 4, 6) > 0.5, key_lengths=[4], next_tokens=1)
        yield _sample("TND_NTD", (4, 2, 8), (3, 16, 8), block_size=16, **paging, **causal)
        yield _sample(*batch, out=[normal(2, 2, 3, 8), normal(1)], workspace=torch.empty(0))
        decoding = _sample("BSH", (2, 1, 16), (2, 5, 16), chip=ASCEND_910B, key_lengths=[5, 2], next_tokens=0)
        decoding.arguments["atten_mask"] = normal(2, 5) > 0.5
        lists = {role: [decoding.arguments[role][:1], decoding.arguments[role][1:, :2]] for role in ("key", "value")}
        decoding.in_c = lists | {"key_lengths": None}
        yield decoding
        on_950: dict[str, Any] = {"chip": ASCEND_950}
        scales = {
            "key_antiquant_scale": normal(2, 8),
            "value_antiquant_scale": normal(2, 8),
            "quant_scale2": torch.ones(1),
        }
        for name in ("int4", "hifloat8"):
            stored = torch.randint(64, (2, 2, 5, 4 if name == "int4" else 8), dtype=torch.uint8)
            in_c = {
                "key": [Holding(stored, name)],
                "value": [Holding(stored, name)],
                "key_dtype": ...,
                "value_dtype": ...,
            }
            caches = {"key": stored, "value": stored, "key_dtype": DType(name), "value_dtype": DType(name)}
            yield _sample(*batch, **on_950, **scales, **caches, in_c=in_c)
        ropes = {"query_rope": normal(2, 2, 3, 8), "key_rope": normal(2, 2, 5, 8)}
        yield _sample(*batch, **on_950, **ropes, exceeds="rope_sizes")
        yield _sample(*batch, **on_950, dtype=torch.float32, exceeds="operand_dtype")
        yield _sample("bnsd", *batch[1:], **on_950, exceeds="layout_case")
        yield _sample("NSD", (2, 1, 520), (2, 2, 520), **on_950, exceeds="head_size")
        yield _sample(*batch, **on_950, sparse_mode=3, exceeds="mode_without_mask")
        yield _sample(*batch, **on_950, atten_mask=normal(3, 5) > 0.5, exceeds="whole_mask_shape")
        yield _sample(
            *batch, **on_950, atten_mask=normal(1, 3, 5) > 0, pre_tokens=-2, next_tokens=1, exceeds="empty_window"
        )
        yield _sample("TND", (4, 2, 8), (3, 10, 8), **on_950, block_size=10, **paging, exceeds="paged_block_size")
        yield _sample(*packed, **on_950, query_lengths=[1, 3], key_lengths=[2, 7], exceeds="packed_totals")
        yield _sample(*packed, chip=ASCEND_910B, query_lengths=[1, 3], key_lengths=[2, 7], exceeds="query_total")
        yield _sample(*batch, **on_950, key_lengths=[6, 5], refused=(INVALID, "key_lengths"))
        yield _sample(*batch, **on_950, query_rope=normal(2, 2, 3, 8), refused=(INVALID, "key_rope"))


@vendor(*infer_forms.WORKSPACES)
class FusedInferAttentionScoreWorkspace(InferenceAttention):
    """The workspace for `npu_fused_infer_attention_score.out`, whose other arguments it takes and checks.

    It is an empty tensor of the query's dtype, since uncann needs none.

    ```python
    query, key, value = torch.randn(3, 1, 4, 128).half().npu()
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(query, key, value)
    out = [torch.empty_like(query), torch.empty(1).npu()]
    torch_npu.npu_fused_infer_attention_score.out(query, key, value, workspace=workspace, out=out)
    ```
    """

    sources = (_ADAPTER,)
    missing = MISSING

    def plan(self, given: Operands) -> Outputs:
        self.plan_results(given)
        return {"workspace": Spec((0,), self.query.dtype)}

    def compute(self, workspace: Tensor) -> None:
        """Do nothing: the workspace is empty."""

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield _sample("BSH", (2, 1, 16), (2, 5, 16))
        yield _sample("BSH", (2, 1, 16), (3, 5, 16), refused=(INVALID, "key"))

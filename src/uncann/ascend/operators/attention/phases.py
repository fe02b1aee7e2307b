"""The 910B's older operators for the two phases: `npu_prompt_flash_attention` and `npu_incre_flash_attention`."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, C, Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.attention.base import triangle
from uncann.ascend.operators.attention.infer_forms import join_lists
from uncann.ascend.operators.attention.serving import Serving
from uncann.ascend.settings import ONLY_910B
from uncann.ascend.status import INVALID, TILING

_ADAPTER = "op-plugin: op_plugin/ops/opapi/FlashAttentionKernelNpuOpApi.cpp"
_PAGES = "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-"
_HIGH_PRECISION = 10
"""What torch_npu's `sparse_mode` for the prompt may have added to it, to ask for high precision."""

_TENSORS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None, Tensor? atten_mask=None, "
    "Tensor? pse_shift=None"
)
_ROLES_IN_C = {
    "numHeads": "heads",
    "scaleValue": "scale",
    "actualSeqLengthsKv": "key_lengths",
    "deqScale1": "dequant_scale1",
    "deqScale2": "dequant_scale2",
    "blocktable": "block_table",
}
_C_MASKS = "pseShift?, attenMask?, const aclIntArray* actualSeqLengths?"
_C_PROMPT = f"query, key, value, {_C_MASKS}"
_C_PROMPT_SCALES = (
    "const aclIntArray* actualSeqLengthsKv?, deqScale1?, quantScale1?, deqScale2?, quantScale2?, quantOffset2?"
)
_C_PROMPT_OPTIONS = (
    "int64_t numHeads, double scaleValue, int64_t preTokens, int64_t nextTokens, const char* inputLayout, "
    "int64_t numKeyValueHeads"
)
_C_STEP = f"query, const aclTensorList* key, const aclTensorList* value, {_C_MASKS}"
_C_STEP_SCALES = "dequantScale1?, quantScale1?, dequantScale2?, quantScale2?, quantOffset2?"
_C_STEP_CACHE = "antiquantScale?, antiquantOffset?, blocktable?"
_C_STEP_OPTIONS = "int64_t numHeads, double scaleValue, const char* inputLayout, int64_t numKeyValueHeads"
_C_STEP_PAGING = "int64_t blockSize, int64_t innerPrecise"


def _c(stem: str, *parameters: str) -> C:
    """A C form. The first two versions take `pseShift`, and do not read it."""
    text, is_prompt = ", ".join(parameters), stem.startswith("Prompt")
    roles = {role: name for name, role in _ROLES_IN_C.items() if name in re.findall(r"\w+", text)}
    roles["query_lengths" if is_prompt else "key_lengths"] = "actualSeqLengths"
    roles["pse_shift" if "innerPrecise" in text else "padding_mask"] = "pseShift"
    options: dict[str, Any] = roles | {"adapt": None if is_prompt else join_lists}
    return C(f"{stem}({text}, attentionOut)", **options)


def _without_precision(call: Any, given: Operands) -> None:
    if call.sparse_mode in range(_HIGH_PRECISION, _HIGH_PRECISION + 5):
        call.sparse_mode -= _HIGH_PRECISION


class _Phase(Serving):
    chips = ONLY_910B
    layouts: ClassVar[tuple[str, ...]]

    padding_mask: Tensor | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("input_layout", self.layouts)
        out, _ = self.plan_results(given)
        if (width := self.geometry.query.width) > 512:
            raise given.refusal("query", "must have a head size of at most 512", width, TILING)
        if not self.is_packed and self.geometry.value.width != width:
            raise given.refusal("value", f"must have the head size of query, {width}", self.geometry.value.width)
        return {"attention_out": out}

    def compute(self, attention_out: Tensor) -> None:
        self.fill(attention_out)


@vendor(
    Torch(
        f"npu_prompt_flash_attention({_TENSORS}, int[]? actual_seq_lengths=None, Tensor? deq_scale1=None, "
        "Tensor? quant_scale1=None, Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
        "int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, "
        'str input_layout="BSH", int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) '
        "-> Tensor",
        adapt=_without_precision,
        heads="num_heads",
        scale="scale_value",
        query_lengths="actual_seq_lengths",
        key_lengths="actual_seq_lengths_kv",
        dequant_scale1="deq_scale1",
        dequant_scale2="deq_scale2",
    ),
    _c("PromptFlashAttention", _C_PROMPT, _C_PROMPT_OPTIONS),
    _c("PromptFlashAttentionV2", _C_PROMPT, _C_PROMPT_SCALES, _C_PROMPT_OPTIONS, "int64_t sparseMode"),
    _c(
        "PromptFlashAttentionV3",
        _C_PROMPT,
        _C_PROMPT_SCALES,
        _C_PROMPT_OPTIONS,
        "int64_t sparseMode, int64_t innerPrecise",
    ),
)
class PromptFlashAttention(_Phase):
    """`npu_fused_infer_attention_score` for a prompt, without a paged cache or the log-sum-exp.

    The layout is BSH, BSND, BNSD, BNSD_BSND or TND. Query, key and value are all float16, bfloat16 or int8. Only in TND
    may the value have another head size. `deq_scale1` and `deq_scale2` are that operator's `dequant_scale1` and
    `dequant_scale2`. **`next_tokens` defaults to 0**, so a whole mask in sparse mode 0 is also made causal.

    In PyTorch, sparse modes 10 to 14 are modes 0 to 4. `padding_mask` is reserved and is not read, and nor is
    `pseShift` in the first two C forms.

    ```python
    query, key, value = torch.randn(3, 1, 4, 32, 64).half().npu()
    if "910" in torch.npu.get_device_name():
        out = torch_npu.npu_prompt_flash_attention(query, key, value, num_heads=4, input_layout="BNSD")
    ```
    """

    sources = (_ADAPTER, f"{_PAGES}npu_prompt_flash_attention.md", "ops-transformer: attention/prompt_flash_attention")
    layouts = ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND")
    has_decoding_kernel = False

    next_tokens: int = 0

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((*HALVES, torch.int8), "query")
        given.check_dtype((self.query.dtype,), "key", "value")
        given.check_option("sparse_mode", range(5))
        return super().plan(given)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"query": normal(2, 3, 32), "key": normal(2, 5, 32), "value": normal(2, 5, 32), "heads": 2}
        yield Sample(common, query_lengths=[3, 2], atten_mask=normal(3, 5) > 0.5)
        yield Sample(common, pse_shift=normal(1, 2, 3, 5), atten_mask=triangle(), sparse_mode=3)
        yield Sample(common, sparse_mode=5, inner_precise=0, refused=(INVALID, "sparse_mode"))


@vendor(
    Torch(
        f"npu_incre_flash_attention({_TENSORS}, SymInt[]? actual_seq_lengths=None, Tensor? antiquant_scale=None, "
        "Tensor? antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, "
        "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
        "Tensor? quant_offset2=None, Tensor? kv_padding_size=None, int num_heads=1, float scale_value=1.0, "
        'str input_layout="BSH", int num_key_value_heads=0, int block_size=0, int inner_precise=1) -> Tensor',
        heads="num_heads",
        scale="scale_value",
        key_lengths="actual_seq_lengths",
    ),
    _c("IncreFlashAttention", _C_STEP, _C_STEP_OPTIONS),
    _c("IncreFlashAttentionV2", _C_STEP, _C_STEP_SCALES, _C_STEP_OPTIONS),
    _c("IncreFlashAttentionV3", _C_STEP, _C_STEP_SCALES, _C_STEP_CACHE, _C_STEP_OPTIONS, _C_STEP_PAGING),
    _c(
        "IncreFlashAttentionV4",
        _C_STEP,
        _C_STEP_SCALES,
        _C_STEP_CACHE,
        "kvPaddingSize?",
        _C_STEP_OPTIONS,
        _C_STEP_PAGING,
    ),
)
class IncreFlashAttention(_Phase):
    """`npu_fused_infer_attention_score` for one query in each sequence, without the log-sum-exp.

    The layout is BSH, BSND or BNSD, and the query is float16 or bfloat16. **`actual_seq_lengths` holds the keys'
    lengths.** An int8 cache takes `antiquant_scale` in mode 0. `padding_mask` is reserved and is not read, and nor is
    `pseShift` in the first two C forms.

    ```python
    query, (key, value) = torch.randn(2, 1, 256).half().npu(), torch.randn(2, 2, 40, 256).half().npu()
    if "910" in torch.npu.get_device_name():
        out = torch_npu.npu_incre_flash_attention(query, key, value, num_heads=4, actual_seq_lengths=[40, 9])
    ```
    """

    sources = (_ADAPTER, f"{_PAGES}npu_incre_flash_attention.md", "ops-transformer: attention/incre_flash_attention")
    layouts = ("BSH", "BSND", "BNSD")

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(HALVES, "query")
        outputs = super().plan(given)
        if (tokens := self.geometry.query.tokens) != 1:
            raise given.refusal("query", "must have one token for each sequence", tokens, TILING)
        return outputs

    @staticmethod
    def samples() -> Iterator[Sample]:
        cache = normal(2, 5, 32)
        common = {"key": cache, "value": cache, "heads": 2, "key_lengths": [5, 2]}
        lists = {"key": [cache], "value": [cache]}
        yield Sample(common, query=normal(2, 1, 32), in_c=lists)
        yield Sample(common, query=normal(2, 2, 32), block_size=0, in_c=lists, refused=(TILING, "query"))

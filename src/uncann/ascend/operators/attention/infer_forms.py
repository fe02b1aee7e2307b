"""The forms of the inference operator, in PyTorch and in C."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Torch
from uncann.ascend.contract.checks import check_dtype, check_shape
from uncann.ascend.settings import ONLY_910B, ONLY_950
from uncann.ascend.status import INVALID, WRONG_CHIP, Refusal

_NAME = "npu_fused_infer_attention_score"
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, "
    "Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, "
    'float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, "
    "int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
_IN_TORCH: dict[str, Any] = {
    "heads": "num_heads",
    "query_lengths": "actual_seq_lengths",
    "key_lengths": "actual_seq_lengths_kv",
}
_V2_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, "
    "Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None, "
    "Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, "
    "Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, Tensor? quant_offset_out=None, "
    "Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, "
    'float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, "
    "int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, "
    "int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, "
    "int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None, "
    "int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)
_IN_V2: dict[str, Any] = {
    "heads": "num_query_heads",
    "scale": "softmax_scale",
    "query_lengths": "actual_seq_qlen",
    "key_lengths": "actual_seq_kvlen",
    "softmax_lse_flag": "return_softmax_lse",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "value_antiquant_mode": "value_quant_mode",
    "key_rope_antiquant_scale": "dequant_scale_key_rope",
    "quant_scale1": "quant_scale_p",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
}
_VERSIONS = ((_NAME, _ARGUMENTS, _IN_TORCH), (f"{_NAME}_v2", _V2_ARGUMENTS, _IN_V2))
_ROLES_IN_C = {
    "actualSeqLengths": "query_lengths",
    "actualSeqLengthsKv": "key_lengths",
    "deqScale1": "dequant_scale1",
    "deqScale2": "dequant_scale2",
    "numHeads": "heads",
    "scaleValue": "scale",
}

_V1_TENSORS = (
    "pseShift?, attenMask?, const aclIntArray* actualSeqLengths?, const aclIntArray* actualSeqLengthsKv?, deqScale1?, "
    "quantScale1?, deqScale2?, quantScale2?, quantOffset2?, antiquantScale?, antiquantOffset?, blockTable?, "
    "queryPaddingSize?, kvPaddingSize?"
)
_V2_TENSORS = (
    f"{_V1_TENSORS.replace('?', 'Optional')}, keyAntiquantScaleOptional, keyAntiquantOffsetOptional, "
    "valueAntiquantScaleOptional, valueAntiquantOffsetOptional, keySharedPrefixOptional, valueSharedPrefixOptional, "
    "const aclIntArray* actualSharedPrefixLenOptional"
)
_V3_TENSORS = f"{_V2_TENSORS}, queryRopeOptional, keyRopeOptional, keyRopeAntiquantScaleOptional"
_V4_TENSORS = f"{_V3_TENSORS}, dequantScaleQueryOptional, learnableSinkOptional"
_V5_TENSORS = f"{_V4_TENSORS}, const aclIntArray* qStartIdxOptional, const aclIntArray* kvStartIdxOptional"
_V1_OPTIONS = (
    "int64_t numHeads, double scaleValue, int64_t preTokens, int64_t nextTokens, const char* inputLayout, "
    "int64_t numKeyValueHeads, int64_t sparseMode, int64_t innerPrecise, int64_t blockSize, int64_t antiquantMode, "
    "bool softmaxLseFlag"
)
_V2_OPTIONS = f"{_V1_OPTIONS}, int64_t keyAntiquantMode, int64_t valueAntiquantMode"
_V4_OPTIONS = f"{_V2_OPTIONS}, int64_t queryQuantMode"


def _out(
    name: str, *args: Tensor, out: Sequence[Tensor], workspace: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The overload `.out`. It returns the tensors of `out`, which a kernel cannot declare for the members of a list."""
    if len(out) != 2:
        raise Refusal(INVALID, f"out must hold two tensors, for the output and the log-sum-exp, got {len(out)}")
    getattr(torch.ops.npu, f"_{name}_into")(*args, **kwargs, attention_out=out[0], softmax_lse=out[1])
    return out[0], out[1]


def _joined(given: Operands, role: str, dim: int, lengths: Sequence[int]) -> Tensor:
    """One tensor from a list that has one for each sequence. The shorter ones are padded along `dim`."""
    first = given[role][0]
    if len(given[role]) != len(lengths):
        raise given.refusal(role, f"must hold as many tensors as key, {len(lengths)}", len(given[role]))
    for (name, tensor), length in zip(given.tensors([role]), lengths, strict=True):
        check_dtype(name, tensor, (first.dtype,))
        check_shape(name, tensor, (1, *first.shape[1:dim], length, *first.shape[dim + 1 :]))
    whole = first.new_empty(len(lengths), *first.shape[1:dim], max(lengths), *first.shape[dim + 1 :])
    for index, (tensor, length) in enumerate(zip(given[role], lengths, strict=True)):
        whole[index : index + 1].narrow(dim, 0, length).copy_(tensor)
    return whole


def join_lists(call: Any, given: Operands) -> None:
    """Adapt a form whose key and value are lists: of one tensor, or of one for each sequence."""
    for role in ("key", "value"):
        if not given[role]:
            raise given.refusal(role, "must hold at least one tensor", "an empty list")
    if len(call.key) == len(call.value) == 1:
        call.key, call.value = call.key[0], call.value[0]
        return
    layout = call.input_layout.upper().partition("_")[0]
    if layout not in ("BSH", "BSND", "BNSD") or call.block_table is not None:
        role = "key" if len(call.key) > 1 else "value"
        raise given.refusal(role, "must hold one tensor, but for BSH, BSND and BNSD without paging", len(given[role]))
    given.check_rank((len(layout),), "key", "value")
    sizes = [tensor.shape[layout.index("S")] for tensor in call.key]
    call.key, call.value = (_joined(given, role, layout.index("S"), sizes) for role in ("key", "value"))
    stated = call.key_lengths or sizes
    stated = stated * len(sizes) if len(stated) == 1 else stated
    if any(length > size for length, size in zip(stated, sizes, strict=False)):
        raise given.refusal(
            "key_lengths", f"must be at most the lengths of the tensors in key, {sizes}", call.key_lengths
        )
    call.key_lengths = stated


def _c(version: str, tensors: str, options: str, chips: Collection[str]) -> C:
    text = (
        f"query, const aclTensorList* key, const aclTensorList* value, {tensors}, {options}, attentionOut, softmaxLse?"
    )
    stems = {name.removesuffix("Optional"): name for name in re.findall(r"\w+", text)}
    renamed: dict[str, Any] = {role: stems[stem] for stem, role in _ROLES_IN_C.items()}
    return C(
        f"FusedInferAttentionScore{version}({text})", chips=chips, chip_status=WRONG_CHIP, adapt=join_lists, **renamed
    )


def _overloads(name: str, arguments: str, renamed: dict[str, Any]) -> list[Torch]:
    out = f"{name}.out({arguments}, Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)"
    into = f"_{name}_into({arguments}, Tensor(a!) attention_out, Tensor(b!) softmax_lse) -> ()"
    return [
        Torch(f"{name}({arguments}) -> (Tensor, Tensor)", **renamed),
        Torch(out, composite=functools.partial(_out, name), **renamed),
        Torch(into, returns=(), private=True, **renamed),
    ]


FORMS = (
    *(form for version in _VERSIONS for form in _overloads(*version)),
    _c("", _V1_TENSORS, _V1_OPTIONS, ONLY_910B),
    _c("V2", _V2_TENSORS, _V2_OPTIONS, ONLY_910B),
    _c("V3", _V3_TENSORS, _V2_OPTIONS, ONLY_910B),
    _c("V4", _V4_TENSORS, _V4_OPTIONS, ONLY_910B),
    _c("V5", _V5_TENSORS, f"{_V4_OPTIONS}, int64_t pseType", ONLY_950),
)

WORKSPACES = [
    Torch(f"_{name}_get_max_workspace({arguments}) -> Tensor", **renamed) for name, arguments, renamed in _VERSIONS
]

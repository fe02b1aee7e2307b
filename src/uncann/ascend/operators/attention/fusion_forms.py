"""The forms of the training operator and its backward pass, in PyTorch and in C."""

import re
from collections.abc import Collection
from typing import Any

from uncann.ascend.contract import C, Operands, Torch
from uncann.ascend.settings import ONLY_950

MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
WINDOW = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
MODES = (
    "int[]? prefix=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_ROPES = "Tensor? query_rope=None, Tensor? key_rope=None"
_V2_WINDOW = WINDOW.replace("tockens", "tokens")
_V2_MODES = MODES.replace(
    "str softmax", "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None, str softmax"
)
_IN_V2: dict[str, Any] = {"heads": "head_num", "query_lengths": "actual_seq_qlen", "key_lengths": "actual_seq_kvlen"}
IN_TORCH: dict[str, Any] = _IN_V2 | {"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"}
_ROLES_IN_C = {
    "keyIn": "key",
    "keyInRope": "key_rope",
    "realShiftOptional": "pse",
    "pseShiftOptional": "pse",
    "dropMaskOptional": "dropout_mask",
    "sinkInOptional": "sink",
    "actualSeqQLenOptional": "query_lengths",
    "actualSeqKvLenOptional": "key_lengths",
    "scaleValue": "scale",
    "headNum": "heads",
    "softmaxOutLayout": "softmax_layout",
    "softmaxInLayout": "softmax_layout",
}

_PREFIX = "const aclIntArray* prefixOptional"
_LENGTHS = "const aclIntArray* actualSeqQLenOptional, const aclIntArray* actualSeqKvLenOptional"
_STARTS = "const aclIntArray* qStartIdxOptional, const aclIntArray* kvStartIdxOptional"
_SCALE_TO_LAYOUT = (
    "double scaleValue, double keepProb, int64_t preTokens, int64_t nextTokens, int64_t headNum, "
    "const char* inputLayout"
)
_OPTIONS = f"{_SCALE_TO_LAYOUT}, int64_t innerPrecise, int64_t sparseMode"
_TYPED = f"{_OPTIONS}, int64_t pseType"
_ROPES_AND_SCALES = "queryRopeOptional, keyRopeOptional, dScaleQOptional, dScaleKOptional, dScaleVOptional"
_C_MASKS = "dropMaskOptional, paddingMaskOptional, attenMaskOptional"

_INPUTS = f"query, key, value, realShiftOptional, {_C_MASKS}"
_ROPED = f"query, queryRope?, key, keyRope?, value, realShiftOptional, {_C_MASKS}"
_RESULTS = "softmaxMaxOut, softmaxSumOut, softmaxOutOut?, attentionOutOut"

_SAVED = (
    f"value, dy, pseShiftOptional, {_C_MASKS}, softmaxMaxOptional, softmaxSumOptional, softmaxInOptional, "
    "attentionInOptional"
)
_GRAD_INPUTS, _GRAD_ROPED = f"query, keyIn, {_SAVED}", f"query, queryRope?, keyIn, keyInRope?, {_SAVED}"
_GRADS, _ROPED_GRADS = "dqOut, dkOut, dvOut, dpseOut?", "dqOut, dqRopeOut?, dkOut, dkRopeOut?, dvOut, dpseOut?"


def _from_c(call: Any, given: Operands) -> None:
    """Adapt a C form.

    The VarLen and Unpadding forms are for TND, V4 is for any layout, and the others have no lengths.
    """
    is_packed = call.input_layout.upper() == "TND"
    if not is_packed and given.has("packed_prefix"):
        raise given.refusal("input_layout", "must be TND", repr(call.input_layout))
    if is_packed and not given.has("query_lengths"):
        raise given.refusal("input_layout", "must be BSH, SBH, BSND or BNSD", repr(call.input_layout))
    given.check_option("softmax_layout", ("", "same_as_input"))
    call.softmax_layout = "TND" if call.softmax_layout and is_packed else ""


def _c(stem: str, *parameters: str, chips: Collection[str] | None = None) -> C:
    text = ", ".join(parameters)
    renamed: dict[str, Any] = {_ROLES_IN_C[name]: name for name in re.findall(r"\w+", text) if name in _ROLES_IN_C}
    if stem.startswith(("VarLen", "Unpadding")):
        renamed["packed_prefix"] = "prefixOptional"
    header = "aclnn_flash_attention_score_grad.h" if "Grad" in stem else "aclnn_flash_attention_score.h"
    return C(f"FlashAttention{stem}({text})", headers=[header], chips=chips, adapt=_from_c, **renamed)


_FORWARD_RESULTS = ("attention_out", "softmax_max", "softmax_sum", "softmax_out", "used_seed", "used_offset", "numels")
GRAD_START = (
    f"Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, {MASKS}, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None"
)
_DRAWN = "int seed=0, int offset=0, int numels=0"
_GRAD_V2 = f"{GRAD_START}, {_ROPES}, float scale_value=1., {_V2_WINDOW}, {_DRAWN}, {_V2_MODES}"
_SEVEN_TENSORS = ", ".join(["Tensor"] * 7)
GRADIENTS = {
    "dq": "query",
    "dk": "key",
    "dv": "value",
    "dpse": "pse",
    "dq_rope": "query_rope",
    "dk_rope": "key_rope",
    "dsink": "sink",
}
"""The second version's results in order, each with its input."""

FORWARD = (
    Torch(
        f"npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {MASKS}, "
        f"float scale=1., {WINDOW}, {MODES}, Tensor? dropout_mask=None, int seed=0, int offset=0) "
        "-> (Tensor, Tensor, Tensor, Tensor, int, int, SymInt)",
        returns=_FORWARD_RESULTS,
        **IN_TORCH,
    ),
    Torch(
        f"npu_fusion_attention_v2(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, {MASKS}, "
        f"{_ROPES}, float scale=1., {_V2_WINDOW}, {_V2_MODES}, Tensor? dropout_mask=None, int seed=0, int offset=0) "
        "-> (Tensor, Tensor, Tensor, Tensor, int, int, SymInt)",
        returns=_FORWARD_RESULTS,
        **_IN_V2,
    ),
    _c("Score", _INPUTS, _PREFIX, _OPTIONS, _RESULTS),
    _c("ScoreV2", _INPUTS, _PREFIX, _STARTS, _TYPED, _RESULTS),
    _c("ScoreV3", _INPUTS, "sinkOptional", _PREFIX, _STARTS, _TYPED, _RESULTS),
    _c(
        "ScoreV4",
        f"{_INPUTS}, {_ROPES_AND_SCALES}, sinkOptional, {_PREFIX}, {_LENGTHS}, {_STARTS}, {_OPTIONS}",
        "int64_t outDtype, int64_t pseType, const char* softmaxOutLayout, int64_t seed, int64_t offset",
        _RESULTS,
        chips=ONLY_950,
    ),
    _c("VarLenScore", _INPUTS, _PREFIX, _LENGTHS, _OPTIONS, _RESULTS),
    _c("VarLenScoreV2", _INPUTS, _PREFIX, _LENGTHS, _STARTS, _TYPED, _RESULTS),
    _c("VarLenScoreV3", _ROPED, _PREFIX, _LENGTHS, _STARTS, _TYPED, _RESULTS),
    _c("VarLenScoreV4", _INPUTS, _PREFIX, _LENGTHS, _OPTIONS, "const char* softmaxOutLayout", _RESULTS),
    _c(
        "VarLenScoreV5",
        f"{_ROPED}, sinkOptional, {_PREFIX}, {_LENGTHS}, {_STARTS}, {_TYPED}, const char* softmaxOutLayout, {_RESULTS}",
    ),
)

BACKWARD = (
    Torch(
        f"npu_fusion_attention_grad({GRAD_START}, float scale_value=1., {WINDOW}, {_DRAWN}, {MODES}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        returns=("dq", "dk", "dv", "dpse", "dsink"),
        scale="scale_value",
        **IN_TORCH,
    ),
    Torch(f"npu_fusion_attention_grad_v2({_GRAD_V2}) -> ({_SEVEN_TENSORS})", scale="scale_value", **_IN_V2),
    Torch(
        f"_npu_fusion_attention_grad_masked({_GRAD_V2}, Tensor? dropout_mask=None) -> ({_SEVEN_TENSORS})",
        private=True,
        scale="scale_value",
        **_IN_V2,
    ),
    _c("ScoreGrad", _GRAD_INPUTS, _PREFIX, _OPTIONS, _GRADS),
    _c("ScoreGradV2", _GRAD_INPUTS, _PREFIX, _STARTS, _TYPED, _GRADS),
    _c("ScoreGradV3", _GRAD_INPUTS, "sinkInOptional", _PREFIX, _STARTS, _TYPED, _GRADS, "dsinkOut?"),
    _c(
        "ScoreGradV4",
        f"{_GRAD_INPUTS}, sinkInOptional, {_ROPES_AND_SCALES}, dScaleDyOptional, dScaleOOptional",
        f"{_PREFIX}, {_LENGTHS}, {_STARTS}, {_SCALE_TO_LAYOUT}, const char* softmaxInLayout",
        "int64_t innerPrecise, int64_t sparseMode, int64_t pseType, int64_t seed, int64_t offset, int64_t outDtype",
        "dqOut, dkOut, dvOut, dqRopeOut?, dkRopeOut?, dpseOut?, dsinkOut?",
        chips=ONLY_950,
    ),
    _c("UnpaddingScoreGrad", _GRAD_INPUTS, _PREFIX, _LENGTHS, _OPTIONS, _GRADS),
    _c("UnpaddingScoreGradV2", _GRAD_INPUTS, _PREFIX, _LENGTHS, _STARTS, _TYPED, _GRADS),
    _c("UnpaddingScoreGradV3", _GRAD_ROPED, _PREFIX, _LENGTHS, _STARTS, _TYPED, _ROPED_GRADS),
    _c("UnpaddingScoreGradV4", _GRAD_INPUTS, _PREFIX, _LENGTHS, _OPTIONS, _GRADS, "const char* softmaxInLayout"),
    _c(
        "UnpaddingScoreGradV5",
        f"{_GRAD_ROPED}, sinkInOptional, {_PREFIX}, {_LENGTHS}, {_STARTS}, {_TYPED}, const char* softmaxInLayout",
        f"{_ROPED_GRADS}, dsinkOut?",
    ),
)

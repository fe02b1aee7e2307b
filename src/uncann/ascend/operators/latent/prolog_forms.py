"""The forms of the prolog in torch_npu, `cann_ops_transformer` and C."""

from typing import Any

from uncann.ascend.contract import C, Operands, Torch
from uncann.ascend.operators.cache.paged import as_bits
from uncann.ascend.settings import ONLY_910B

_WEIGHTS = (
    "Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor weight_dkv_kr, "
    "Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv"
)
_TABLES, _ANY_TABLES = "Tensor rope_sin, Tensor rope_cos", "Tensor? rope_sin=None, Tensor? rope_cos=None"
_CACHES, _WRITTEN = "Tensor kv_cache, Tensor kr_cache", "Tensor(a!) kv_cache, Tensor(b!) kr_cache"
_SCALES = (
    "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, "
    "Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, "
    "Tensor? smooth_scales_cq=None"
)
_OPTIONS = 'float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND"'
_EARLY = f"{_WEIGHTS}, {_TABLES}, Tensor cache_index, {_CACHES}, *, {_SCALES}, {_OPTIONS}"
_KEYWORDS = (
    f"Tensor? cache_index=None, {_SCALES}, Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, {_OPTIONS}, "
    "bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, int query_quant_mode=0, "
    "int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, "
    "int? token_x_dtype=None, int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, "
    "int? kv_cache_dtype=None"
)
_FIVE = "Tensor, Tensor, Tensor, Tensor, Tensor"
_RESULTS = ("query", "query_rope", "dequant_scale_q_nope", "query_norm", "dequant_scale_q_norm")
_EARLY_RESULTS = ("query", "query_rope", "new_kv_cache", "new_kr_cache")

_TILED = ("weight_dq", "weight_uq_qr", "weight_dkv_kr")
_C_WEIGHTS = "tokenX, weightDq, weightUqQr, weightUk, weightDkvKr, rmsnormGammaCq, rmsnormGammaCkv"
_C_CACHES = "aclTensor* kvCacheRef, aclTensor* krCacheRef"
_C_SCALES = (
    "dequantScaleXOptional, dequantScaleWDqOptional, dequantScaleWUqQrOptional, dequantScaleWDkvKrOptional, "
    "quantScaleCkvOptional, quantScaleCkrOptional, smoothScalesCqOptional"
)
_C_OPTIONS = "double rmsnormEpsilonCq, double rmsnormEpsilonCkv, const char* cacheModeOptional"
_C_EARLY = f"{_C_WEIGHTS}, ropeSin, ropeCos, cacheIndex, {_C_CACHES}, {_C_SCALES}, {_C_OPTIONS}, queryOut, queryRopeOut"
_C_LATER = (
    f"{_C_CACHES}, cacheIndexOptional, {_C_SCALES}, actualSeqLenOptional, kNopeClipAlphaOptional, {_C_OPTIONS}, "
    "int64_t weightQuantMode, int64_t kvCacheQuantMode, int64_t queryQuantMode, int64_t ckvkrRepoMode, "
    "int64_t quantScaleRepoMode, int64_t tileSize, double qcQrScale, double kcScale"
)
_C_RESULTS = "queryOut, queryRopeOut, dequantScaleQNopeOutOptional, queryNormOutOptional, dequantScaleQNormOutOptional"


def _in_place(kv: str = "kv_cache", kr: str = "kr_cache") -> dict[str, Any]:
    return {"kv_cache": kv, "new_kv_cache": kv, "kr_cache": kr, "new_kr_cache": kr}


def _rope_if_given(call: Any, given: Operands) -> None:
    call.do_rope = any(table is not None and 0 not in table.shape for table in (call.rope_sin, call.rope_cos))


def _from_c(call: Any, given: Operands) -> None:
    call.query_norm_flag = given["query_norm"] is not None and 0 not in given["query_norm"].shape
    for role in _TILED:
        if (tiles := given[role]).ndim == 4:  # FRACTAL_NZ, described by the shape of its tiles
            setattr(call, role, as_bits(tiles).permute(1, 2, 0, 3).flatten(2).flatten(0, 1).view(tiles.dtype))


def _in_c(prototype: str) -> C:
    return C(prototype, private_formats=_TILED, adapt=_from_c, **_in_place("kvCacheRef", "krCacheRef"))


FORMS = (
    Torch(
        f"npu_mla_prolog_v3({_WEIGHTS}, {_TABLES}, {_WRITTEN}, *, {_KEYWORDS}) -> ({_FIVE})",
        returns=_RESULTS,
        **_in_place(),
    ),
    Torch(
        f"npu_mla_prolog_v3_functional({_WEIGHTS}, {_TABLES}, {_CACHES}, *, {_KEYWORDS}) -> ({_FIVE}, Tensor, Tensor)"
    ),
    Torch(
        f"mla_prolog({_WEIGHTS}, {_WRITTEN}, *, {_ANY_TABLES}, {_KEYWORDS}) -> ({_FIVE})",
        namespace="cann_ops_transformer",
        returns=_RESULTS,
        adapt=_rope_if_given,
        **_in_place(),
    ),
    Torch(
        f"npu_mla_prolog({_EARLY}) -> (Tensor, Tensor, Tensor, Tensor)",
        returns=_EARLY_RESULTS,
        chips=ONLY_910B,
        **_in_place(),
    ),
    Torch(
        f"npu_mla_prolog_v2({_EARLY}) -> ({_FIVE})",
        returns=(*_EARLY_RESULTS, "dequant_scale_q_nope"),
        chips=ONLY_910B,
        **_in_place(),
    ),
    _in_c(f"MlaProlog({_C_EARLY})"),
    _in_c(f"MlaPrologV2WeightNz({_C_EARLY}, dequantScaleQNopeOutOptional)"),
    _in_c(f"MlaPrologV3WeightNz({_C_WEIGHTS}, ropeSin, ropeCos, {_C_LATER}, {_C_RESULTS})"),
    _in_c(f"MlaPrologV4WeightNz({_C_WEIGHTS}, ropeSin?, ropeCos?, {_C_LATER}, bool doRope, {_C_RESULTS})"),
)

"""The prolog's modes, and the checks of its tensors in each."""

import math
from typing import NamedTuple

import torch

from uncann.ascend.contract import Operands
from uncann.ascend.contract.checks import check_option
from uncann.ascend.operators.cache.paged import STRIP_BYTES
from uncann.ascend.operators.latent.elements import E4M3, HIFLOAT8, INT8, check_kind
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import TILING
from uncann.mx.formats import BLOCK

BFLOAT16 = "bfloat16"
WEIGHT_KINDS = (BFLOAT16, INT8, INT8, E4M3, E4M3, HIFLOAT8)
"""The kind of `weight_uq_qr`, by `weight_quant_mode`."""
MXFP8 = 3
PER_TENSOR, PER_CHANNEL, PER_TILE = 1, 2, 3
"""The values of `kv_cache_quant_mode`."""
CACHE_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")

_SCALES = (
    "dequant_scale_x",
    "dequant_scale_w_dq",
    "dequant_scale_w_uq_qr",
    "dequant_scale_w_dkv_kr",
    "quant_scale_ckv",
    "quant_scale_ckr",
    "smooth_scales_cq",
    "k_nope_clip_alpha",
)


class PrologSizes(NamedTuple):
    """The sizes, which in the vendor's letters are T or B * S, He, Hcq, N, D, Hckv and Dr."""

    tokens: int
    hidden: int
    query_rank: int
    heads: int
    head: int
    latent: int
    rope: int


def is_v3(given: Operands) -> bool:
    return given.has("weight_quant_mode")


def modes(given: Operands, form: str) -> tuple[int, int]:
    """The quantisation modes of the weights and of the cache. The first two versions read them from the dtypes."""
    if not is_v3(given):
        is_full = given["token_x"].dtype == torch.int8 and "2" in form
        weights = 2 if is_full else int(given["weight_uq_qr"].dtype == torch.int8)
        return weights, (0, PER_CHANNEL, PER_TENSOR)[weights] if given["kv_cache"].dtype == torch.int8 else 0
    weights, cache = given["weight_quant_mode"], given["kv_cache_quant_mode"]
    given.check_option("weight_quant_mode", range(6 if given.chip == ASCEND_950 else 3), f"on the {given.chip}")
    choices = (0, PER_CHANNEL if weights == 1 else PER_TENSOR, PER_TILE) if weights else (0,)
    given.check_option("kv_cache_quant_mode", choices, f"with {given.name('weight_quant_mode')}={weights}")
    case = f"with {given.name('kv_cache_quant_mode')}={cache}"
    given.check_option("query_quant_mode", (int(cache == PER_TENSOR),), case, status=TILING)
    for role in ("ckvkr_repo_mode", "quant_scale_repo_mode"):
        given.check_option(role, (int(cache == PER_TILE),), case, status=TILING)
    return weights, cache


def check_weights(given: Operands, mode: int) -> PrologSizes:
    given.check_rank((2, 3), "token_x", status=TILING)
    given.check_rank((2,), "weight_dq", "weight_dkv_kr", status=TILING)
    given.check_rank((3,), "weight_uk", status=TILING)
    given.check_not_empty("weight_dq", "weight_uk")
    (*lead, hidden), rank = given["token_x"].shape, given["weight_dq"].shape[1]
    heads, head, latent = given["weight_uk"].shape
    rope = given["weight_dkv_kr"].shape[1] - latent
    if rope < 0 or rope % 2:
        expected = f"must have {latent} columns and an even number more"
        raise given.refusal("weight_dkv_kr", expected, latent + rope, TILING)
    for role, shape in {
        "weight_dq": (hidden, rank),
        "weight_uq_qr": (rank, heads * (head + rope)),
        "weight_dkv_kr": (hidden, latent + rope),
        "rmsnorm_gamma_cq": (rank,),
        "rmsnorm_gamma_ckv": (latent,),
    }.items():
        given.check_shape(role, shape, status=TILING)
    for role in ("token_x", "weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        check_kind(given, role, (WEIGHT_KINDS[mode] if mode > 1 or role == "weight_uq_qr" else BFLOAT16,))
    given.check_dtype((torch.bfloat16,), "weight_uk", "rmsnorm_gamma_cq", "rmsnorm_gamma_ckv", status=TILING)
    if mode == MXFP8 and (hidden % BLOCK or rank % BLOCK):
        raise given.refusal("weight_dq", "must have sizes that are multiples of 32 for MXFP8", [hidden, rank], TILING)
    return PrologSizes(math.prod(lead), hidden, rank, heads, head, latent, rope)


def check_tables(given: Operands, sizes: PrologSizes) -> None:
    for role in ("rope_sin", "rope_cos"):
        if given["do_rope"]:
            given.require(role, why=" for the rotary embedding")
            given.check_dtype((torch.bfloat16,), role, status=TILING)
            given.check_shape(role, (*given["token_x"].shape[:-1], sizes.rope), status=TILING)
        elif given[role] is not None and given[role].numel():
            raise given.refusal(role, "must be empty without doRope", f"shape {list(given[role].shape)}")


def check_scales(given: Operands, sizes: PrologSizes, weights: int, cache: int) -> None:
    """Check the scales. Each mode needs some, may have others, and refuses the rest."""
    needed: dict[str, list[tuple[int, ...]]] = {}
    for name in ("dq", "uq_qr", "dkv_kr") if weights > 1 else ("uq_qr",) if weights else ():
        depth, columns = given[f"weight_{name}"].shape
        needed[f"dequant_scale_w_{name}"] = [(columns, depth // BLOCK) if weights == MXFP8 else (1, columns)]
    if weights > 1:
        needed["dequant_scale_x"] = [(sizes.tokens, sizes.hidden // BLOCK if weights == MXFP8 else 1)]
    if cache == PER_TENSOR:
        needed["quant_scale_ckv"] = [(1,), (1, 1)] if is_v3(given) else [(1, sizes.latent)]
    if cache == PER_CHANNEL:
        needed |= {"quant_scale_ckv": [(1, sizes.latent)], "quant_scale_ckr": [(1, sizes.rope)]}
    allowed = dict(needed)
    if weights not in (0, MXFP8):
        allowed["smooth_scales_cq"] = [(1, sizes.query_rank)]
    if cache == PER_TILE and WEIGHT_KINDS[weights] == INT8:
        allowed["k_nope_clip_alpha"] = [(1,)]
    given.require(*needed, why=" in this quantisation mode")
    for role in (role for role in _SCALES if given[role] is not None):
        if role not in allowed:
            raise given.refusal(role, "must be None in this quantisation mode", "a tensor", TILING)
        is_mx = weights == MXFP8 and role.startswith("dequant")
        given.check_dtype((torch.float8_e8m0fnu if is_mx else torch.float32,), role, status=TILING)
        given.check_shape(role, *allowed[role], status=TILING)


def _check_index(given: Operands, block_size: int) -> None:
    lead = given["token_x"].shape[:-1]
    given.require("cache_index", why=" for a paged cache")
    given.check_dtype((torch.int32, torch.int64), "cache_index", status=TILING)
    if "BLK" not in given["cache_mode"]:
        given.check_shape("cache_index", lead, status=TILING)
    elif len(lead) == 2:
        given.check_shape("cache_index", (lead[0], -(-lead[1] // block_size)), status=TILING)
    else:
        given.require("actual_seq_len", why=" for packed tokens that fill whole blocks")
        given.check_dtype((torch.int32,), "actual_seq_len", status=TILING)
        given.check_rank((1,), "cache_index", "actual_seq_len", status=TILING)


def _check_nz(given: Operands, role: str) -> None:
    cache = given[role]
    if cache.shape[-1] * cache.itemsize % STRIP_BYTES:
        raise given.refusal(role, "must have a multiple of 32 bytes for each token in NZ", list(cache.shape), TILING)
    if cache.numel() and (cache.stride(1), cache.stride(3)) != (cache.shape[3], 1):
        raise given.refusal(role, "must have contiguous blocks in NZ", f"strides {list(cache.stride())}", TILING)


def check_caches(given: Operands, sizes: PrologSizes, weights: int, cache: int) -> None:
    layout = given["cache_mode"]
    given.check_option("cache_mode", CACHE_MODES if is_v3(given) else CACHE_MODES[:2], status=TILING)
    if layout.startswith("PA"):
        given.check_rank((4,), "kv_cache", status=TILING)
        lead = given["kv_cache"].shape[:2]
        if not lead[1]:
            raise given.refusal("kv_cache", "must have blocks of 1 token or more", 0, TILING)
        _check_index(given, lead[1])
    else:
        given.check_rank((len(layout) - 1,), "token_x", status=TILING)
        lead = given["token_x"].shape[:-1]
    widths = {"kv_cache": sizes.latent, "kr_cache": sizes.rope}
    check_kind(given, "kv_cache", (WEIGHT_KINDS[weights] if cache else BFLOAT16,))
    if cache == PER_TILE:
        if (tile := given["tile_size"]) < 1 or sizes.latent % tile:
            raise given.refusal("tile_size", f"must divide the latent size, {sizes.latent}", tile, TILING)
        if given["kr_cache"].numel():
            expected = f"must be empty with {given.name('ckvkr_repo_mode')}=1"
            raise given.refusal("kr_cache", expected, f"shape {list(given['kr_cache'].shape)}", TILING)
        widths = {"kv_cache": sizes.latent + 2 * sizes.rope + 4 * (sizes.latent // tile)}
    else:
        check_kind(given, "kr_cache", (INT8 if cache == PER_CHANNEL else BFLOAT16,))
    for role, width in widths.items():
        given.check_shape(role, (*lead, 1, width), status=TILING)
        if layout.endswith("NZ"):
            _check_nz(given, role)


def check_chip_sizes(given: Operands, sizes: PrologSizes, cache: int) -> None:
    newer = is_v3(given)
    lacks_rope = newer and cache == PER_TILE and given["weight_quant_mode"] == 2 and given.chip != ASCEND_950
    lacks_rope = lacks_rope and not sizes.rope
    for role, what, size, choices in (
        ("token_x", "He", sizes.hidden, (*range(1024, 7169, 1024), 7680, 8192)),
        ("weight_dq", "Hcq", sizes.query_rank, (1536, 2048) if newer else (1536,)),
        ("weight_uk", "N", sizes.heads, range(1, 129) if newer else [2**n for n in range(8)]),
        ("weight_uk", "D", sizes.head, (sizes.head,) if lacks_rope else (128, 192) if newer else (128,)),
        ("weight_uk", "Hckv", sizes.latent, (512,)),
        ("weight_dkv_kr", "Dr", sizes.rope, (0 if lacks_rope else 64,)),
    ):
        check_option(f"{given.name(role)}'s {what}", size, choices, status=TILING)
    if given["cache_mode"].startswith("PA") and ((size := given["kv_cache"].shape[1]) % 16 or size > 1024):
        raise given.refusal("kv_cache", "must have a block size that is a multiple of 16 up to 1024", size, TILING)
    if cache == PER_TILE:
        given.check_option("tile_size", (128,), status=TILING)

"""All that comes before latent attention: the projections, the norms, the rotary embedding and the cache writes."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Placeholder, Sample, Spec, VendorOperator, limit, normal, vendor
from uncann.ascend.contract.checks import check_indices
from uncann.ascend.operators.cache import paged
from uncann.ascend.operators.latent import elements
from uncann.ascend.operators.latent import prolog_checks as checks
from uncann.ascend.operators.latent.prolog_checks import BFLOAT16, MXFP8, PER_CHANNEL, PER_TENSOR, PER_TILE
from uncann.ascend.operators.latent.prolog_forms import FORMS
from uncann.ascend.operators.matmul import products
from uncann.ascend.operators.matmul.factors import Matrix
from uncann.ascend.operators.quant.codes import decode, described
from uncann.ascend.operators.rotary import rotation
from uncann.ascend.status import NULL, TILING
from uncann.mx.formats import BLOCK
from uncann.mx.linear import mx_matmul
from uncann.mx.quantize import mx_quantize_raw
from uncann.mx.tensor import dequantize_raw

_CHECKS = "ops-transformer: attention/mla_prolog/op_host/mla_prolog_tiling_check.cpp at 6b22dac9"
_LEAST_TILE_AMAX = 1e-4
_TINY = torch.finfo(torch.float32).tiny


def _project(x: Tensor, x_scale: Tensor | None, weight: Tensor, scale: Tensor | None, mode: int) -> Tensor:
    """`x @ weight`: bfloat16 without scales, and otherwise float32."""
    if x_scale is None or scale is None:
        return x @ weight
    if mode == MXFP8:
        (values,) = dequantize_raw((x.view(torch.uint8), x_scale.view(torch.uint8)), ("e4m3", -1, torch.float32))
        packed = weight.view(torch.uint8), scale.view(torch.uint8).T
        return mx_matmul((values, *packed), ("e4m3", 0, torch.float32))[0]
    if (kind := checks.WEIGHT_KINDS[mode]) != elements.INT8:
        return (decode(x, kind) @ decode(weight, kind)).mul_(x_scale).mul_(scale)
    out = x_scale.new_empty(len(x), weight.shape[1])
    products.multiply(x, None, weight, None, Matrix(*weight.shape[::-1]), None, out)
    return out.mul_(x_scale).mul_(scale)


def _normalised(x: Tensor, gamma: Tensor, epsilon: float, factor: float) -> Tensor:
    y = F.rms_norm(x.float(), gamma.shape, gamma.float(), epsilon)
    return y if factor == 1 else y.mul_(factor)


def _store(out: Tensor | None, result: Tensor | None) -> None:
    if out is not None and result is not None:
        paged.as_bits(out).copy_(paged.as_bits(result).view(out.shape))


@vendor(*FORMS)
class MlaProlog(VendorOperator):
    """Makes the queries of latent attention from `token_x`, and writes each token's two vectors to the caches.

    ```text
    c = qc_qr_scale * rms_norm(token_x @ weight_dq)        # query_norm
    q, r = (c @ weight_uq_qr) as N heads, each split into D and Dr
    query, query_rope = q[n] @ weight_uk[n], rope(r)
    k, s = (token_x @ weight_dkv_kr) split into Hckv and Dr
    kv_cache[slot], kr_cache[slot] = kc_scale * rms_norm(k), rope(s)
    ```

    `token_x` is [T, He] or [B, S, He], and `rope_sin` and `rope_cos` have Dr in place of He. `weight_dq` is [He, Hcq],
    `weight_uq_qr` [Hcq, N * (D + Dr)], `weight_uk` [N, D, Hckv] and `weight_dkv_kr` [He, Hckv + Dr]. The chip wants the
    three matrices in FRACTAL_NZ, and uncann takes plain ones too. In C, each may also have the four dimensions of its
    tiles. Whatever is not quantised is bfloat16. `rope` is `npu_interleave_rope`. `cann_ops_transformer.mla_prolog`
    leaves it out if both tables are None or empty.

    Version 3 returns `query` [..., N, Hckv], `query_rope` [..., N, Dr], `dequant_scale_q_nope`, `query_norm` [..., Hcq]
    and `dequant_scale_q_norm`. The last two need `query_norm_flag`, and a result that a mode lacks is empty. The caches
    are written in place, except by the `_functional` form, which returns copies after those five. Versions 1 and 2
    return `query`, `query_rope` and the two caches themselves, and version 2 then `dequant_scale_q_nope`.

    | `cache_mode` | The caches, with Hckv or Dr as H | `cache_index` |
    |---|---|---|
    | `PA_BSND`, `PA_NZ` | [blocks, block_size, 1, H] | A slot for each token |
    | `PA_BLK_BSND`, `PA_BLK_NZ` | The same | The blocks that each sequence fills from their first rows: [B, ceil(S / block_size)], or one list for packed tokens, whose sequences end at `actual_seq_len` |
    | `BSND`, `TND` | [B, S, 1, H] and [T, 1, H] | None |

    The [caches](cache.md) page describes slots and NZ. A negative index is padding, and one past the end is an error.
    A cache without blocks is not written.

    | `weight_quant_mode` | Quantised | Their `dequant_scale_*` |
    |---|---|---|
    | 1 | `weight_uq_qr`, in int8 | float32 [1, columns] |
    | 2, 4, 5 | `token_x` and the three matrices, in int8, E4M3 or hifloat8 | float32 [T, 1] and [1, columns] |
    | 3 | The same four, in MXFP8 | E8M0 [T, He / 32] and [columns, rows / 32] |

    Modes 3 to 5 need the 950. A hifloat8 tensor is uint8, with `torch_npu.hifloat8` as its `*_dtype`. In each mode, `c`
    is quantised like `weight_uq_qr` before their product: by blocks of 32 for MXFP8, and otherwise by tokens, after
    multiplying by any `smooth_scales_cq` [1, Hcq]. `query_norm` and its scale are then that form.

    | `kv_cache_quant_mode` | Weight modes | `kv_cache` holds, in the dtype of `weight_uq_qr` |
    |---|---|---|
    | 1, with `query_quant_mode=1` | 2 to 5 | The latent times `quant_scale_ckv` [1]. Each head of `query` is quantised too, and `query_rope` is multiplied by `quant_scale_ckv / dequant_scale_q_nope` |
    | 2 | 1 | The latent times `quant_scale_ckv` [1, Hckv]. `kr_cache` is int8 too, with `quant_scale_ckr` [1, Dr] |
    | 3, with both `*_repo_mode=1` | 1 to 5 | The latent, quantised by tiles of `tile_size`, then the bytes of the rotary vector, then those of a float32 scale for each tile. `kr_cache` is empty. For int8, `k_nope_clip_alpha` [1] clips a tile to that share of its largest magnitude |

    Versions 1 and 2 take the first two cache layouts, and read the modes from the dtypes. Version 1 has weight modes 0
    and 1. Version 2 adds mode 2, where `quant_scale_ckv` is [1, Hckv] and only its first element counts.

    ```python
    import cann_ops_transformer

    shapes = (2, 1024), (1024, 1536), (1536, 192), (1, 128, 512), (1024, 576), (1536,), (512,)
    x, *weights = (torch.ones(shape).bfloat16().npu() for shape in shapes)
    kv, kr = (torch.zeros(1, 16, 1, width).bfloat16().npu() for width in (512, 64))
    query, *_ = cann_ops_transformer.mla_prolog(x, *weights, kv, kr, cache_index=torch.tensor([3, -1]).npu())
    assert query.shape == (2, 1, 512) and kv[0, 3].eq(1).all()
    ```
    """  # noqa: E501 (the tables)

    sources = (
        "op-plugin: op_plugin/ops/opapi/MlaPrologV3KernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_mla_prolog_v3.md",
        "ops-transformer: attention/mla_prolog_v3/torch_extension at 3e41fe11",
        "ops-transformer: attention/mla_prolog_v3/tests/st at 935a59bc",
        _CHECKS,
    )
    in_place: ClassVar = {"new_kv_cache": ("kv_cache",), "new_kr_cache": ("kr_cache",)}

    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor
    cache_index: Tensor
    dequant_scale_x: Tensor | None
    dequant_scale_w_dq: Tensor | None
    dequant_scale_w_uq_qr: Tensor | None
    dequant_scale_w_dkv_kr: Tensor | None
    quant_scale_ckv: Tensor
    quant_scale_ckr: Tensor
    smooth_scales_cq: Tensor | None
    actual_seq_len: Any = None
    k_nope_clip_alpha: Tensor | None = None
    rmsnorm_epsilon_cq: float = 1e-5
    rmsnorm_epsilon_ckv: float = 1e-5
    cache_mode: str = "PA_BSND"
    query_norm_flag: bool = False
    weight_quant_mode: int = 0
    kv_cache_quant_mode: int = 0
    query_quant_mode: int = 0
    ckvkr_repo_mode: int = 0
    quant_scale_repo_mode: int = 0
    tile_size: int = 128
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0
    do_rope: bool = True
    token_x_dtype: int | None = None
    weight_dq_dtype: int | None = None
    weight_uq_qr_dtype: int | None = None
    weight_dkv_kr_dtype: int | None = None
    kv_cache_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        self.weight_mode, self.kv_mode = modes = checks.modes(given, self.form.name)
        self.sizes = sizes = checks.check_weights(given, self.weight_mode)
        checks.check_tables(given, sizes)
        checks.check_scales(given, sizes, *modes)
        checks.check_caches(given, sizes, *modes)
        self.kind = kind = checks.WEIGHT_KINDS[self.weight_mode]
        lead, is_mx, by_head = self.token_x.shape[:-1], self.weight_mode == MXFP8, self.kv_mode == PER_TENSOR
        norm = described(given, (*lead, sizes.query_rank), kind)
        norm_scale = Spec(
            (sizes.tokens, sizes.query_rank // BLOCK if is_mx else 1), torch.float8_e8m0fnu if is_mx else torch.float32
        )
        has_norm_scale = self.query_norm_flag and self.weight_mode
        no_scale = Placeholder((0 if checks.is_v3(given) else 1,), torch.float32)
        return {
            "query": described(given, (*lead, sizes.heads, sizes.latent), kind if by_head else BFLOAT16),
            "query_rope": Spec((*lead, sizes.heads, sizes.rope), torch.bfloat16),
            "dequant_scale_q_nope": Spec((sizes.tokens, sizes.heads, 1), torch.float32) if by_head else no_scale,
            "query_norm": norm if self.query_norm_flag else Placeholder((0,), norm.dtype),
            "dequant_scale_q_norm": norm_scale if has_norm_scale else Placeholder((0,), norm_scale.dtype),
            "new_kv_cache": described(given, self.kv_cache.shape, kind if self.kv_mode else BFLOAT16),
            "new_kr_cache": Spec(self.kr_cache.shape, self.kr_cache.dtype),
        }

    @limit(_CHECKS)
    def deepseeks_sizes(self, given: Operands) -> None:
        """He is a multiple of 1024 up to 8192, or 7680. Hcq is 1536, D 128, Hckv 512, Dr 64 and `tile_size` 128.

        N is a power of two up to 128, and a block has a multiple of 16 tokens up to 1024. From version 3 on, Hcq may be
        2048, D 192 and N any number up to 128. There the 910B takes Dr = 0 for weight mode 2 with cache mode 3.
        """
        checks.check_chip_sizes(given, self.sizes, self.kv_mode)

    def _slots_of_blocks(self, blocks: int, block_size: int) -> Tensor:
        index, tokens = self.cache_index.long(), self.sizes.tokens
        check_indices(self.given.name("cache_index"), index.clamp(min=0), blocks)
        slots = index[..., None].clamp(min=-1) * block_size + torch.arange(block_size, device=index.device)
        if self.token_x.ndim == 3:
            return slots.flatten(1)[:, : self.token_x.shape[1]]
        ends = self.actual_seq_len.tolist()
        lengths = [end - start for start, end in itertools.pairwise([0, *ends])]
        if min(lengths, default=0) < 0 or sum(lengths) != tokens:
            raise self.given.refusal("actual_seq_len", f"must rise from 0 or more to the {tokens} tokens", ends)
        counts = [-(-length // block_size) for length in lengths]
        if len(index) < sum(counts):
            raise self.given.refusal("cache_index", f"must list the sequences' {sum(counts)} blocks", len(index))
        owned = slots[: sum(counts)].split(counts)
        return torch.cat([own.flatten()[:length] for own, length in zip(owned, lengths, strict=True)])

    def _slots(self) -> paged.Slots | None:
        blocks, block_size = self.kv_cache.shape[:2]
        if not (self.cache_mode.startswith("PA") and blocks and self.sizes.tokens):
            return None
        slots = self._slots_of_blocks(blocks, block_size) if "BLK" in self.cache_mode else self.cache_index
        return paged.Slots(self.given.name("cache_index"), slots, blocks, block_size)

    def _rotated(self, x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The rotary embedding of `x`, [T, N, Dr]."""
        if not (self.do_rope and self.sizes.rope):
            return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
        x = x.float() if dtype == torch.float32 else x
        cos, sin = (table.reshape(len(x), 1, -1) for table in (self.rope_cos, self.rope_sin))
        rotation.rotate(x, cos, sin, self.sizes.rope // 2, "deinterleaved", y := x.new_empty(x.shape))
        return y.to(dtype)

    def _query_norm(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`c` as its product takes it, and its scales."""
        c = _project(x, self.dequant_scale_x, self.weight_dq, self.dequant_scale_w_dq, self.weight_mode)
        c = _normalised(c, self.rmsnorm_gamma_cq, self.rmsnorm_epsilon_cq, self.qc_qr_scale)
        if not self.weight_mode:
            return c.bfloat16(), None
        if self.weight_mode == MXFP8:
            codes, scales = mx_quantize_raw((c.bfloat16(),), ("e4m3", "floor", "rint", 1))
            return codes, scales
        return elements.quantize_rows(c if self.smooth_scales_cq is None else c * self.smooth_scales_cq, self.kind)

    def _queries(self, heads: Tensor, query: Tensor, query_rope: Tensor, scale: Tensor | None) -> None:
        plain, rotary = heads.split([self.sizes.head, self.sizes.rope], -1)
        absorbed, rotated = torch.bmm(plain.bfloat16().transpose(0, 1), self.weight_uk), self._rotated(rotary)
        absorbed = absorbed.transpose(0, 1)
        if scale is not None:
            absorbed, found = elements.quantize_rows(absorbed.float(), self.kind)
            scale.copy_(found)
            # Attention adds the two parts' scores before it applies their scales. A head of zeros stays finite.
            rotated = (rotated * self.quant_scale_ckv.flatten()[:1] / found.clamp(min=_TINY)).bfloat16()
        _store(query, absorbed)
        _store(query_rope, rotated)

    def _in_tiles(self, latent: Tensor, rotated: Tensor) -> Tensor:
        tiles = latent.unflatten(-1, (-1, self.tile_size))
        amax = tiles.abs().amax(-1, keepdim=True).clamp_(min=_LEAST_TILE_AMAX)
        if self.k_nope_clip_alpha is not None:
            amax *= self.k_nope_clip_alpha
            tiles = tiles.clamp(-amax, amax)
        scales = amax / elements.LARGEST[self.kind]
        parts = elements.encode(tiles / scales, self.kind), rotated, scales
        return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts if part.numel()], 1)

    def _cached_rows(self, x: Tensor) -> list[Tensor]:
        """The rows for `kv_cache`, and for `kr_cache` if it is used."""
        both = _project(x, self.dequant_scale_x, self.weight_dkv_kr, self.dequant_scale_w_dkv_kr, self.weight_mode)
        latent, rotary = both[:, None].split([self.sizes.latent, self.sizes.rope], -1)
        latent = _normalised(latent, self.rmsnorm_gamma_ckv, self.rmsnorm_epsilon_ckv, self.kc_scale)
        if self.kv_mode == PER_CHANNEL:
            scaled = latent * self.quant_scale_ckv, self._rotated(rotary, torch.float32) * self.quant_scale_ckr
            return [elements.encode(values, self.kind) for values in scaled]
        rotated = self._rotated(rotary)
        if self.kv_mode == PER_TILE:
            return [self._in_tiles(latent, rotated)]
        if self.kv_mode == PER_TENSOR:
            return [elements.encode(latent * self.quant_scale_ckv.flatten()[:1], self.kind), rotated]
        return [latent.bfloat16(), rotated]

    def compute(
        self,
        query: Tensor,
        query_rope: Tensor,
        dequant_scale_q_nope: Tensor | None,
        query_norm: Tensor | None,
        dequant_scale_q_norm: Tensor | None,
        new_kv_cache: Tensor,
        new_kr_cache: Tensor,
    ) -> None:
        slots, sizes, x = self._slots(), self.sizes, self.token_x.flatten(0, -2)
        caches = paged.start_from(self.kv_cache, new_kv_cache), paged.start_from(self.kr_cache, new_kr_cache)
        if not sizes.tokens:
            return
        c, c_scale = self._query_norm(x)
        _store(query_norm, c)
        _store(dequant_scale_q_norm, c_scale)
        heads = _project(c, c_scale, self.weight_uq_qr, self.dequant_scale_w_uq_qr, self.weight_mode)
        self._queries(heads.view(sizes.tokens, sizes.heads, -1), query, query_rope, dequant_scale_q_nope)
        for cache, rows in zip(caches, self._cached_rows(x), strict=False):
            if slots is not None and cache.numel():
                pages = paged.as_nz_pages(cache) if self.cache_mode.endswith("NZ") else cache
                slots.write(pages, rows.view(cache.dtype))
            elif cache.numel():
                _store(cache, rows)

    @staticmethod
    def samples() -> Iterator[Sample]:
        def tensors(hidden: int, rank: int, head: int, latent: int, rope: int) -> dict[str, Any]:
            shapes = {"weight_dq": (hidden, rank), "weight_uq_qr": (rank, head + rope), "weight_uk": (1, head, latent)}
            shapes |= {"weight_dkv_kr": (hidden, latent + rope), "rmsnorm_gamma_cq": (rank,)}
            shapes |= {"rmsnorm_gamma_ckv": (latent,), "rope_sin": (2, rope), "rope_cos": (2, rope)}
            found = {role: normal(shape[-1]).expand(shape) for role, shape in shapes.items()}  # which is quick to copy
            caches = {"kv_cache": normal(1, 16, 1, latent), "kr_cache": normal(1, 16, 1, rope)}
            return {"token_x": normal(2, hidden)} | found | caches | {"cache_index": torch.tensor([5, -1])}

        small = tensors(8, 8, 4, 8, 4)
        yield Sample(tensors(1024, 1536, 128, 512, 64))
        small |= {"weight_quant_mode": 1, "weight_uq_qr": torch.randint(-9, 9, (8, 8), dtype=torch.int8)}
        yield Sample(small, refused=(NULL, "dequant_scale_w_uq_qr"))
        small |= {"dequant_scale_w_uq_qr": torch.rand(1, 8)}
        yield Sample(small, cache_mode="PA", refused=(TILING, "cache_mode"))
        yield Sample(small, query_norm_flag=True, in_c={"query_norm_flag": ...}, exceeds="deepseeks_sizes")

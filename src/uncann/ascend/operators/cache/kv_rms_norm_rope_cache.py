"""Normalises and rotates the latent keys of DeepSeek's attention, and writes them to their caches."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import (
    HALVES,
    C,
    Operands,
    Outputs,
    Placeholder,
    Sample,
    Spec,
    Torch,
    VendorOperator,
    normal,
    vendor,
)
from uncann.ascend.operators.cache import paged
from uncann.ascend.operators.quant import codes
from uncann.ascend.operators.rotary import rotation
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, TILING
from uncann.mx.norm import rms_norm_raw
from uncann.runtime.checks import either

_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
_RESULTS = {"k_cache": "k_rope", "ckv_cache": "c_kv"}
"""What each cache holds. Its scale and offset are named after that."""

_SCHEMA = (
    "(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, Tensor{} k_cache, Tensor{} ckv_cache, *, "
    "Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, "
    "Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False{})"
)
_DTYPES = ", int? k_cache_dtype=None, int? ckv_cache_dtype=None"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_PROTOTYPE = (
    "(kv, gamma, cos, sin, index, aclTensor* kCacheRef, aclTensor* ckvCacheRef, kRopeScaleOptional, cKvScaleOptional, "
    "kRopeOffsetOptional, cKvOffsetOptional, {}double epsilon, const char* cacheModeOptional, bool isOutputKv, "
    "kRopeOut?, cKvOut?)"
)
_IN_C = {"shape_status": TILING, **paged.in_place(k_cache="kCacheRef", ckv_cache="ckvCacheRef")}
_FOLDER = "ops-transformer: posembedding/kv_rms_norm_rope_cache"


def _write_and_return(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """Write the caches, which the vendor's schema hides.

    The second version's schema shows the writes to compilers.
    """
    *_, k_cache, ckv_cache = tensors
    return k_cache, ckv_cache, *torch.ops.npu.npu_kv_rmsnorm_rope_cache_v2(*tensors, **options)


def _write_nz(name: str, slots: Tensor, cache: Tensor, rows: Tensor) -> None:
    """Write to an NZ cache. A block that is not contiguous has no view of its strips, so it goes through a copy."""
    block_size = cache.shape[1]
    used, blocks = (slots.clamp(min=0) // block_size).unique(return_inverse=True)
    staged, local = paged.as_bits(cache)[used].contiguous(), blocks * block_size + slots % block_size
    places = paged.Slots(name, local.where(slots >= 0, -1), len(used), block_size)
    places.write(paged.as_nz_pages(staged), paged.as_bits(rows))
    paged.as_bits(cache)[used] = staged


@vendor(
    Torch(
        f"npu_kv_rmsnorm_rope_cache{_SCHEMA.format('', '', '')} -> {_FOUR}",
        returns=("new_k_cache", "new_ckv_cache", "k_rope", "c_kv"),
        composite=_write_and_return,
    ),
    Torch(
        f"npu_kv_rmsnorm_rope_cache_v2{_SCHEMA.format('(a!)', '(b!)', _DTYPES)} -> (Tensor, Tensor)",
        returns=("k_rope", "c_kv"),
        **paged.in_place(k_cache="k_cache", ckv_cache="ckv_cache"),
    ),
    Torch(f"npu_kv_rmsnorm_rope_cache_v2_functional{_SCHEMA.format('', '', _DTYPES)} -> {_FOUR}"),
    C(f"KvRmsNormRopeCache{_PROTOTYPE.format('')}", **_IN_C),
    C(f"KvRmsNormRopeCacheV2{_PROTOTYPE.format('vOptional, ')}", **_IN_C),
)
class KvRmsNormRopeCache(VendorOperator):
    """Splits `kv`, which is [B, 1, S, R + P], and writes both parts to caches, **in place** but for `_functional`.

    ```text
    c_kv   = rms_norm(kv[..., :R], gamma, epsilon)      to ckv_cache
    k_rope = interleave_rope(kv[..., R:], cos, sin)     to k_cache
    ```

    `gamma` is [R], and the tables are [B, 1, S, P] or [B, 1, 1, P]. All have one dtype, float16 or bfloat16. The 910B
    needs an R of 512 and a P of 64. The first version returns the two caches, `k_rope` and `c_kv`. The second returns
    only the last two, and its functional form those and then the new caches. Without `is_output_kv`, `k_rope` and
    `c_kv` are zeros.

    The 910B has a second mode, in which `kv` is [B, N, S, 192] and `v` is [B, N, S, 128]. All of `kv` is normalised,
    and its first 64 elements are then rotated, which gives `k_rope`. `c_kv` is `v`. The 950 does not read `v`.

    | `cache_mode` | A cache is | `index`, which is int64, holds |
    |---|---|---|
    | `Norm` | [B, N, length, D] | [B, S]: each token's place in its own sequence |
    | `PA`, `PA_BNSD` | [blocks, block_size, N, D] | [B * S]: each token's slot |
    | `PA_BLK_BNSD` | The same | [B * ceil(S / block_size)]: a slot in each block that a sequence fills from its start |
    | `PA_NZ`, `PA_BLK_NZ` | The same shape, with each block's elements in the order of NZ | As in the two rows above |

    Each cache has the dtype of `kv`, or is quantised: int8, and on the 950 also FP8 or hifloat8, which PyTorch holds
    as uint8 and names in `k_cache_dtype` or `ckv_cache_dtype`. It then gets `x * scale + offset`, rounded from float32
    and saturated. The scale and the optional offset are float32, with one element, D or N * D. Without `v`, the 910B
    ignores the offsets, and does not quantise in the mode `Norm`.

    ```python
    kv, gamma, table = (torch.randn(shape).half().npu() for shape in [(2, 1, 1, 576), (512,), (2, 1, 1, 64)])
    k_cache, ckv_cache = (torch.zeros(2, 16, 1, width).half().npu() for width in (64, 512))
    slots = torch.tensor([17, 3]).npu()
    torch_npu.npu_kv_rmsnorm_rope_cache(kv, gamma, table, table, slots, k_cache, ckv_cache, cache_mode="PA")
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_kv_rmsnorm_rope_cache.md",
        "op-plugin: test/test_custom_ops/test_npu_kv_rms_norm_rope_cache.py",
        f"{_FOLDER}/docs/aclnnKvRmsNormRopeCacheV2.md at 307cfaf2",
        f"{_FOLDER}/op_host/kv_rms_norm_rope_cache_regbase_full_load_tiling.cpp at 4eb169fa",
    )
    in_place: ClassVar = {"new_k_cache": ("k_cache",), "new_ckv_cache": ("ckv_cache",)}

    kv: Tensor
    gamma: Tensor
    cos: Tensor
    sin: Tensor
    index: Tensor
    k_cache: Tensor
    ckv_cache: Tensor
    k_rope_scale: Tensor | None = None
    c_kv_scale: Tensor | None = None
    k_rope_offset: Tensor | None = None
    c_kv_offset: Tensor | None = None
    v: Tensor | None = None
    epsilon: float = 1e-5
    cache_mode: str = "Norm"
    is_output_kv: bool = False
    k_cache_dtype: int | None = None
    ckv_cache_dtype: int | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("cache_mode", _MODES, status=TILING)
        self.has_v = self.chip == ASCEND_910B and self.v is not None and self.v.ndim > 0
        widths = self._check_tokens(given)
        self.kinds = {cache: self._check_quantization(given, cache, width) for cache, width in widths.items()}
        self._check_caches(given, widths)
        result = Spec if self.is_output_kv else Placeholder
        results = {_RESULTS[role]: result((*self.kv.shape[:3], size), self.kv.dtype) for role, size in widths.items()}
        return results | {f"new_{role}": paged.updated(given, role) for role in widths}

    def _check_tokens(self, given: Operands) -> dict[str, int]:
        """Check the tokens, and return the width of a head in each cache."""
        given.check_dtype(HALVES, "kv")
        given.check_dtype((self.kv.dtype,), "gamma", "cos", "sin", *(["v"] if self.has_v else []))
        given.check_rank((4,), "kv", "cos", status=TILING)
        given.check_rank((1,), "gamma", status=TILING)
        (batch, heads, length, _), normed, rotated = self.kv.shape, self.gamma.shape[0], self.cos.shape[3]
        if self.chip == ASCEND_910B:
            normed, rotated = 192 if self.has_v else 512, 64
        if not normed or not rotated:
            given.check_not_empty("gamma", "cos")
        given.check_shape("gamma", (normed,), status=TILING)
        heads = heads if self.has_v else 1
        given.check_shape("kv", (batch, heads, length, normed + (0 if self.has_v else rotated)), status=TILING)
        given.check_shape("cos", (batch, heads, length, rotated), (batch, heads, 1, rotated), status=TILING)
        given.check_shape("sin", self.cos.shape, status=TILING)
        rotation.check_pairs(given, "cos", "half")
        if not self.has_v:
            return {"k_cache": rotated, "ckv_cache": normed}
        given.check_shape("v", (batch, heads, length, 128), status=TILING)
        return {"k_cache": normed, "ckv_cache": 128}

    def _check_quantization(self, given: Operands, cache: str, width: int) -> str | None:
        """Check a cache's scales, and return the kind of its codes, if it has any."""
        kind, scale, offset = given.element_type(cache), f"{_RESULTS[cache]}_scale", f"{_RESULTS[cache]}_offset"
        if given[stated := f"{cache}_dtype"] is not None:
            names = {kind, *(("int8", "hifloat8", *codes.FP8) if given[cache].itemsize == 1 else ())}
            kind = given.choose_dtype(stated, {name: name for name in sorted(names)})
        if kind == given.element_type("kv"):
            return None
        kinds: tuple[str, ...] = ("int8", "hifloat8", *codes.FP8)
        if self.chip == ASCEND_910B:
            kinds = ("int8",) if self.has_v or self.cache_mode != "Norm" else ()
        if kind not in kinds:
            expected = either(map(str.upper, (given.element_type("kv"), *kinds)))
            raise given.refusal(cache, f"dtype must be {expected} on the {self.chip} in this mode", kind.upper())
        given.require(scale, why=f" for a quantised {given.name(cache)}")
        given.check_dtype((torch.float32,), scale, offset)
        for role in (scale, offset):
            if given[role] is not None and given[role].numel() not in (counts := (1, width, self.kv.shape[1] * width)):
                raise given.refusal(
                    role, f"must have {either(sorted({*counts}))} elements", given[role].numel(), TILING
                )
        return kind

    def _check_caches(self, given: Operands, widths: dict[str, int]) -> None:
        given.check_rank((4,), *widths, status=TILING)
        given.check_not_empty(*widths)
        (batch, heads, length, _), (blocks, block_size, places, _) = self.kv.shape, self.k_cache.shape
        outer = (max(blocks, batch), heads, places) if self.cache_mode == "Norm" else (blocks, block_size, heads)
        for role, width in widths.items():
            given.check_shape(role, (*outer, width), status=TILING)
            if self.cache_mode.endswith("NZ") and width * given[role].itemsize % paged.STRIP_BYTES:
                raise given.refusal(
                    role, "must have heads of a multiple of 32 bytes for NZ", f"{width} elements", TILING
                )
        given.check_dtype((torch.int64,), "index")
        count = batch * (-(-length // block_size) if "BLK" in self.cache_mode else length)
        if self.index.numel() != count:
            raise given.refusal("index", f"must have {count} elements", f"shape {list(self.index.shape)}", TILING)

    def _slots(self) -> Tensor:
        """Each token's slot. In the mode Norm, a sequence's part of a cache is its block."""
        if self.cache_mode in ("PA", "PA_BNSD", "PA_NZ") or not self.index.numel():
            return self.index.flatten()
        (batch, _, length, _), device = self.kv.shape, self.kv.device
        index = self.index.reshape(batch, -1)
        if self.cache_mode == "Norm":
            paged.Slots(self.form.names["index"], index, places := self.k_cache.shape[2])
            slots = index + torch.arange(batch, device=device)[:, None] * places
        else:
            tokens, block_size = torch.arange(length, device=device), self.k_cache.shape[1]
            index = index[:, tokens // block_size]
            slots = index - index % block_size + tokens % block_size
        return slots.where(index >= 0, -1).flatten()

    def _normalised(self, x: Tensor, is_wide: bool, out: Tensor | None) -> Tensor:
        if is_wide:
            return torch.rms_norm(x.float(), x.shape[-1:], self.gamma.float(), self.epsilon)
        out = x.new_empty(x.shape) if out is None else out
        rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
        rms_norm_raw.fill((x, self.gamma), (self.epsilon,), (out, rstd))
        return out

    def _rotated(self, x: Tensor, is_wide: bool, out: Tensor | None) -> Tensor:
        if is_wide:
            even, odd = x[..., 0::2].float(), x[..., 1::2].float()
            return torch.cat([even, odd], -1) * self.cos + torch.cat([-odd, even], -1) * self.sin
        out = x.new_empty(x.shape) if out is None else out
        rotation.rotate(x, self.cos, self.sin, x.shape[-1] // 2, "deinterleaved", out)
        return out

    def _results(self, k_rope: Tensor | None, c_kv: Tensor | None) -> tuple[Tensor, Tensor]:
        """The two results: in float32 where more is to be done with them, and otherwise in the outputs, if there are
        any.
        """
        rotated, normed = self.cos.shape[3], self.gamma.shape[0]
        if self.has_v:
            key = self._normalised(self.kv, True, None)
            return torch.cat([self._rotated(key[..., :rotated], True, None), key[..., rotated:]], -1), self.given["v"]
        return (
            self._rotated(self.kv[..., normed:], bool(self.kinds["k_cache"]), k_rope),
            self._normalised(self.kv[..., :normed], bool(self.kinds["ckv_cache"]), c_kv),
        )

    def _stored(self, cache: str, x: Tensor) -> Tensor:
        """`x` as the cache holds it."""
        if (kind := self.kinds[cache]) is None:
            return x.to(self.kv.dtype)

        def by_head(numbers: Tensor) -> Tensor:
            return numbers.reshape(-1, 1, min(numbers.numel(), x.shape[-1]))

        values = codes.widened(x).mul_(by_head(getattr(self, f"{_RESULTS[cache]}_scale")))
        offset = getattr(self, f"{_RESULTS[cache]}_offset")
        if offset is not None and (self.has_v or self.chip != ASCEND_910B):
            values += by_head(offset)
        return codes.encode(values, kind)

    def compute(self, k_rope: Tensor | None, c_kv: Tensor | None, new_k_cache: Tensor, new_ckv_cache: Tensor) -> None:
        is_paged, name, slots = self.cache_mode != "Norm", self.form.names["index"], self._slots()
        places = paged.Slots(name, slots, self.k_cache.shape[0], self.k_cache.shape[1 if is_paged else 2])
        caches = paged.start_from(self.k_cache, new_k_cache), paged.start_from(self.ckv_cache, new_ckv_cache)
        if not self.kv.numel():
            return
        for role, x, out, cache in zip(_RESULTS, self._results(k_rope, c_kv), (k_rope, c_kv), caches, strict=True):
            if out is not None and out is not x:
                out.copy_(x)
            rows = self._stored(role, x).transpose(1, 2)
            if not self.cache_mode.endswith("NZ"):
                places.write(cache if is_paged else cache.transpose(1, 2), rows)
            elif cache[0].is_contiguous():
                places.write(paged.as_nz_pages(cache), rows)
            else:
                _write_nz(name, slots, cache, rows)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {
            "kv": normal(1, 1, 3, 48),
            "gamma": normal(32),
            "cos": normal(1, 1, 3, 16),
            "sin": normal(1, 1, 3, 16),
        }
        common |= {"k_cache": normal(2, 2, 1, 16), "ckv_cache": normal(2, 2, 1, 32), "index": torch.tensor([3, -1, 0])}
        quantized = {"ckv_cache": torch.ones(2, 2, 1, 32, dtype=torch.int8), "c_kv_scale": torch.full((32,), 9.0)}
        yield Sample(common, cache_mode="PA", is_output_kv=True)
        yield Sample(common | quantized, cache_mode="PA_BLK_NZ", index=torch.tensor([2, 0]))
        yield Sample(common, cache_mode="PA", index=torch.tensor([0, 4, 1]), refused=(INVALID, "index"))
        yield Sample(common, cache_mode="PA", chip=ASCEND_910B, refused=(TILING, "gamma"))

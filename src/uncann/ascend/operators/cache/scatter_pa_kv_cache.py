"""Writes the keys and values of a step's tokens to paged caches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, like, normal, vendor
from uncann.ascend.operators.cache import compression, paged, scattering
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID

_SCHEMA = (
    "(Tensor key, Tensor value, Tensor{} key_cache, Tensor{} value_cache, Tensor slot_mapping, *, "
    f"{scattering.COMPRESSION}, str? cache_mode='PA_NZ')"
)
_FOLDER = "ops-transformer: attention/scatter_pa_kv_cache"


@vendor(
    Torch(
        f"npu_scatter_pa_kv_cache{_SCHEMA.format('(a!)', '(b!)')} -> ()",
        returns=(),
        **paged.in_place(key_cache="key_cache", value_cache="value_cache"),
    ),
    Torch(f"npu_scatter_pa_kv_cache_functional{_SCHEMA.format('', '')} -> (Tensor, Tensor)"),
    C(
        "ScatterPaKvCache(key, aclTensor* keyCacheRef, slotMapping, value?, aclTensor* valueCacheRef?, "
        f"{scattering.COMPRESSION_IN_C}, const char* cacheModeOptional, const char* scatterModeOptional, "
        "const aclIntArray* stridesOptional, const aclIntArray* offsetsOptional)",
        private_formats=("key_cache", "value_cache", "new_key_cache", "new_value_cache"),
        compress_seq_offsets="compressSeqOffsetOptional",
        **paged.in_place(key_cache="keyCacheRef", value_cache="valueCacheRef"),
    ),
)
class ScatterPaKvCache(scattering.Scattering):
    """Writes token `t` of `key` and `value`, which are [T, N, D], to slot `slot_mapping[t]` of the caches, in place.

    The values may have another D, and for NZ another dtype. A `value` that is null or has no dimensions means that
    there are only keys. The slots are int32 or int64. A cache has the dtype of its tokens: float16, bfloat16 or int8,
    and on the 950 also float32, the other integers of up to 32 bits, FP8, hifloat8 and FP4.

    | `cache_mode` | A cache is |
    |---|---|
    | `"PA_NZ"`, which is PyTorch's default | [blocks, N * D / C, block_size, C] or [blocks, N, D / C, block_size, C] |
    | `"Norm"` or None | [blocks, block_size, N, D] |

    With `"Norm"`, tokens that are [B, S, N, D] are *compressed*. The caches then have an N of 1, and each head of each
    sequence has its own entry in `slot_mapping`, `compress_lens` and `compress_seq_offsets`, which are [B, N] or
    [B * N]. From its slot on, a head writes these of its `seq_lens[b]` tokens:

    | Compression | It writes |
    |---|---|
    | Alibi, without `compress_seq_offsets` | The last `compress_lens` |
    | Rope, with them | All, with one mean in place of the `compress_lens` from the offset, unless that is -1 |
    | Omni, only in C | The same without that mean |

    In C, `scatterModeOptional` may name one of the three, and the sequences may then be packed as [T, N, D]. With
    `"NHSD"`, a cache is [blocks, N, block_size, D]. With `"Nct"`, key `t` starts `offsets[0] + t * strides[0]` elements
    after its tensor's data address, and the second entries place the values.

    ```python
    key, cache = torch.randn(2, 1, 16).half().npu(), torch.zeros(2, 3, 4, 1, 16).half().npu()
    torch_npu.npu_scatter_pa_kv_cache(key, key, cache[0], cache[1], torch.tensor([5, -1]).npu(), cache_mode="Norm")
    assert torch.equal(cache[0, 1, 1], key[0])
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_scatter_pa_kv_cache.md",
        f"{_FOLDER}/docs/aclnnScatterPaKvCache.md at 107749eb",
        f"{_FOLDER}/op_host/scatter_pa_kv_cache_tiling_arch35.cpp at 66643f30",
        f"{_FOLDER}/op_host/op_api/aclnn_scatter_pa_kv_cache.cpp at 99f75f53",
        f"{_FOLDER}/tests/st at 3691b99f",
    )

    value: Tensor | None
    value_cache: Tensor
    cache_mode: str | None = None
    scatter_mode: str | None = None
    strides: list[int] | None = None
    offsets: list[int] | None = None

    def plan(self, given: Operands) -> Outputs:
        if self.cache_mode:
            given.check_option("cache_mode", ("Norm", "PA_NZ"))
        self.mode = "None" if self.cache_mode == "PA_NZ" else self.scatter_mode or "None"
        if self.mode != "None":
            given.check_option("scatter_mode", ("None", "Nct", "NHSD", *compression.MODES))
            given.check_rank((3, 4 if self.mode in compression.MODES else 3), "key")
        for role in ("strides", "offsets") if self.mode == "Nct" else ():
            if len(given[role] or ()) < 2 or min(given[role][:2]) < 0:
                raise given.refusal(role, "must be two numbers, none negative, for Nct", given[role])
        layout = "NZ" if self.cache_mode == "PA_NZ" else "NHSD" if self.mode == "NHSD" else "ND"
        self.has_values = self.value is not None and self.value.ndim > 0
        if self.has_values:
            given.require("value_cache")
        roles = ("key", "value") if self.has_values else ("key",)
        outputs = self.plan_writes(given, roles, (layout,), self.mode if self.mode in compression.MODES else "")
        if self.has_values and layout != "NZ":
            given.check_dtype((self.key.dtype,), "value")
        return outputs if given.in_c else {"new_value_cache": like(self.value_cache), **outputs}

    def _placed(self, role: str, entry: int) -> Tensor:
        """The tokens of the mode Nct."""
        tokens, stride, offset = self.given[role], self.given["strides"][entry], self.given["offsets"][entry]
        count, width = len(tokens), tokens.shape[1] * tokens.shape[2]
        if (offset + (count - 1) * stride + width) * tokens.itemsize > tokens.untyped_storage().nbytes():
            expected = f"and {self.given.name('offsets')} must keep every token within {self.given.name(role)}"
            raise self.given.refusal("strides", expected, f"{stride} and {offset}")
        return tokens.as_strided((count, width), (stride, 1), offset)

    def compute(self, new_key_cache: Tensor, new_value_cache: Tensor) -> None:
        key = self._placed("key", 0) if self.mode == "Nct" else self.key
        if self.value is None or not self.has_values:
            self.write((key, self.key_cache, new_key_cache))
            if new_value_cache is not None:
                paged.start_from(self.value_cache, new_value_cache)
            return
        value = self._placed("value", 1) if self.mode == "Nct" else self.value
        self.write((key, self.key_cache, new_key_cache), (value, self.value_cache, new_value_cache))

    @staticmethod
    def samples() -> Iterator[Sample]:
        nd = {**scattering.sample_tokens(), "value": normal(3, 2, 32), "value_cache": normal(2, 4, 2, 32)}
        nd |= {"cache_mode": "Norm"}
        yield Sample(nd, chip=ASCEND_910B)
        yield Sample(nd, key_cache=normal(2, 2, 4, 16), value_cache=normal(2, 2, 2, 4, 16), cache_mode="PA_NZ")
        yield Sample(nd | scattering.sample_compression(), value=normal(1, 3, 2, 4), value_cache=normal(2, 4, 1, 4))
        yield Sample(nd, slot_mapping=torch.tensor([0, 8, 1]), refused=(INVALID, "slot_mapping"))
        yield Sample(nd, cache_mode="PA_NZ", refused=(INVALID, "key_cache"))
        yield Sample(nd, key=torch.ones(3, 2, 16), chip=ASCEND_910B, refused=(INVALID, "key"))

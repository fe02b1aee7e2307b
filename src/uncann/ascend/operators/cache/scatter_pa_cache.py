"""Writes a step's tokens to one paged cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Torch, vendor
from uncann.ascend.operators.cache import paged, scattering
from uncann.ascend.settings import ONLY_950
from uncann.ascend.status import INVALID

_SCHEMA = f"(Tensor key, Tensor slot_mapping, *, {scattering.COMPRESSION}, Tensor(a!) key_cache)"
_IN_PLACE = paged.in_place(key_cache="key_cache")


def _write(key: Tensor, slot_mapping: Tensor, *, key_cache: Tensor, **options: Any) -> Tensor:
    """Write the cache through an operator that does not return it: compilers can follow a write only then."""
    torch.ops.npu._npu_scatter_pa_cache(key, slot_mapping, key_cache=key_cache, **options)
    return key_cache


@vendor(
    Torch(f"npu_scatter_pa_cache.value{_SCHEMA} -> Tensor(a!)", composite=_write, **_IN_PLACE),
    Torch(f"_npu_scatter_pa_cache{_SCHEMA} -> ()", private=True, returns=(), **_IN_PLACE),
    C(
        f"ScatterPaCache(key, aclTensor* keyCacheRef, slotMapping, {scattering.COMPRESSION_IN_C}, "
        "const char* cacheMode)",
        compress_seq_offsets="compressSeqOffsetOptional",
        **paged.in_place(key_cache="keyCacheRef"),
    ),
)
class ScatterPaCache(scattering.Scattering):
    """`npu_scatter_pa_kv_cache` in the mode `"Norm"`, for keys alone. It returns `key_cache`.

    It has the compressions Alibi and Rope, for tokens that are neither FP8, hifloat8 nor FP4.

    ```python
    key, cache = torch.randn(2, 1, 16).npu(), torch.zeros(3, 4, 1, 16).npu()
    torch_npu.npu_scatter_pa_cache(key, torch.tensor([5, 0]).npu(), key_cache=cache)
    ```
    """

    chips = ONLY_950
    sources = (
        "op-plugin: op_plugin/config/op_plugin_functions.yaml",
        "ops-transformer: attention/scatter_pa_cache/README.md at 36c13d05",
    )

    cache_mode: str = "Norm"

    def plan(self, given: Operands) -> Outputs:
        given.check_option("cache_mode", ("Norm", ""))
        if self.key.ndim == 4 and "float8" in (name := given.element_type("key")):
            raise given.refusal("key", "dtype must be no float of 8 bits, to be compressed", name.upper())
        return self.plan_writes(given, ("key",), ("ND",))

    def compute(self, new_key_cache: Tensor) -> None:
        self.write((self.key, self.key_cache, new_key_cache))

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(scattering.sample_tokens())
        yield Sample(scattering.sample_compression(), seq_lens=torch.tensor([4]), refused=(INVALID, "seq_lens"))

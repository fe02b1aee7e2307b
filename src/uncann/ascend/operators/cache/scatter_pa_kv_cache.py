"""Writes the keys and values of a step's tokens to paged caches."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.operators.cache import paged
from uncann.ascend.status import INVALID

_OPTIONS = (
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
    "str? cache_mode='PA_NZ'"
)
_IN_PLACE: dict[str, Any] = {"key_cache": "key_cache", "new_key_cache": "key_cache"}
_IN_PLACE |= {"value_cache": "value_cache", "new_value_cache": "value_cache"}


@vendor(
    Torch(
        f"npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, {_OPTIONS})"
        " -> ()",
        returns=(),
        **_IN_PLACE,
    ),
    Torch(
        "npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, "
        f"{_OPTIONS}) -> (Tensor, Tensor)"
    ),
)
class ScatterPaKvCache(VendorOperator):
    """Writes token `t` of `key` and `value`, which are [T, N, D], to slot `slot_mapping[t]` of the caches, in place.

    ```python
    key, cache = torch.randn(2, 1, 16).half().npu(), torch.zeros(2, 3, 4, 1, 16).half().npu()
    torch_npu.npu_scatter_pa_kv_cache(key, key, cache[0], cache[1], torch.tensor([5, -1]).npu(), cache_mode="Norm")
    assert torch.equal(cache[0, 1, 1], key[0])
    ```
    """

    sources = ("op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_scatter_pa_kv_cache.md",)
    missing = ("compress_lens", "compress_seq_offsets", "seq_lens")
    in_place: ClassVar = {"new_key_cache": ("key_cache",), "new_value_cache": ("value_cache",)}

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slot_mapping: Tensor
    cache_mode: str | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_option("cache_mode", (None, "Norm", "PA_NZ"))
        self.is_nz = self.cache_mode == "PA_NZ"
        given.check_dtype((torch.int32, torch.int64), "slot_mapping")
        given.check_rank((3,), "key", "value")
        given.check_rank((4, 5 if self.is_nz else 4), "key_cache", "value_cache")
        given.check_shape("slot_mapping", self.key.shape[:1])
        given.check_shape("value", (*self.key.shape[:2], self.value.shape[2]))
        self.blocks, self.block_size = self.key_cache.shape[0], self.key_cache.shape[-2 if self.is_nz else 1]
        for role in ("key", "value"):
            given.check_dtype((given[role].dtype,), f"{role}_cache")
            cache, width = given[f"{role}_cache"], math.prod(given[role].shape[1:])
            shape = (paged.nz_pages(cache) if self.is_nz else cache).shape
            if (*shape[:2], math.prod(shape[2:])) != (self.blocks, self.block_size, width):
                expected = f"must hold {self.blocks} blocks of {self.block_size} tokens of {width} elements"
                raise given.refusal(f"{role}_cache", expected, f"shape {list(cache.shape)}")
        return {"new_key_cache": like(self.key_cache), "new_value_cache": like(self.value_cache)}

    def compute(self, new_key_cache: Tensor, new_value_cache: Tensor) -> None:
        slots = paged.Slots(self.form.names["slot_mapping"], self.slot_mapping, self.blocks, self.block_size)
        for rows, old, new in (
            (self.key, self.key_cache, new_key_cache),
            (self.value, self.value_cache, new_value_cache),
        ):
            paged.start_from(old, new)
            slots.write(paged.nz_pages(new) if self.is_nz else new, rows)

    @staticmethod
    def samples() -> Iterator[Sample]:
        tokens = {"key": normal(3, 2, 16), "value": normal(3, 2, 32), "slot_mapping": torch.tensor([5, -1, 0])}
        nd = tokens | {"key_cache": normal(2, 4, 2, 16), "value_cache": normal(2, 4, 2, 32), "cache_mode": "Norm"}
        yield Sample(nd)
        yield Sample(tokens, key_cache=normal(2, 2, 4, 16), value_cache=normal(2, 2, 2, 4, 16), cache_mode="PA_NZ")
        yield Sample(nd, slot_mapping=torch.tensor([0, 8, 1]), refused=(INVALID, "slot_mapping"))

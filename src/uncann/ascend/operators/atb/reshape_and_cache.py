"""Writes the keys and values of a step's tokens to paged caches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Outputs, Sample, Torch, normal, vendor
from uncann.ascend.operators.cache import paged, scattering
from uncann.ascend.status import INVALID


@vendor(
    Torch(
        "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
        "Tensor slot_indices) -> ()",
        namespace="atb",
        returns=(),
        slot_mapping="slot_indices",
        **paged.in_place(key_cache="key_cache", value_cache="value_cache"),
    )
)
class ReshapeAndCache(scattering.Scattering):
    """Writes token `t` of `key` and `value`, which are [T, Nkv, D], to slot `slot_indices[t]` of the caches, in place.

    Each cache has the dtype of its tokens, which is float16, bfloat16 or int8. The slots are int32, and are treated as
    by the other [writes to caches](cache.md).

    ```python
    key, cache = torch.randn(2, 1, 16).half().npu(), torch.zeros(2, 3, 4, 1, 16).half().npu()
    torch_npu._npu_reshape_and_cache(key, key, cache[0], cache[1], torch.tensor([5, -1]).int().npu())
    assert torch.equal(cache[0, 1, 1], key[0])
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/atb/ReshapeAndCachAtb.cpp",
        "op-plugin: test/test_custom_ops/test_atb_reshape_and_cache.py",
        "atb: ops_configs/atb_ops_info.ini",
    )

    value: Tensor
    value_cache: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((*HALVES, torch.int8), "key", "value")
        given.check_dtype((torch.int32,), "slot_mapping")
        return self.plan_writes(given, ("key", "value"), ("ND", "NZ"))

    def compute(self, new_key_cache: Tensor, new_value_cache: Tensor) -> None:
        self.write((self.key, self.key_cache, new_key_cache), (self.value, self.value_cache, new_value_cache))

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {**scattering.sample_tokens(), "value": normal(3, 2, 8), "value_cache": normal(2, 4, 2, 8)}
        yield Sample(common)
        yield Sample(common, value_cache=normal(2, 3, 2, 8), refused=(INVALID, "value_cache"))

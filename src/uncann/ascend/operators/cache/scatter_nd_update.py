"""Replaces the slices of a tensor that indices name."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import MAX_RANK, C, Operands, Outputs, Sample, Torch, VendorOperator, normal, vendor
from uncann.ascend.contract.checks import may_read
from uncann.ascend.operators.cache import layouts, paged
from uncann.ascend.settings import ASCEND_910B
from uncann.ascend.status import INVALID, TILING

_ELEMENTS = ("float32", "float16", "bfloat16", "bool", "int64", "int8")
_ON_910B, _ON_950 = ("int16", "int32"), ("uint8", "float8_e5m2", "float8_e4m3fn", "hifloat8")
_IN_PLACE = "(Tensor(a!) self, Tensor indices, Tensor updates)"


def _update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Update `x` through an operator that does not return it: compilers can follow a write only then."""
    torch.ops.npu._npu_scatter_nd_update_inplace(x, indices, updates)
    return x


@vendor(
    Torch("npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor", x="self"),
    Torch(f"npu_scatter_nd_update_{_IN_PLACE} -> Tensor(a!)", composite=_update, **paged.in_place(x="self")),
    Torch(f"_npu_scatter_nd_update_inplace{_IN_PLACE} -> ()", private=True, returns=(), **paged.in_place(x="self")),
    C("ScatterNdUpdate(aclTensor* varRef, indices, updates)", **paged.in_place(x="varRef")),
)
class ScatterNdUpdate(VendorOperator):
    """`self[tuple(indices[i])] = updates[i]`, for each `i` in all but the last dimension of `indices`.

    `indices` is int32 or int64, with a shape of [..., K], and `updates` is [..., *self.shape[K:]]. An index with a
    negative entry is padding, and is skipped: it does not count from the end. The form with an underscore writes in
    place, and the other one returns a copy.

    `self` and `updates` have one dtype: float32, float16, bfloat16, bool, int64 or int8. The 910B also takes int16 and
    int32, and the 950 uint8, FP8 and hifloat8.

    ```python
    x = torch.zeros(4, 2).npu()
    torch_npu.npu_scatter_nd_update_(x, torch.tensor([[2], [-1]]).npu(), torch.ones(2, 2).npu())
    assert x[:, 0].tolist() == [0, 0, 1, 0]
    ```
    """

    sources = (
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_scatter_nd_update_.md",
        "ops-nn: index/scatter_nd_update",
    )
    in_place: ClassVar = {"new_x": ("x",)}

    x: Tensor
    indices: Tensor
    updates: Tensor

    def plan(self, given: Operands) -> Outputs:
        layouts.check_element(given, "x", (*_ELEMENTS, *(_ON_910B if self.chip == ASCEND_910B else _ON_950)))
        given.check_dtype(layouts.INDICES, "indices")
        given.check_dtype((self.x.dtype,), "updates")
        given.check_rank((1, MAX_RANK), "x", "indices", status=TILING)
        *places, rank = self.indices.shape
        if not 1 <= rank <= self.x.ndim:
            expected = f"must have a last dimension from 1 to {self.x.ndim}"
            raise given.refusal("indices", expected, f"shape {list(self.indices.shape)}", TILING)
        given.check_shape("updates", (*places, *self.x.shape[int(rank) :]), status=TILING)
        return {"new_x": paged.updated(given, "x")}

    def compute(self, new_x: Tensor) -> None:
        sizes = self.x.shape[: self.indices.shape[-1]]
        indices = self.indices.reshape(-1, len(sizes))
        if len(indices) and may_read(indices):
            for dim, (most, size) in enumerate(zip(indices.amax(0).tolist(), sizes, strict=True)):
                if most >= size:
                    raise self.given.refusal("indices", f"must be less than {size} in dimension {dim}", most)
        if len(sizes) > 1:
            slots = sum(column.long() * math.prod(sizes[dim + 1 :]) for dim, column in enumerate(indices.unbind(1)))
            indices = torch.where((indices < 0).any(1), -1, slots)
        places = paged.Slots(self.form.names["indices"], indices, *sizes)
        places.write(paged.start_from(self.x, new_x), self.updates)

    @staticmethod
    def samples() -> Iterator[Sample]:
        common = {"x": normal(3, 4, 2), "indices": torch.tensor([[2, 1], [-1, 0], [0, 3]]), "updates": normal(3, 2)}
        yield Sample(common)
        yield Sample(common, indices=torch.tensor([[0, 4]] * 3), refused=(INVALID, "indices"))
        yield Sample(common, updates=normal(3, 3), refused=(TILING, "updates"))

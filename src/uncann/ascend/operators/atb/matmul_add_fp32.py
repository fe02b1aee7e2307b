"""Accumulates a weight's gradient in float32."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from uncann.ascend.contract import HALVES, Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.operators.cache.paged import start_from
from uncann.ascend.status import INVALID


@vendor(
    Torch(
        "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()", namespace="atb", returns=(), c="C", y="C"
    )
)
class MatmulAddFp32(VendorOperator):
    """`C += x.T @ weight`, in place. The product is never rounded below float32.

    `x` is [K, M] and `weight` is [K, N], both float16 or both bfloat16, and `C` is float32 [M, N]. All three may have a
    batch dimension in front.

    ```python
    x, total = torch.ones(2, 4).half().npu(), torch.ones(4, 4).npu()
    torch_npu._npu_matmul_add_fp32(x, x, total)
    assert total[0, 0] == 3
    ```
    """

    sources = ("op-plugin: op_plugin/ops/atb/LinearAtb.cpp", "op-plugin: test/test_custom_ops/test_atb_linear.py")
    in_place: ClassVar = {"y": ("c",)}

    x: Tensor
    weight: Tensor
    c: Tensor

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype(HALVES, "x")
        given.check_rank((2, 3), "x", "weight")
        given.check_matches(Spec((*self.x.shape[:-1], self.weight.shape[-1]), self.x.dtype), "weight")
        return {"y": Spec((*self.x.shape[:-2], self.x.shape[-1], self.weight.shape[-1]), torch.float32)}

    def compute(self, y: Tensor) -> None:
        accumulate = y.addmm_ if y.ndim == 2 else y.baddbmm_
        start_from(self.c, y)
        accumulate(self.x.float().mT, self.weight.float())

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(5, 3), weight=normal(5, 4), c=torch.randn(3, 4))
        yield Sample(x=normal(5, 3), weight=normal(4, 4), c=torch.randn(3, 4), refused=(INVALID, "weight"))
        yield Sample(x=normal(5, 3), weight=normal(5, 4), c=normal(3, 4), refused=(INVALID, "c"))

"""`npu_attention_update`, which merges attention over several parts of the keys."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import FLOATS, C, Operands, Outputs, Sample, Torch, VendorOperator, like, normal, vendor
from uncann.ascend.operators.attention.problem import LOWEST
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_MOST_PARTS = {ASCEND_910B: 128, ASCEND_950: 16}


@vendor(
    Torch("npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)"),
    C(
        "AttentionUpdate(const aclTensorList* lse, const aclTensorList* localOut, int64_t updateType, aclTensor* out, "
        "aclTensor* lseOut?)"
    ),
)
class AttentionUpdate(VendorOperator):
    """`lse_out = log(sum(exp(lse[i])))` and `out = sum(exp(lse[i] - lse_out) * local_out[i])`, over the parts `i`.

    Given the output and the log-sum-exp of attention over each part of the keys, this is attention over all of them.
    There are at most 16 parts on the 950, and 128 on the 910B. Each `lse` is float32 `[R]`. Each `local_out` is
    float16, bfloat16 or float32 `[R, D]`, where `D` is a multiple of 8 and at most 512.

    `update_type` 1 returns `lse_out`. With 0 the second result is None, and in C it must be null.

    An `lse` of either infinity marks a row that saw no key in that part, and has a weight of 0. A row that saw none in
    any part gives zeros and an `lse_out` of negative infinity here. The vendor's formula leaves that row undefined.

    ```python
    lse, parts = torch.randn(2, 4).npu(), torch.randn(2, 4, 32).npu()
    out, merged = torch_npu.npu_attention_update(list(lse), list(parts), 1)
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/AttentionUpdateKernelNpuOpApi.cpp",
        "op-plugin: docs/zh/custom_APIs/torch_npu/torch_npu-npu_attention_update.md",
        "ops-transformer: attention/attention_update at 6105ab50f4",
    )

    lse: list[Tensor]
    local_out: list[Tensor]
    update_type: int

    def plan(self, given: Operands) -> Outputs:
        given.check_option("update_type", (0, 1))
        if given.in_c and (given["lse_out"] is not None) != self.update_type:
            expected = f"must be {'a tensor' if self.update_type else 'null'} for updateType {self.update_type}"
            raise given.refusal("lse_out", expected, "null" if self.update_type else "a tensor")
        parts, most = len(self.lse), _MOST_PARTS[self.chip]
        if not 1 <= parts <= most:
            raise given.refusal("lse", f"must hold from 1 to {most} tensors", parts)
        if len(self.local_out) != parts:
            raise given.refusal("local_out", f"must hold as many tensors as lse, {parts}", len(self.local_out))
        given.check_dtype((torch.float32,), "lse")
        given.check_dtype(FLOATS, "local_out")
        given.check_rank((2,), "local_out")
        given.check_matches(out := like(self.local_out[0]), "local_out")
        rows, width = out.shape
        given.check_shape("lse", (rows,))
        if not 0 < width <= 512 or width % 8:
            raise given.refusal("local_out", "must have a head size that is a multiple of 8, from 8 to 512", width)
        return {"out": out, "lse_out": like(self.lse[0]) if self.update_type else None}

    def compute(self, out: Tensor, lse_out: Tensor | None) -> None:
        weights = torch.stack(self.lse).nan_to_num_(torch.nan, -torch.inf, -torch.inf)
        largest = weights.amax(0).clamp_(min=LOWEST)
        total = weights.sub_(largest).exp_().sum(0)
        if lse_out is not None:
            torch.add(total.log(), largest, out=lse_out)
        shares = weights.div_(total.clamp_(min=1))[..., None]  # the total is 0, or includes exp(0)
        merged = torch.mul(self.local_out[0], shares[0], out=out if out.dtype == torch.float32 else None)
        for part, share in zip(self.local_out[1:], shares[1:], strict=True):
            merged.addcmul_(part, share)
        out.copy_(merged)

    @staticmethod
    def samples() -> Iterator[Sample]:
        lse = [torch.randn(3), torch.tensor([0.5, torch.inf, -torch.inf])]
        yield Sample(lse=lse, local_out=[normal(3, 8), normal(3, 8)], update_type=1)
        yield Sample(lse=lse, local_out=[torch.randn(3, 8), torch.randn(3, 8)], update_type=0)
        yield Sample(lse=lse, local_out=[normal(3, 8)], update_type=1, refused=(INVALID, "local_out"))

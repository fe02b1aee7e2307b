"""`npu_convert_weight_to_int4pack`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Packed, Sample, Spec, Torch, VendorOperator, limit, vendor
from uncann.ascend.operators.format.labels import Format, format_of, label
from uncann.ascend.operators.matmul.factors import E2M1
from uncann.ascend.operators.matmul.sample_operands import int32
from uncann.ascend.operators.quant.codes import pack_into
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID

_ADAPTER = "op-plugin: op_plugin/ops/opapi/ConvertWeightToINT4PackKernelNpuOpApi.cpp"
_PACKED_FORMATS = {
    Format.FRACTAL_NZ: Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16: Format.FRACTAL_NZ_C0_2,
    Format.FRACTAL_NZ_C0_32: Format.FRACTAL_NZ_C0_4,
}
_HALF, _ONE, _SIX = 252, 254, 259
"""The exponent of these float32 numbers, and after it the first bit of their mantissa."""


def _e2m1_codes(values: Tensor) -> Tensor:
    bits = values.view(torch.int32)
    leading = bits >> 22 & 0x1FF
    is_known = (leading == 0) | (leading == _HALF) | ((leading >= _ONE) & (leading <= _SIX))
    magnitudes = (leading - _HALF).clamp_(min=0).add_(leading == _HALF)
    return magnitudes.bitwise_or_(bits >> 28 & 8).mul_(is_known)


@vendor(
    Torch("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor"),
    C(
        "ConvertWeightToINT4Pack(weight, aclTensor* weightInt4Pack)",
        headers=("aclnn_convert_weight_to_int4_pack.h",),
        private_formats=("words",),
        words="weightInt4Pack",
    ),
)
class ConvertWeightToInt4pack(VendorOperator):
    """Packs eight 4-bit codes into each element, along the last dimension, with the first in the lowest bits.

    `weight` has rank 2, and a last size that is a multiple of 8. The result has its dtype. From int32,
    the low four bits of each value are kept. `inner_k_tiles` changes nothing.

    The 950 also takes rank 3, and float32 that holds E2M1 values. A mantissa is cut to one bit, and a value that is
    then not one of E2M1's becomes 0. The 910B's adapter would silently drop all but the first matrix of a weight of
    rank 3, which uncann refuses.

    FRACTAL_NZ stays so, `FRACTAL_NZ_C0_16` becomes `FRACTAL_NZ_C0_2`, and `FRACTAL_NZ_C0_32` becomes `FRACTAL_NZ_C0_4`.

    In C, both chips take rank 3. The output may be in FRACTAL_NZ, and may be int4 or E2M1 in the shape of `weight`,
    whose last size need then only be even. CANN does the work in the first phase, and uncann in the second.

    ```python
    weight = torch.tensor([[1, 2, 3, 4, -1, 0, 0, 7]], dtype=torch.int32).npu()
    assert torch_npu.npu_convert_weight_to_int4pack(weight).item() == 0x700F4321
    ```
    """

    sources = (_ADAPTER, "ops-nn: matmul/convert_weight_to_int4_pack")

    weight: Tensor
    inner_k_tiles: int = 0

    def plan(self, given: Operands) -> Outputs:
        weight, on_950 = self.weight, self.chip == ASCEND_950
        given.check_dtype((torch.int32, torch.float32) if on_950 else (torch.int32,), "weight")
        given.check_rank((2, 3 if on_950 or given.in_c else 2), "weight")
        given.check_not_empty("weight")
        kind = E2M1 if weight.dtype == torch.float32 else "int4"
        in_pairs = given.in_c and given.element_type("words") == kind
        if weight.shape[-1] % (count := 2 if in_pairs else 8):
            raise given.refusal("weight", f"must have a last size that is a multiple of {count}", weight.shape[-1])
        shape = (*weight.shape[:-1], weight.shape[-1] // count)
        return {"words": Packed(shape, torch.uint8, kind) if in_pairs else Spec(shape, weight.dtype)}

    def compute(self, words: Tensor) -> None:
        pack_into(words, _e2m1_codes(self.weight) if self.weight.is_floating_point() else self.weight)
        if not self.form.in_c and (own := format_of(self.weight)) in _PACKED_FORMATS:
            label(words, _PACKED_FORMATS[own])

    @limit(_ADAPTER)
    def contiguous(self, given: Operands) -> None:
        """`weight` is contiguous."""
        if not self.weight.is_contiguous():
            raise given.refusal("weight", "must be contiguous", f"strides {self.weight.stride()}")

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(weight=int32(3, 16), chip=ASCEND_910B)
        yield Sample(weight=3 * torch.randn(2, 3, 8))
        yield Sample(weight=int32(8, 3).T, exceeds="contiguous")
        yield Sample(weight=int32(3, 12), refused=(INVALID, "weight"))

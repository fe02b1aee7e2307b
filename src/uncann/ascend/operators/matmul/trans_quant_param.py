"""`npu_trans_quant_param`, and the 64-bit words in which the chip's matrix unit takes a scale and an offset."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from uncann.ascend.contract import C, Operands, Outputs, Sample, Spec, Torch, VendorOperator, vendor
from uncann.ascend.settings import ASCEND_910B, ASCEND_950
from uncann.ascend.status import INVALID, Refusal

_KEPT, _EXPONENT, _SIGN = 0xFFFFE000, 0x7F800000, 0x80000000
_DROPPED_BITS, _OFFSET_AT, _MARK = 13, 37, 1 << 46


def _bits(scale: Tensor) -> Tensor:
    return scale.view(torch.int32).long().bitwise_and_(0xFFFFFFFF)


def _offset_bits(whole: Tensor) -> Tensor:
    return (whole.nan_to_num(0).clamp(-256, 255).long() & 0x1FF) << _OFFSET_AT


def pack(scale: Tensor, offset: Tensor | None = None, *, nearest: bool = False) -> Tensor:
    """Pack a float32 scale and offset into int64 words."""
    bits = _bits(scale)
    if nearest:
        exponent, rounded = bits & _EXPONENT, bits + (1 << _DROPPED_BITS - 1) - 1 + (bits >> _DROPPED_BITS & 1)
        bits = torch.where(exponent == 0, bits & _SIGN, torch.where(exponent == _EXPONENT, bits, rounded))
    words = bits & _KEPT | _MARK
    return words if offset is None else words | _offset_bits(offset.round())


def unpack_scales(words: Tensor) -> Tensor:
    return (words.view(torch.int64) & _KEPT).int().view(torch.float32)


def unpack_offsets(words: Tensor) -> Tensor:
    return (words.view(torch.int64) >> _OFFSET_AT & 0x1FF ^ 0x100) - 0x100


def _pack_on_host(scales: list[float] | None, offsets: list[float] | None) -> list[int]:
    if not scales:
        raise Refusal(INVALID, f"scaleArray must point to scaleSize floats, at least one, got {scales}")
    if offsets is None:
        raise Refusal(INVALID, "offsetArray must point to offsetSize floats, got a null pointer")
    count = max(len(scales), len(offsets))
    words = torch.zeros(1 if count == 1 else -(-count // 16) * 16, dtype=torch.int64, device="cpu")
    offset = words.new_tensor(offsets, dtype=torch.float64)
    words[: len(scales)] = _bits(words.new_tensor(scales, dtype=torch.float32)) | _MARK
    words[: len(offsets)] |= _offset_bits((offset + offset.sign() / 2).trunc())
    return words.tolist()


_ON_HOST = (
    "aclnnStatus aclnnTransQuantParam(const float scaleArray[scaleSize], uint64_t scaleSize, "
    "const float offsetArray[offsetSize], uint64_t offsetSize, uint64_t** quantParam, uint64_t* quantParamSize)"
)


@vendor(
    Torch("npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor"),
    C(
        "TransQuantParamV2(scale, offset?, out)",
        headers=("aclnn_trans_quant_param_v2.h", "aclnn_trans_quant_param.h"),
        companions={_ON_HOST: _pack_on_host},
        words="out",
    ),
    C("TransQuantParamV3(scale, offset?, int64_t roundMode, out)", words="out"),
)
class TransQuantParam(VendorOperator):
    """Packs float32 scales and offsets into the int64 words that an int8 product takes. C may ask for uint64.

    | Bits | Hold |
    |---|---|
    | 13 to 31 | The scale's sign, its exponent, and 10 bits of its mantissa |
    | 37 to 45 | The offset, rounded to even and clamped to [-256, 255] |
    | 46 | 1 |

    `round_mode=0` drops the rest of the mantissa. 1 rounds to nearest even, and makes subnormal scales zero.

    `scale` and `offset` are `[1]`, `[N]` or `[1, N]`, and a vector of one value is shared. On the 950, `scale` may be
    `[groups, N]` if there is no offset.

    C also has `aclnnTransQuantParam`, in `aclnnop/aclnn_trans_quant_param.h`, for arrays on the host. It keeps the
    whole mantissa, rounds an offset's ties away from zero, and pads more than one word to a multiple of 16. The
    caller frees its result.

    ```python
    words = torch_npu.npu_trans_quant_param(torch.tensor([1.0009]).npu())
    assert words.item() == 1 << 46 | 0x3F800000  # the scale has become 1
    ```
    """

    sources = (
        "op-plugin: op_plugin/ops/opapi/TransQuantParamKernelNpuOpApi.cpp",
        "ops-nn: quant/trans_quant_param_v2",
        "ops-nn: quant/trans_quant_param",
    )

    scale: Tensor
    offset: Tensor | None
    round_mode: int | None = 0

    def plan(self, given: Operands) -> Outputs:
        given.check_dtype((torch.float32,), "scale", "offset")
        given.check_dtype((torch.int64, torch.uint64), "words")
        given.check_rank((1, 2), "scale", "offset")
        given.check_not_empty("scale", "offset")
        if self.round_mode is not None:
            given.check_option("round_mode", (0, 1))
        shape = self.scale.shape
        if len(shape) == 2 and (self.chip != ASCEND_950 or self.offset is not None):
            given.check_shape("scale", (1, shape[1]))
        if self.offset is not None:
            if len(shape) == 1 == self.offset.ndim and shape[0] == 1:
                shape = self.offset.shape
            given.check_shape("offset", (1,), (shape[-1],), (1, 1), (1, shape[-1]))
        return {"words": Spec(shape, given["words"].dtype if given.in_c else torch.int64)}

    def compute(self, words: Tensor) -> None:
        offset = None if self.offset is None else self.offset.flatten()
        words.view(torch.int64).copy_(pack(self.scale, offset, nearest=bool(self.round_mode)))

    @staticmethod
    def samples() -> Iterator[Sample]:
        plain: dict[str, Any] = {"scale": torch.randn(5), "offset": 99 * torch.randn(5)}
        yield Sample(plain)
        yield Sample(plain, scale=torch.randn(1), round_mode=1)
        yield Sample(scale=torch.randn(2, 5))
        yield Sample(scale=torch.randn(2, 5), chip=ASCEND_910B, refused=(INVALID, "scale"))
        yield Sample(plain, offset=torch.ones(4), refused=(INVALID, "offset"))
        yield Sample(plain, round_mode=2, refused=(INVALID, "round_mode"))

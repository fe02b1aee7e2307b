"""Attention's dropout, and `_npu_dropout_gen_mask`, which writes it out as bits.

Whether an element is kept is a hash of the seed, the offset and its index. So any tile of a mask can be made alone, on
any device, and neither pass needs to store it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from uncann.ascend.contract import Operands, Outputs, Sample, Spec, Torch, VendorOperator, normal, vendor
from uncann.ascend.status import INVALID

# SplitMix64's step and multipliers.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_LEVELS = 2**32
_ALIGNMENT = 128
_BYTES_AT_ONCE = 2**15


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def hash_key(seed: int, offset: int) -> int:
    """One number from a seed and an offset, which differs widely between neighbouring values of either."""
    for multiplier, term in ((_FIRST, 0), (_SECOND, offset), (_FIRST, 0)):
        seed = (seed + term + _STEP) * multiplier % 2**64
        seed ^= seed >> 31
    return seed


def drawn(starts: Tensor, count: int, key: int, keep: float) -> Tensor:
    """Whether each of the `count` elements from each of `starts` on is kept, under a `hash_key`."""
    steps = torch.arange(count, device=starts.device).mul_(_signed(_STEP))
    hashes = starts.mul(_signed(_STEP)).add_(_signed(key))[..., None] + steps
    for shift, multiplier in ((30, _FIRST), (27, _SECOND)):
        hashes.bitwise_xor_(hashes >> shift).mul_(_signed(multiplier))
    return hashes <= max(round(keep * _LEVELS) * (2**64 // _LEVELS) - 1, 0) - 2**63


def stored(starts: Tensor, count: int, bits: Tensor) -> Tensor:
    """Like `drawn`, but read from a stored mask, whose bytes have their lowest bit first."""
    index = starts[..., None] + torch.arange(count, device=starts.device)
    return bits.take(index >> 3).bitwise_right_shift_((index & 7).to(torch.uint8)).bitwise_and_(1).view(torch.bool)


@vendor(
    Torch(
        "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *, bool? parallel=True, "
        "bool? sync=None) -> Tensor",
        x="self",
    )
)
class DropoutGenMask(VendorOperator):
    """The `dropout_mask` that `npu_fusion_attention` makes from this `seed` and `offset`, with `keep_prob = 1 - p`.

    The result is uint8, with a bit for each element of `size`, rounded up to 128 bits. A byte's lowest bit comes first,
    and 1 keeps an element. `self` only gives the device. `parallel` and `sync` change no result here.

    **The bits are uncann's own**, and are the same on every device. They are not the chip's.

    ```python
    mask = torch_npu._npu_dropout_gen_mask(torch.empty(1).npu(), [2, 4, 16, 16], 0.1, seed=7, offset=0)
    ```
    """

    sources = ("op-plugin: op_plugin/ops/opapi/DropoutGenMaskKernelNpuOpApi.cpp",)

    x: Tensor
    size: list[int]
    p: float
    seed: int
    offset: int
    parallel: bool | None = True
    sync: bool | None = None

    def plan(self, given: Operands) -> Outputs:
        given.check_between("p", 0, 1)
        if min(self.size, default=0) < 0:
            raise given.refusal("size", "must not be negative", self.size)
        return {"mask": Spec((-(-math.prod(self.size) // _ALIGNMENT) * _ALIGNMENT // 8,), torch.uint8)}

    def compute(self, mask: Tensor) -> None:
        key, places = hash_key(self.seed, self.offset), 1 << torch.arange(8, dtype=torch.uint8, device=mask.device)
        for first in range(0, len(mask), _BYTES_AT_ONCE):
            part = mask[first : first + _BYTES_AT_ONCE]
            kept = drawn(torch.tensor(8 * first, device=mask.device), 8 * len(part), key, 1 - self.p)
            torch.sum(kept.view(-1, 8) * places, 1, dtype=torch.uint8, out=part)

    @staticmethod
    def samples() -> Iterator[Sample]:
        yield Sample(x=normal(1), size=[3, 50], p=0.25, seed=1, offset=4)
        yield Sample(x=normal(1), size=[3], p=1.5, seed=1, offset=4, refused=(INVALID, "p"))

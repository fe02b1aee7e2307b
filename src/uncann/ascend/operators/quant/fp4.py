"""FP4 without MX scales: codes two to a byte, with the first in the low nibble."""

import torch
from torch import Tensor

from uncann.ascend.operators.quant.mx_options import MX_FORMATS
from uncann.mx.formats import FORMATS

ROUND_MODES = ("rint", "round", "floor", "ceil", "trunc")

MAGNITUDES = {
    name: [FORMATS[fmt].magnitude(code) for code in range(8)]
    for name, fmt in MX_FORMATS.items()
    if FORMATS[fmt].bits == 4
}
"""The magnitude of each code, by the vendor's name of the format."""


def encode(values: Tensor, kind: str, round_mode: str = "rint") -> Tensor:
    """The packed codes of float32 values with an even last dimension. They saturate, and NaN becomes 0."""
    values, steps = values.nan_to_num(0), values.new_tensor(MAGNITUDES[kind])
    size, negative = values.abs().contiguous(), values.signbit()
    if round_mode in ("rint", "round"):
        ties = (steps[:-1] + steps[1:]) / 2
        if round_mode == "rint":  # a tie above an even code stays there
            ties[0::2] = ties[0::2].nextafter(steps[-1])
        index = torch.bucketize(size, ties, right=True)
    else:
        index = torch.bucketize(size, steps[1:], right=True)
        if round_mode != "trunc":
            outward = negative if round_mode == "floor" else ~negative
            index = torch.where(outward, torch.bucketize(size, steps[:-1]), index)
    nibbles = index.to(torch.uint8) | negative.to(torch.uint8) << 3
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

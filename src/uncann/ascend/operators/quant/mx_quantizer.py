"""MX quantisation in blocks of 32 along one axis, under any of the vendor's three rules."""

from typing import NamedTuple

from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.operators.quant.mx_options import MXOptions, as_bytes
from uncann.mx import paired, vendor_modes
from uncann.mx.formats import FORMATS, FormatName, Rounding, scales_shape
from uncann.mx.quantize import mx_quantize_raw


def check_dst_type_max(given: Operands, fmt: FormatName = "e2m1") -> None:
    least, value = FORMATS[fmt].largest, given["dst_type_max"]
    if value and not least <= value <= 2 * least:
        raise given.refusal("dst_type_max", f"must be 0 or from {least:g} to {2 * least:g}", value)


class MXQuantizer(NamedTuple):
    options: MXOptions
    limit: float | None
    """Under rule 2, what a block's largest magnitude is brought down to."""

    @classmethod
    def of(
        cls, fmt: FormatName, round_mode: Rounding, scale_alg: int | None = 0, dst_type_max: float | None = 0.0
    ) -> "MXQuantizer":
        limit = (dst_type_max or FORMATS[fmt].largest) if scale_alg == 2 else None
        return cls(MXOptions.of(fmt, round_mode, scale_alg), limit)

    def fill(self, x: Tensor, dim: int, y: Tensor, scales: Tensor) -> None:
        """Quantise `x` into `y` and `scales`, which have the core's layout. `dim` is not negative."""
        if self.limit is None:
            mx_quantize_raw.fill((x,), (*self.options, dim), (as_bytes(y), scales))
            return
        codes, found = vendor_modes.quantize_up_to(x, self.options.rounding, dim, self.limit, self.options.fmt)
        as_bytes(y).copy_(codes)
        scales.copy_(found)

    def fill_paired(self, x: Tensor, dim: int, y: Tensor, mxscale: Tensor) -> None:
        """Like `fill`, for scales in the vendor's layout."""
        if dim == x.ndim - 1:
            self.fill(x, dim, y, paired.for_output(mxscale, x.shape[-1]))
        else:
            self.fill(x, dim, y, scales := mxscale.new_empty(scales_shape(x.shape, dim)))
            paired.pair_into(mxscale, scales, dim)

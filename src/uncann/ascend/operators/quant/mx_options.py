"""The options of every operator that quantises to an MX format, and the two results that it gives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from uncann.ascend.contract import Operands, Packed
from uncann.ascend.status import INVALID, Status
from uncann.mx.formats import BLOCK, FORMATS, ROUNDINGS, FormatName, Rounding, ScaleRule
from uncann.mx.paired import paired_shape

MX_FORMATS: dict[str, FormatName] = {
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
    "float4_e2m1fn_x2": "e2m1",
    "float4_e1m2fn_x2": "e1m2",
}
"""The MX formats, by the vendor's names."""

E8M0 = "float8_e8m0fnu"
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
MAX_MX_RANK = 7


class MXOptions(NamedTuple):
    """The quantiser's options, as the core's operators take them."""

    fmt: FormatName
    scale_rule: ScaleRule
    """The core's scale rule. `scale_alg=2` has no name there."""
    rounding: Rounding

    @classmethod
    def of(cls, fmt: FormatName, round_mode: Rounding, scale_alg: int | None) -> "MXOptions":
        return cls(fmt, "rceil" if scale_alg else "floor", round_mode)


def check_rounding(
    given: Operands,
    fmt: FormatName,
    *,
    fp8_rules: Sequence[int] = (0, 1),
    e2m1_rules: Sequence[int] = (0,),
    status: Status = INVALID,
) -> None:
    """Check the roles `round_mode` and `scale_alg`. The rules are the values that the latter may have."""
    fp8, case = FORMATS[fmt].bits == 8, f"for {fmt.upper()}"
    given.check_option("round_mode", ("rint",) if fp8 else ROUNDINGS, case, status=status)
    if given["scale_alg"] is not None:
        given.check_option(
            "scale_alg", fp8_rules if fp8 else e2m1_rules if fmt == "e2m1" else (0,), case, status=status
        )


def check_packs(given: Operands, role: str, width: int, fmt: FormatName, status: Status = INVALID) -> None:
    if FORMATS[fmt].bits == 4 and width % 2:
        raise given.refusal(role, f"must have an even last dimension for {fmt.upper()}", width, status)


def quantized(shape: Sequence[int], fmt: FormatName, axis: int = -1, size: int = BLOCK) -> tuple[Packed, Packed]:
    """The specs of the codes and the scales of values of this shape."""
    holds = next(name for name, named in MX_FORMATS.items() if named == fmt)
    codes = Packed((*shape[:-1], shape[-1] // (8 // FORMATS[fmt].bits)), FORMATS[fmt].dtype, holds)
    return codes, Packed(paired_shape(shape, axis, size), torch.uint8, E8M0)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Codes or scales, as the core's operators take them."""
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)

"""The 8-bit elements of this family's tensors: int8, E4M3 and hifloat8. A *kind* is the vendor's name for a dtype."""

from collections.abc import Collection

from torch import Tensor

from uncann.ascend.contract import Operands
from uncann.ascend.operators.quant import codes, hifloat8
from uncann.ascend.settings import ASCEND_950
from uncann.ascend.status import TILING
from uncann.runtime.checks import either

INT8, E4M3, HIFLOAT8 = "int8", "float8_e4m3fn", "hifloat8"
LARGEST = {INT8: 127.0, E4M3: 448.0, HIFLOAT8: hifloat8.MAX}


def check_kind(given: Operands, role: str, kinds: Collection[str]) -> str:
    """Check a role's kind, and return it. PyTorch holds hifloat8 as uint8, and says so with the role `<role>_dtype`."""
    kind, named = given.element_type(role), f"{role}_dtype"
    if kind == "uint8" and given.dtype_name(named) == HIFLOAT8:
        kind = HIFLOAT8
    if kind == "uint8" and HIFLOAT8 in kinds and given.has(named):
        raise given.refusal(named, f"must be torch_npu.hifloat8 for a uint8 {given.name(role)}", given[named])
    if kind not in kinds:
        raise given.refusal(role, f"dtype must be {either(name.upper() for name in kinds)}", kind.upper(), TILING)
    return kind


def check_pair(given: Operands, first: str, second: str) -> str:
    """The one kind of two quantised tensors, whose `<role>_dtype` may name hifloat8 and nothing else."""
    for role in (f"{first}_dtype", f"{second}_dtype"):
        if given[role] is not None:
            given.choose_dtype(role, {HIFLOAT8: None})
    return check_kind(given, second, [check_kind(given, first, LARGEST if given.chip == ASCEND_950 else (INT8,))])


def encode(values: Tensor, kind: str) -> Tensor:
    """Round and saturate float32 `values`, which may be overwritten, into a contiguous tensor."""
    return codes.encode(values.contiguous(), kind)


def quantize_rows(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The elements, and the scale that takes each row's largest magnitude to the kind's. A row of zeros has scale 0."""
    scale = values.abs().amax(-1, keepdim=True) / LARGEST[kind]
    return encode(values / scale, kind), scale

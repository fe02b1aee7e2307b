"""The runtime's helpers for element types. The C library has its own float16 conversions, in float16.c.

The vendor's conversions know no infinity and no NaN: such a float becomes the largest float16, and the highest exponent
of a float16 is read like any other.
"""

import ctypes
import math
import struct

from uncann.ascend.aclnn import tensors
from uncann.ascend.aclnn.enums import ENUMS
from uncann.ascend.dtypes import GE_NUMBERS
from uncann.ascend.status import Refusal, Status

_LARGEST = 65504.0

_SIZES = {
    number: -(-tensors.bits(name) // 8)
    for name, number in GE_NUMBERS.items()
    if not name.startswith(("float4", "float6_"))
}
_SIZES |= {ENUMS["aclDataType"][name]: 0 for name in ("ACL_DT_UNDEFINED", "ACL_STRING")}


def to_float16(value: float) -> int:
    single = ctypes.c_float(value).value
    clamped = single if abs(single) < _LARGEST else math.copysign(_LARGEST, single)
    return int.from_bytes(struct.pack("<e", clamped), "little")


def from_float16(bits: int) -> float:
    if not 0 <= bits <= 0xFFFF:
        raise Refusal(Status.ACL_ERROR_INVALID_PARAM, f"value must be 16 bits, from 0 to 65535, got {bits}")
    exponent, fraction = bits >> 10 & 31, bits & 1023
    magnitude = math.ldexp(fraction + 1024, exponent - 25) if exponent else math.ldexp(fraction, -24)
    return -magnitude if bits >> 15 else magnitude


def type_size(data_type: int) -> int:
    """The size of an element type in bytes.

    The vendor's runtime says 8 for any type that it does not list, as for floats of 4 and 6 bits.
    """
    return _SIZES.get(data_type, 8)

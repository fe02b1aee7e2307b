"""The three ways to number a dtype: the vendor's graph engine (GE, which aclnn uses), torch_npu's and PyTorch's.

This module does not load torch.
"""

GE_NUMBERS: dict[str, int] = {
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 6,
    "uint16": 7,
    "uint32": 8,
    "int64": 9,
    "uint64": 10,
    "float64": 11,
    "bool": 12,
    "complex64": 16,
    "complex128": 17,
    "bfloat16": 27,
    "int4": 29,
    "uint1": 30,
    "complex32": 33,
    "hifloat8": 34,
    "float8_e5m2": 35,
    "float8_e4m3fn": 36,
    "float8_e8m0fnu": 37,
    "float6_e3m2": 38,
    "float6_e2m3": 39,
    "float4_e2m1fn_x2": 40,
    "float4_e1m2fn_x2": 41,
}

CONSTANTS: dict[str, int] = {name: number + 256 for name, number in GE_NUMBERS.items()}
"""The dtypes that are attributes of `torch_npu`, with their numbers."""

# PyTorch's `ScalarType`, to which the dispatcher converts a `torch.dtype` that is passed for an int.
_TORCH_NUMBERS = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float16": 5,
    "float32": 6,
    "float64": 7,
    "complex32": 8,
    "complex64": 9,
    "complex128": 10,
    "bool": 11,
    "bfloat16": 15,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
    "uint16": 27,
    "uint32": 28,
    "uint64": 29,
    "float8_e8m0fnu": 44,
    "float4_e2m1fn_x2": 45,
}

_NAMES = {number: name for numbers in (CONSTANTS, _TORCH_NUMBERS) for name, number in numbers.items()}


def torch_name(dtype: object) -> str:
    """The name of a `torch.dtype` in the tables here."""
    return str(dtype).removeprefix("torch.")


def dtype_name(number: int) -> str | None:
    """What a dtype argument of a torch_npu operator means: one of its constants from 256 on, and PyTorch's below."""
    return _NAMES.get(number)

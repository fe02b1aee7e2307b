"""The names of the vendor's graph engine, GE. Programs import them to define converters, which never run here."""

import enum
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

_Converter = TypeVar("_Converter")

_DATA_TYPES = """
    FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8 DUAL_SUB_UINT8
    COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL VARIANT BF16 UNDEFINED INT4 UINT1
    INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 FLOAT4_E1M2
    MAX
"""
_FORMATS = {"UNDEFINED": -1, "NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "NC1HWC0_C04": 12, "HWCN": 16}
_FORMATS |= {"NDHWC": 27, "FRACTAL_NZ": 29, "NCDHW": 30, "NDC1HWC0": 32, "FRACTAL_Z_3D": 33, "NC": 35, "NCL": 47}
_FORMATS |= {"FRACTAL_NZ_C0_16": 50, "FRACTAL_NZ_C0_2": 52, "FRACTAL_NZ_C0_4": 53, "FRACTAL_NZ_C0_8": 54}

DataType = type("DataType", (), {f"DT_{name}": code for code, name in enumerate(_DATA_TYPES.split()) if name != "-"})
Format = enum.Enum("Format", {f"FORMAT_{name}": code for name, code in _FORMATS.items()})  # type: ignore[misc]


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} needs the vendor's graph engine, which uncann does not have. "
        "A compiled graph calls each operator's own kernel, and never its converter."
    )


def refusing(name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _refuse(name)

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


class Tensor:
    """A name for a converter's annotations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse("torchair.ge.Tensor")


class TensorSpec:
    """A name for a converter's annotations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse("torchair.ge.TensorSpec")


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[_Converter], _Converter]:
    """A decorator that leaves the converter as it is: the operator's own kernel runs in its place."""
    return lambda converter: converter


def declare_supported(supported_cases: Any) -> Callable[[_Converter], _Converter]:
    """A decorator that lists cases for the vendor's tests of a converter."""
    return lambda converter: converter

"""`torch.npu.npu_config`. These settings tune the vendor's compiler, or let an NPU trade exactness for speed.

They are kept and can be read back, and they change no result here.
"""

import enum
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

__all__ = [
    "CubeMathType",
    "aclnn",
    "config",
    "conv",
    "get_mm_bmm_format_nd",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
]


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


config = SimpleNamespace(allow_internal_format=False)
aclnn, conv = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=True)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
_chosen = SimpleNamespace(jit_compile=False, format_nd=True)


def set_compile_mode(jit_compile: Any = False) -> None:
    _chosen.jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not _chosen.jit_compile


def set_mm_bmm_format_nd(is_nd: Any = True) -> None:
    _chosen.format_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _chosen.format_nd


_SWITCHES = {
    "ALLOW_INTERNAL_FORMAT": (config, "allow_internal_format"),
    "ALLOW_CONV_HF32": (conv, "allow_hf32"),
    "ALLOW_MATMUL_HF32": (matmul, "allow_hf32"),
    "MM_BMM_ND_ENABLE": (_chosen, "format_nd"),
    "jitCompile": (_chosen, "jit_compile"),
}
_others: dict[str, str] = {}


def set_option(option: Mapping[str, Any]) -> None:
    if not isinstance(option, Mapping):
        raise TypeError(f"option must be a dict, got {type(option).__name__}")
    for name, value in option.items():
        if name in _SWITCHES and value in ("enable", "disable"):
            setattr(*_SWITCHES[name], value == "enable")
        else:
            _others[name] = str(value)


def get_option(name: str) -> bytes | None:
    """`torch_npu._C._npu_getOption`."""
    if name in _SWITCHES:
        return b"enable" if getattr(*_SWITCHES[name]) else b"disable"
    return _others[name].encode() if name in _others else None

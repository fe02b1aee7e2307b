"""Ascend's fused LLM operators, without the Ascend.

Importing the package loads nothing heavy, not even torch. Each name loads its module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uncann import ascend as ascend
    from uncann import compiler as compiler
    from uncann import models as models
    from uncann import obfuscation as obfuscation
    from uncann.mhc.modules import CollapseStreams, ExpandStreams, HyperConnection
    from uncann.mhc.post import mhc_post
    from uncann.mhc.pre import mhc_head, mhc_pre_sinkhorn, mhc_pre_sinkhorn_mixed, mhc_pre_sinkhorn_trace
    from uncann.mhc.sinkhorn import sinkhorn
    from uncann.mhc.step import mhc_step
    from uncann.mx.linear import mx_linear
    from uncann.mx.norm import add_rms_norm, rms_norm
    from uncann.mx.norm_quant import add_rms_norm_mx_quant, rms_norm_mx_quant
    from uncann.mx.quantize import mx_quantize
    from uncann.mx.rotate import mx_rotate
    from uncann.mx.swiglu import swiglu_mx_quant
    from uncann.mx.tensor import MXTensor
    from uncann.mx.transfer import copy
    from uncann.runtime.pool import empty_pool

__version__ = "0.1.0"

__all__ = [
    "CollapseStreams",
    "ExpandStreams",
    "HyperConnection",
    "MXTensor",
    "add_rms_norm",
    "add_rms_norm_mx_quant",
    "copy",
    "empty_pool",
    "mhc_head",
    "mhc_post",
    "mhc_pre_sinkhorn",
    "mhc_pre_sinkhorn_mixed",
    "mhc_pre_sinkhorn_trace",
    "mhc_step",
    "mx_linear",
    "mx_quantize",
    "mx_rotate",
    "rms_norm",
    "rms_norm_mx_quant",
    "sinkhorn",
    "swiglu_mx_quant",
]

_MODULES = ("ascend", "compiler", "models", "obfuscation", "ops")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"uncann.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'uncann' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module("uncann.ops"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]

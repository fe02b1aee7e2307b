"""uncann's emulation of torchair: its backend is `backend="uncann"`."""

import torch_npu as _torch_npu  # noqa: F401

from uncann.ascend.compiling.torchair.backend import get_compiler, get_npu_backend, register_replacement
from uncann.ascend.compiling.torchair.engine import refusing as _refusing
from uncann.ascend.compiling.torchair.engine import register_fx_node_ge_converter
from uncann.ascend.missing import attribute_hook as _attribute_hook

from . import configs, core, ge, npu_fx_compiler  # noqa: F401
from .configs.compiler_config import CompilerConfig
from .core.utils import logger

__all__ = [
    "CompilerConfig",
    "get_compiler",
    "get_npu_backend",
    "logger",
    "patch_for_hcom",
    "register_fx_node_ge_converter",
    "register_replacement",
]
__getattr__ = _attribute_hook(__name__)

dynamo_export = _refusing(f"{__name__}.dynamo_export")


def patch_for_hcom() -> None:
    """Do nothing: Dynamo traces collectives without a patch, here as on the vendor's stack since torch 2.3.1."""

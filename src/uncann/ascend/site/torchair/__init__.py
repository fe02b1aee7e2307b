"""uncann's emulation of torchair: its backend is `backend="uncann"`."""

import torch_npu as _torch_npu  # noqa: F401

from uncann.ascend.compiling.torchair import CompilerConfig, get_npu_backend, register_replacement
from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = ["CompilerConfig", "get_npu_backend", "register_replacement"]
__getattr__ = _attribute_hook(__name__)

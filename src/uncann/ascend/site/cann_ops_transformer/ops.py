"""The functions over `torch.ops.cann_ops_transformer`. Those of mHC are differentiable."""

import torch as _torch
import torch_npu as _torch_npu  # noqa: F401

from uncann.ascend.missing import attribute_hook as _attribute_hook
from uncann.ascend.operators.mhc.functions import mhc_post, mhc_pre_sinkhorn

mla_prolog = _torch.ops.cann_ops_transformer.mla_prolog

__all__ = ["mhc_post", "mhc_pre_sinkhorn", "mla_prolog"]
__getattr__ = _attribute_hook(__name__)

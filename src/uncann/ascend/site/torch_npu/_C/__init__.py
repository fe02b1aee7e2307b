"""The little of the vendor's extension module that programs name."""

import torch as _torch

from torch_npu._C import _distributed_c10d as _distributed_c10d
from uncann.ascend.device.graph_updates import TaskGroup as _NPUTaskGroupHandle  # noqa: F401
from uncann.ascend.device.graph_updates import weak_ref_tensor as _weak_ref_tensor  # noqa: F401
from uncann.ascend.device.options import get_option as _npu_getOption  # noqa: F401
from uncann.ascend.device.options import set_option as _npu_setOption  # noqa: F401
from uncann.ascend.missing import attribute_hook as _attribute_hook

__getattr__ = _attribute_hook(__name__)
_npu_get_soc_version = _torch.npu.get_soc_version  # type: ignore[attr-defined]

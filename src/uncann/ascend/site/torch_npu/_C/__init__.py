"""The little of the vendor's extension module that programs name."""

from torch_npu._C import _distributed_c10d as _distributed_c10d
from uncann.ascend.missing import attribute_hook as _attribute_hook

__getattr__ = _attribute_hook(__name__)

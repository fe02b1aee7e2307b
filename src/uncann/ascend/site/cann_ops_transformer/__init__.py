"""uncann's emulation of CANN's own binding of the mHC operators."""

from cann_ops_transformer import ops as ops
from uncann.ascend.missing import attribute_hook as _attribute_hook

__getattr__ = _attribute_hook(__name__)

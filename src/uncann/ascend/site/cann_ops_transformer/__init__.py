"""uncann's emulation of CANN's own binding of its transformer operators."""

from cann_ops_transformer import ops as ops
from cann_ops_transformer.ops import mla_prolog as mla_prolog
from uncann.ascend.missing import attribute_hook as _attribute_hook

__getattr__ = _attribute_hook(__name__)

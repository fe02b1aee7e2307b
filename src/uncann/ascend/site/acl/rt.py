"""pyACL's runtime calls."""

from uncann.ascend.aclnn import entries as _entries
from uncann.ascend.missing import attribute_hook as _attribute_hook

_functions = _entries.of_pyacl("acl.rt")
globals().update(_functions)
__all__ = sorted(_functions)
__getattr__ = _attribute_hook(__name__)

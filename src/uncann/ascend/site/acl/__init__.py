"""uncann's emulation of pyACL: integer pointers, a trailing status, and no exceptions."""

from acl import rt as rt
from uncann.ascend.aclnn import entries as _entries
from uncann.ascend.missing import attribute_hook as _attribute_hook

_functions = _entries.of_pyacl("acl")
globals().update(_functions)
__all__ = sorted(_functions)
__getattr__ = _attribute_hook(__name__)

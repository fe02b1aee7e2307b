"""The vendor's extras, of which there is only `transfer_to_npu`. It acts when it is imported."""

from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = ["transfer_to_npu"]
__getattr__ = _attribute_hook(__name__)

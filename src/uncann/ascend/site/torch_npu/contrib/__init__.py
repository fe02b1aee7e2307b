"""Of the vendor's extras, there is only `transfer_to_npu`, which acts when it is imported."""

from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = ["transfer_to_npu"]
__getattr__ = _attribute_hook(__name__)

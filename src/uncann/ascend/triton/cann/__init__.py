"""`triton.language.extra.cann`."""

from uncann.ascend.triton.cann import extension, libdevice

__all__ = ["extension", "libdevice"]

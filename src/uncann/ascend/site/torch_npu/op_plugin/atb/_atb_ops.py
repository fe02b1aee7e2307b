"""The vendor loads the operators of its ATB library from here."""

from uncann.ascend.missing import attribute_hook as _attribute_hook

__getattr__ = _attribute_hook(__name__)


def _register_atb_extensions() -> None:
    """Do nothing: every operator that uncann has is registered already."""

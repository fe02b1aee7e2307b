"""The dialect's functions work only under our own front end."""

from typing import Any

from uncann.ascend.triton.dialect import Semantic


def on_npu(semantic: Any) -> Any:
    if not isinstance(semantic, Semantic):
        raise NotImplementedError("Triton-Ascend's extensions need npu tensors, and `uncann run` without --device cuda")
    return semantic

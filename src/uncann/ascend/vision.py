"""Importing torchvision beside a CPU build of torch, which vLLM's plugin needs. This module does not load torch."""

from types import ModuleType

from uncann.ascend.importing import after_import


def _declare_operators(extension: ModuleType) -> None:
    """PyPI's torchvision loads its library only with a CUDA build of torch, but describes two of its operators anyway.

    With their schemas it imports, and calling one of its compiled operators gives its own error.
    """
    import torch

    for name in () if extension._has_ops() else ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def allow_import() -> None:
    after_import("torchvision.extension", _declare_operators)

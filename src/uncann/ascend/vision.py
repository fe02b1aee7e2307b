"""Importing torchvision beside a CPU build of torch, which vLLM's plugin needs. This module does not load torch."""

from types import ModuleType

from uncann.ascend.importing import after_import


def _declare_operators(extension: ModuleType) -> None:
    """Declare two operators that torchvision describes even when it has not loaded its library.

    PyPI's build loads that only with a CUDA build of torch. With their schemas it imports, and calling one of its
    compiled operators gives its own error.
    """
    import torch

    for name in () if extension._has_ops() else ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def allow_import() -> None:
    after_import("torchvision.extension", _declare_operators)

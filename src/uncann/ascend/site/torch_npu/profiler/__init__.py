"""The vendor's profiler, over PyTorch's. The npu's work shows as that of the device which does it."""

import os
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch
from torch.profiler import ProfilerAction

from torch_npu.profiler.experimental_config import AiCMetrics, ExportType, ProfilerLevel, _ExperimentalConfig
from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = [
    "AiCMetrics",
    "ExportType",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
__getattr__ = _attribute_hook(__name__)

_Native = torch.profiler.ProfilerActivity


class ProfilerActivity(Enum):
    CPU = "CPU"
    NPU = "NPU"


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def _native(activity: Any) -> Any:
    if not isinstance(activity, ProfilerActivity | _Native):
        raise TypeError(f"activities must hold members of torch_npu.profiler.ProfilerActivity, got {activity!r}")
    return _Native.CUDA if activity.name != "CPU" and torch.device("npu").type == "cuda" else _Native.CPU


class profile(torch.profiler.profile):
    """Takes what `torch.profiler.profile` does, with the vendor's activities and `experimental_config`."""

    def __init__(
        self, *, activities: Iterable[Any] | None = None, experimental_config: Any = None, **options: Any
    ) -> None:
        if isinstance(experimental_config, torch.profiler._ExperimentalConfig):
            options["experimental_config"] = experimental_config
        elif not isinstance(experimental_config, _ExperimentalConfig | None):
            kind = type(experimental_config).__name__
            raise TypeError(f"experimental_config must be an _ExperimentalConfig or None, got {kind}")
        if options.get("with_stack"):  # without which `export_stacks` writes an empty file
            options.setdefault("experimental_config", torch.profiler._ExperimentalConfig(verbose=True))
        super().__init__(activities=set(map(_native, activities or ProfilerActivity)), **options)


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """PyTorch's, but that `warmup` may be left out."""
    steps = {"wait": wait, "active": active, "warmup": warmup, "repeat": repeat, "skip_first": skip_first}
    for name, value in steps.items():
        if not isinstance(value, int) or value < (name == "active"):
            raise ValueError(f"{name} must be a whole number of at least {int(name == 'active')}, got {value!r}")
    return torch.profiler.schedule(**steps, skip_first_wait=skip_first_wait)


def tensorboard_trace_handler(
    dir_name: Any = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[Any], None]:
    """Writes each trace into the folder, by default the current one.

    The last two arguments say when the vendor parses its raw data. A trace needs no parsing here.
    """
    if not isinstance(dir_name, str | os.PathLike | None):
        raise TypeError(f"dir_name must be a path or None, got {type(dir_name).__name__}")
    return torch.profiler.tensorboard_trace_handler(os.fspath(dir_name or "."), worker_name)

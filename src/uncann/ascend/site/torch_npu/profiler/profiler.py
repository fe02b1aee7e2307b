"""`profile`, and what becomes of its traces."""

import os
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from torch_npu.profiler._checks import reset
from torch_npu.profiler.experimental_config import _ExperimentalConfig
from uncann.ascend.device import marks
from uncann.ascend.missing import attribute_hook as _attribute_hook

__all__ = ["analyse", "profile", "supported_activities", "tensorboard_trace_handler"]
__getattr__ = _attribute_hook(__name__)

_Native = torch.profiler.ProfilerActivity


class ProfilerActivity(Enum):
    CPU = "CPU"
    NPU = "NPU"


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def _on_cuda() -> bool:
    return torch.device("npu").type == "cuda"


def _native(activity: Any) -> Any:
    if not isinstance(activity, ProfilerActivity | _Native):
        activity = reset("activities", "members of ProfilerActivity", activity, ProfilerActivity.CPU)
    return _Native.CUDA if activity.name != "CPU" and _on_cuda() else _Native.CPU


class profile(torch.profiler.profile):
    """Takes what `torch.profiler.profile` does, with the vendor's activities and `experimental_config`."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        experimental_config: Any = None,
        use_cuda: bool | None = None,
        **options: Any,
    ) -> None:
        if isinstance(experimental_config, torch.profiler._ExperimentalConfig):
            options["experimental_config"], experimental_config = experimental_config, None
        elif not isinstance(experimental_config, _ExperimentalConfig | None):
            experimental_config = reset("experimental_config", "an _ExperimentalConfig", experimental_config, None)
        if use_cuda is not None:
            reset("use_cuda", "None on an NPU", use_cuda, None)
        for name in ("schedule", "on_trace_ready"):
            if options.get(name) and not callable(options[name]):
                options[name] = reset(name, "callable", options[name], None)
        if options.get("with_stack"):  # without which `export_stacks` writes an empty file
            options.setdefault("experimental_config", torch.profiler._ExperimentalConfig(verbose=True))
        self._wants_marks = (experimental_config or _ExperimentalConfig()).wants_marks
        super().__init__(activities=set(map(_native, activities or ProfilerActivity)), **options)

    def start(self) -> None:
        super().start()
        marks.recording.append(self._wants_marks)

    def stop(self) -> None:
        marks.recording[:] = [wants for wants in marks.recording if wants is not self._wants_marks]
        super().stop()

    def export_chrome_trace(self, output_path: Any = None, *args: Any, path: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Write the trace. The vendor's keyword is `output_path`, and PyTorch's `path`."""
        return super().export_chrome_trace(os.fspath(output_path or path), *args, **kwargs)

    def export_stacks(self, output_path: Any = None, metric: str = "self_cpu_time_total", *, path: Any = None) -> Any:  # type: ignore[override]
        if metric == "self_npu_time_total":
            metric = "self_cuda_time_total" if _on_cuda() else "self_cpu_time_total"
        elif metric not in ("self_cpu_time_total", "self_cuda_time_total", "self_xpu_time_total"):
            metric = reset("metric", "self_cpu_time_total or self_npu_time_total", metric, "self_cpu_time_total")
        return super().export_stacks(os.fspath(output_path or path), metric)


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
        dir_name = reset("dir_name", "a path", dir_name, ".")
    return torch.profiler.tensorboard_trace_handler(os.fspath(dir_name or "."), worker_name)


def analyse(profiler_path: Any, max_process_number: int | None = None, export_type: Any = None) -> None:
    """The vendor parses raw data here. uncann's traces are whole when they are written, so this only looks for one."""
    if not any(Path(profiler_path).rglob("*.pt.trace.json")):
        reset("profiler_path", "a folder with a trace in it", profiler_path, None)
    if export_type not in (None, "text", ["text"]):
        reset("export_type", "'text', as uncann writes no database", export_type, "text")

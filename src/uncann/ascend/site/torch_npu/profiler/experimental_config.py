"""What the vendor's profiler would collect from the chip's counters. There are none here, so it only warns."""

import warnings
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any


def _choices(title: str, names: str) -> Any:
    return StrEnum(title, {name: name for name in names.split()}, module=__name__)


ProfilerLevel = _choices("ProfilerLevel", "Level0 Level1 Level2 Level_none")
AiCMetrics = _choices(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization ResourceConflictRatio L2Cache "
    "Memory MemoryL0 MemoryUB MemoryAccess",
)
ExportType = StrEnum("ExportType", ["Text", "Db"])


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.AiCoreNone
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] | None = None
    host_sys: list[Any] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None

    def __post_init__(self) -> None:
        for name, choices in (("profiler_level", ProfilerLevel), ("aic_metrics", AiCMetrics)):
            if (value := getattr(self, name)) not in list(choices):
                raise ValueError(f"{name} must be a member of torch_npu.profiler.{choices.__name__}, got {value!r}")
        kinds = self.export_type if isinstance(self.export_type, list) else [self.export_type]
        if self.export_type is not None and any(kind not in list(ExportType) for kind in kinds):
            raise ValueError(f"export_type must be one or a list of torch_npu.profiler.ExportType, got {kinds!r}")
        if changed := [field.name for field in fields(self) if getattr(self, field.name) not in (field.default, [])]:
            reason = "there is no chip to count on, and the trace is PyTorch's"
            warnings.warn(f"uncann's profiler ignores {', '.join(changed)}: {reason}", stacklevel=3)

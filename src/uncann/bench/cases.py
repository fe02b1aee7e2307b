"""What `uncann bench` measures, and the targets that it holds the figures to."""

from dataclasses import dataclass
from typing import Any

import torch

from uncann.bench import mhc_workloads, mx_workloads
from uncann.bench.machine import HAS_BFLOAT16
from uncann.bench.workload import Workload


@dataclass(frozen=True)
class Case:
    operator: str
    fmt: Any
    tokens: int
    hidden: int
    peer_target: float = 1.0
    """How many times as fast as the fastest peer the allocating call should be."""
    copy_target: float | None = None
    """The share of a copy's bytes per second that the call with `out=` should reach."""
    sgemm_target: float | None = None
    """The share of SGEMM's rate that it should reach."""
    separate_target: float | None = None
    """How many times as fast as our own separate calls it should be."""
    saved_target: float | None = None
    """The most that it should save for backward, as a share of the fastest peer's bytes."""

    @property
    def is_mhc(self) -> bool:
        return self.operator.startswith("mhc_")

    @property
    def is_small(self) -> bool:
        """Whether the host may take longer over it than a GPU does."""
        return self.tokens <= 64

    @property
    def name(self) -> str:
        shape = [self.tokens, mhc_workloads.STREAMS, self.hidden] if self.is_mhc else [self.tokens, self.hidden]
        return " ".join(filter(None, [self.operator, self.fmt, "x".join(map(str, shape))]))

    def workload(self, dtype: torch.dtype, device: torch.device) -> Workload:
        with device:
            if self.is_mhc:
                return mhc_workloads.workload(self.operator, self.tokens, self.hidden, dtype)
            return mx_workloads.workload(self.operator, self.fmt, self.tokens, self.hidden, dtype)


FLOAT16_TARGET = 1.3
"""The most that float16 may take, as a multiple of bfloat16's time."""

ALLOCATING_TARGET, LARGE_BYTES = 1.15, 16 << 20
"""The most that a call of so many bytes may take, as a multiple of its time with `out=`."""

_FORMATS = ("e4m3", "e2m1")
_FUSED = "add_rms_norm_mx_quant"
_OTHERS = ("rms_norm_mx_quant", "swiglu_mx_quant", "mx_quantize", "dequantize")

CASES = [
    *(Case(_FUSED, fmt, 4096, 7168, peer_target=5, copy_target=0.9) for fmt in _FORMATS),
    *(Case(_FUSED, fmt, 64, 4096, peer_target=4) for fmt in _FORMATS),
    *(Case(_FUSED, fmt, 1, 4096, peer_target=4) for fmt in _FORMATS),
    *(Case(operator, fmt, 4096, 7168, copy_target=0.8) for operator in _OTHERS for fmt in _FORMATS),
    Case("add_rms_norm", None, 4096, 7168, copy_target=0.8),
    Case("rms_norm", None, 4096, 7168, copy_target=0.8),
    Case(
        "mhc_pre_sinkhorn",
        None,
        1024,
        4096,
        peer_target=2.5,
        sgemm_target=0.7,
        copy_target=0.75 if HAS_BFLOAT16 else None,
    ),
    Case("mhc_pre_sinkhorn", None, 1, 4096, peer_target=3),
    Case("mhc_post", None, 1024, 4096, copy_target=0.9),
    Case("mhc_training", None, 1024, 4096, peer_target=2, saved_target=0.5),  # pre and post, forward and backward
    *(Case("mhc_step", None, tokens, 4096, separate_target=1.2) for tokens in (1024, 1)),
]

SWEEP = [
    Case(operator, fmt, tokens, hidden)
    for operator, fmt in dict.fromkeys((case.operator, case.fmt) for case in CASES)
    for tokens, hidden in ((1, 576), (1, 16384), (64, 576), (64, 16384), (16384, 576), (1024, 16384))
]
"""Every operator over the range of shapes, where it need only beat its peers. On 16384 x 16384, eager takes minutes."""

GPU_CASES = [
    Case(_FUSED, "e4m3", 16384, 7168, copy_target=0.9),
    Case(_FUSED, "e2m1", 16384, 7168, copy_target=0.85),
    Case(_FUSED, "e4m3", 1, 4096),
    *(Case(operator, fmt, 16384, 7168) for operator in _OTHERS for fmt in _FORMATS),
    Case("add_rms_norm", None, 16384, 7168),
    Case("rms_norm", None, 16384, 7168),
    Case("mhc_pre_sinkhorn", None, 8192, 4096, copy_target=0.7),
    Case("mhc_pre_sinkhorn", None, 1, 4096),
    Case("mhc_post", None, 8192, 4096, copy_target=0.9),
    Case("mhc_training", None, 8192, 4096),
    *(Case("mhc_step", None, tokens, 4096) for tokens in (8192, 1)),
]
"""The targets are an H100's."""

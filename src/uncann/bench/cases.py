"""What `uncann bench` measures, and the targets that it holds the figures to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uncann import ops
from uncann.bench import inputs, peers
from uncann.mx import reference


class Workload(NamedTuple):
    """One operator on one set of inputs. Each function takes `tensors`, and `ours` also takes `out=`."""

    tensors: Sequence[Tensor]
    ours: Callable[..., Any]
    reference: Callable[..., Sequence[Tensor]]
    chain: Callable[..., Sequence[Tensor]]
    """Takes a `peers.Library` first."""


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

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.operator, self.fmt, f"{self.tokens}x{self.hidden}"]))

    def workload(self, dtype: torch.dtype) -> Workload:
        x, other = (inputs.normal(self.tokens, self.hidden, dtype=dtype, seed=seed) for seed in (0, 1))
        gamma, fmt = inputs.norm_weight(self.hidden, dtype), self.fmt
        mode = {"fmt": fmt, "scale_rule": "floor", "rounding": "rint"}

        def plain(chain: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
            return lambda library, *tensors: chain(*tensors)

        def quantised(chain: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
            def run(library: peers.Library, *tensors: Tensor) -> Sequence[Tensor]:
                y, *rest = chain(*tensors)
                return *library.quantize(y, fmt), *rest

            return run

        if self.operator == "dequantize":
            q = ops.mx_quantize(x, fmt)
            return Workload(
                (q.codes, q.scales),
                lambda codes, scales, out=None: q.dequantize(dtype, out=out),
                partial(reference.mx_dequantize, fmt=fmt, axis=-1, dtype=dtype),
                lambda library, codes, scales: (library.dequantize(codes, scales, fmt, dtype),),
            )
        norm = {"eps": 1e-6}
        tensors, options, chain = {
            "add_rms_norm_mx_quant": ((x, other, gamma), {"beta": None} | norm | mode, quantised(peers.add_rms_norm)),
            "rms_norm_mx_quant": ((x, gamma), {"beta": None} | norm | mode, quantised(peers.rms_norm)),
            "swiglu_mx_quant": ((x, other), mode, quantised(peers.swiglu)),
            "mx_quantize": ((x,), mode | {"axis": -1}, quantised(lambda x: (x,))),
            "add_rms_norm": ((x, other, gamma), norm, plain(peers.add_rms_norm)),
            "rms_norm": ((x, gamma), norm, plain(peers.rms_norm)),
        }[self.operator]
        ours = partial(getattr(ops, self.operator), **({"fmt": fmt} if fmt else {}))
        return Workload(tensors, ours, partial(getattr(reference, self.operator), **options), chain)


FLOAT16_TARGET = 1.3
"""The most that float16 may take, as a multiple of bfloat16's time."""

_FORMATS = ("e4m3", "e2m1")
_FUSED = "add_rms_norm_mx_quant"

CASES = [
    *(Case(_FUSED, fmt, 4096, 7168, peer_target=5, copy_target=0.8) for fmt in _FORMATS),
    *(Case(_FUSED, fmt, 64, 4096, peer_target=5) for fmt in _FORMATS),
    *(Case(_FUSED, fmt, 1, 4096, peer_target=3) for fmt in _FORMATS),
    *(
        Case(operator, fmt, 4096, 7168)
        for operator in ("rms_norm_mx_quant", "swiglu_mx_quant", "mx_quantize", "dequantize")
        for fmt in _FORMATS
    ),
    Case("add_rms_norm", None, 4096, 7168),
    Case("rms_norm", None, 4096, 7168),
]

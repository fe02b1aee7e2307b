"""The MX operators and the norms, as the benchmark runs them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uncann import ops
from uncann.bench import inputs, peers
from uncann.bench.compare import SWIGLU_TOLERANCE, assert_same_bits
from uncann.bench.workload import Workload
from uncann.mx import reference


def workload(operator: str, fmt: Any, tokens: int, hidden: int, dtype: torch.dtype) -> Workload:
    x, other = (inputs.normal(tokens, hidden, dtype=dtype, seed=seed) for seed in (0, 1))
    gamma = inputs.norm_weight(hidden, dtype)
    mode = {"fmt": fmt, "scale_rule": "floor", "rounding": "rint"}

    def plain(chain: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        return lambda library, *tensors: chain(*tensors)

    def quantized(chain: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        def run(library: peers.Library, *tensors: Tensor) -> Sequence[Tensor]:
            y, *rest = chain(*tensors)
            return *library.quantize(y, fmt), *rest

        return run

    if operator == "dequantize":
        q = ops.mx_quantize(x, fmt)
        return Workload(
            (q.codes, q.scales),
            2,
            lambda codes, scales, out=None: q.dequantize(dtype, out=out),
            partial(reference.mx_dequantize, fmt=fmt, axis=-1, dtype=dtype),
            lambda library, codes, scales: (library.dequantize(codes, scales, fmt, dtype),),
        )
    norm = {"eps": 1e-6}
    tensors, options, chain = {
        "add_rms_norm_mx_quant": ((x, other, gamma), {"beta": None} | norm | mode, quantized(peers.add_rms_norm)),
        "rms_norm_mx_quant": ((x, gamma), {"beta": None} | norm | mode, quantized(peers.rms_norm)),
        "swiglu_mx_quant": ((x, other), mode, quantized(peers.swiglu)),
        "mx_quantize": ((x,), mode | {"axis": -1}, quantized(lambda x: (x,))),
        "add_rms_norm": ((x, other, gamma), norm, plain(peers.add_rms_norm)),
        "rms_norm": ((x, gamma), norm, plain(peers.rms_norm)),
    }[operator]
    ours = partial(getattr(ops, operator), **({"fmt": fmt} if fmt else {}))
    expected = partial(getattr(reference, operator), **options)
    compare = partial(assert_same_bits, tolerance=SWIGLU_TOLERANCE if operator == "swiglu_mx_quant" else 0.0)
    return Workload(tensors, sum(tensor.ndim > 1 for tensor in tensors), ours, expected, chain, compare)

"""`mx_linear`, beside `F.linear` and the machine's limits. The weight is the shape of Llama 3 8B's `up_proj`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from uncann import ops
from uncann.bench import inputs
from uncann.bench.compare import assert_sums_close
from uncann.bench.ratios import Pair, Ratio
from uncann.bench.timing import fastest
from uncann.mx.formats import FormatName

_ROWS, _WIDTH = 14336, 4096
_TOKENS = (1, 2, 4, 8, 12, 16, 21, 33, 37, 64, 256, 1024, 4096)  # with counts that fill their tiles worst
_UNCACHED_BYTES = 1 << 30
_CHECKED = slice(None, None, 61)


def _checked(fmt: FormatName, tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, ops.MXTensor]:
    with device:
        x, weight = (inputs.normal(rows, _WIDTH, dtype=torch.bfloat16, seed=rows) for rows in (tokens, _ROWS))
    packed = ops.mx_quantize(weight, fmt)
    assert_sums_close(ops.mx_linear(x, packed)[:, _CHECKED], x, packed[_CHECKED].dequantize())
    return x, weight, packed


def _beside_linear(fmt: FormatName, tokens: int, device: torch.device) -> Pair:
    x, weight, packed = _checked(fmt, tokens, device)
    dtypes = (torch.bfloat16, torch.float32) if device.type == "cpu" else (torch.bfloat16,)
    yield partial(ops.mx_linear, x, packed), fastest([partial(F.linear, x.to(t), weight.to(t)) for t in dtypes])


def _fp4_by_fp4(tokens: int, device: torch.device) -> Pair:
    floats, weight, packed = _checked("e2m1", tokens, device)
    ours = partial(ops.mx_linear, x := ops.mx_quantize(floats, "e2m1"), packed)
    assert_sums_close(ours()[:, _CHECKED], x.dequantize(), packed[_CHECKED].dequantize())
    yield ours, fastest([partial(F.linear, floats.float(), weight.float())])


def _beside_reading(fmt: FormatName, device: torch.device) -> Pair:
    x, _, packed = _checked(fmt, 1, device)
    size = packed.codes.nbytes + packed.scales.nbytes
    large = ops.MXTensor.cat([packed] * (_UNCACHED_BYTES // size))
    floats = x.new_ones((large.codes.nbytes + large.scales.nbytes) // 4, dtype=torch.float32)
    ops.mx_linear(x, large)
    yield partial(ops.mx_linear, x, large), floats.sum


def ratios(device: torch.device) -> list[Ratio]:
    """The targets are a CPU's."""
    on_cpu, found = device.type == "cpu", []

    def add(name: str, baseline: str, speed: float, pair: Callable[..., Pair], *args: Any) -> None:
        found.append(Ratio(f"mx_linear {name}", baseline, 1 / speed if on_cpu else None, partial(pair, *args, device)))

    for fmt, lone in (("e2m1", 2.5), ("e4m3", 1.4)):
        for tokens in _TOKENS if on_cpu else (1, 256):
            speed, peer = lone if tokens == 1 else 1.0 if tokens <= 16 else 0.9, "bfloat16 or float32"
            add(
                f"{fmt} {tokens}x{_WIDTH}",
                f"F.linear, {peer if on_cpu else 'bfloat16'}",
                speed,
                _beside_linear,
                fmt,
                tokens,
            )
        add(f"{fmt} 1GiB", "a sum of as many bytes", 0.85, _beside_reading, fmt)
    if on_cpu:
        add(f"FP4xFP4 256x{_WIDTH}", "F.linear, float32", 1.5, _fp4_by_fp4, 256)
    return found

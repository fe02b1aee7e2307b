"""`mx_linear`, beside `F.linear` and the machine's limits. The weight is the shape of Llama 3 8B's `up_proj`."""

from functools import partial

import torch
import torch.nn.functional as F

from uncann import ops
from uncann.bench import inputs
from uncann.bench.compare import assert_sums_close
from uncann.bench.ratios import Pair, Ratio
from uncann.mx.formats import FormatName

_ROWS, _WIDTH = 14336, 4096
_UNCACHED_BYTES = 1 << 30
_CHECKED = slice(None, None, 61)


def _checked(fmt: FormatName, tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, ops.MXTensor]:
    with device:
        x, weight = (inputs.normal(rows, _WIDTH, dtype=torch.bfloat16, seed=rows) for rows in (tokens, _ROWS))
    packed = ops.mx_quantize(weight, fmt)
    assert_sums_close(ops.mx_linear(x, packed)[:, _CHECKED], x, packed[_CHECKED].dequantize())
    return x, weight, packed


def _beside_linear(fmt: FormatName, tokens: int, dtype: torch.dtype, device: torch.device) -> Pair:
    x, weight, packed = _checked(fmt, tokens, device)
    baseline = partial(F.linear, x.to(dtype), weight.to(dtype))
    baseline()
    yield partial(ops.mx_linear, x, packed), baseline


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
    formats: list[tuple[FormatName, float]] = [("e2m1", 2.5), ("e4m3", 1.4)]
    for fmt, speedup in formats:
        wide = torch.float32 if on_cpu else torch.bfloat16
        for tokens, dtype, target in ((1, torch.bfloat16, 1 / speedup), (256, wide, 1 / 0.7)):
            pair = partial(_beside_linear, fmt, tokens, dtype, device)
            name, baseline = f"mx_linear {fmt} {tokens}x{_WIDTH}", f"F.linear, {str(dtype).removeprefix('torch.')}"
            found.append(Ratio(name, baseline, target if on_cpu else None, pair))
        found.append(
            Ratio(f"mx_linear {fmt} 1GiB", "a sum of as many bytes", None, partial(_beside_reading, fmt, device))
        )
    return found

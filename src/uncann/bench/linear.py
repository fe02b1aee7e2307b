"""`mx_linear`, beside `F.linear` and the machine's limits.

The weight has the shape of Llama 3 8B's `up_proj`, and on a GPU also that of its `down_proj`.
"""

from functools import partial

import torch
import torch.nn.functional as F

from uncann import ops
from uncann.bench import inputs, machine
from uncann.bench.compare import assert_sums_close
from uncann.bench.ratios import Pair, Ratio
from uncann.bench.timing import fastest
from uncann.mx.formats import FormatName

_ROWS, _WIDTH = 14336, 4096
_TOKENS = (1, 2, 4, 8, 12, 16, 21, 33, 37, 64, 256, 1024, 4096)  # with counts that fill their tiles worst
_UNCACHED_BYTES = 1 << 30
_CHECKED = slice(None, None, 61)


def _checked(
    fmt: FormatName, tokens: int, rows: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, ops.MXTensor]:
    with device:
        x, weight = (inputs.normal(count, width, dtype=torch.bfloat16, seed=count) for count in (tokens, rows))
    packed = ops.mx_quantize(weight, fmt)
    assert_sums_close(ops.mx_linear(x, packed)[:, _CHECKED], x, packed[_CHECKED].dequantize())
    return x, weight, packed


def _beside_linear(fmt: FormatName, tokens: int, rows: int, width: int, device: torch.device) -> Pair:
    x, weight, packed = _checked(fmt, tokens, rows, width, device)
    dtypes = (torch.bfloat16,) if machine.is_gpu(device) else (torch.bfloat16, torch.float32)
    yield partial(ops.mx_linear, x, packed), fastest([partial(F.linear, x.to(t), weight.to(t)) for t in dtypes])


def _fp4_by_fp4(tokens: int, device: torch.device) -> Pair:
    floats, weight, packed = _checked("e2m1", tokens, _ROWS, _WIDTH, device)
    ours = partial(ops.mx_linear, x := ops.mx_quantize(floats, "e2m1"), packed)
    assert_sums_close(ours()[:, _CHECKED], x.dequantize(), packed[_CHECKED].dequantize())
    yield ours, fastest([partial(F.linear, floats.float(), weight.float())])


def _beside_reading(fmt: FormatName, rows: int, width: int, size: int, device: torch.device) -> Pair:
    """`size` is the bytes that are read."""
    x, _, packed = _checked(fmt, 1, rows, width, device)
    large = ops.MXTensor.cat([packed] * max(1, size // (packed.codes.nbytes + packed.scales.nbytes)))
    floats = x.new_ones((large.codes.nbytes + large.scales.nbytes) // 4, dtype=torch.float32)
    ops.mx_linear(x, large)
    yield partial(ops.mx_linear, x, large), floats.sum


def ratios(device: torch.device) -> list[Ratio]:
    """A GPU's targets are an H100's."""
    on_gpu, found = machine.is_gpu(device), []
    formats: dict[FormatName, float] = {"e2m1": 2.5, "e4m3": 1.6 if on_gpu else 1.4}  # the speed-up for one token
    shapes = [(tokens, _ROWS, _WIDTH) for tokens in ((1, 256) if on_gpu else _TOKENS)]
    if on_gpu:
        shapes.insert(1, (1, _WIDTH, _ROWS))
    baseline = "F.linear, bfloat16" if on_gpu else "F.linear, bfloat16 or float32"
    for fmt, lone in formats.items():
        for tokens, rows, width in shapes:
            target = 1 / lone if tokens == 1 else None if on_gpu else 1.0 if tokens <= 16 else 1 / 0.9
            pair = partial(_beside_linear, fmt, tokens, rows, width, device)
            found.append(Ratio(f"mx_linear {fmt} {tokens}x{width}", baseline, target, pair, is_small=tokens == 1))
        pair = partial(_beside_reading, fmt, _ROWS, _WIDTH, _UNCACHED_BYTES, device)
        found.append(Ratio(f"mx_linear {fmt} 1GiB", "a sum of as many bytes", None if on_gpu else 1 / 0.85, pair))
    if not on_gpu:
        pair = partial(_fp4_by_fp4, 256, device)
        found.append(Ratio(f"mx_linear FP4xFP4 256x{_WIDTH}", "F.linear, float32", 1 / 1.5, pair))
    return found

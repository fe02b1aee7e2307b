"""Each of the CPU's ways to `mx_linear`, whichever this CPU would choose, and the kernels of a decoding step."""

import itertools
from typing import cast

import torch
import torch.nn.functional as F

from uncann import ops
from uncann.bench import inputs
from uncann.bench.compare import On, assert_close, assert_same_bits, assert_sums_close
from uncann.mx.formats import FormatName

_ROWS, _WIDTH = 100, 1102  # two bands, and more than a chunk of any kernel, with a ragged last block


def _weight(fmt: str, dtype: torch.dtype) -> ops.MXTensor:
    weight = ops.mx_quantize(inputs.normal(_ROWS, _WIDTH, dtype=dtype, seed=1), cast(FormatName, fmt))
    weight.scales[3, -1] = 255
    return weight


def _routes(dtype: torch.dtype, on: On) -> None:
    from uncann.mx.cpu import linear

    bias = inputs.normal(_ROWS, dtype=dtype, seed=2)
    for (x_fmt, fmt), tokens in itertools.product((("e2m1", "e2m1"), ("e2m1", "e1m2"), ("e1m2", "e2m1")), (17, 290)):
        x, weight = (
            ops.mx_quantize(inputs.normal(tokens, _WIDTH, dtype=dtype), cast(FormatName, x_fmt)),
            _weight(fmt, dtype),
        )
        x.scales[5, 1] = 255
        tensors = (x.codes, x.scales, weight.codes, weight.scales, bias, y := torch.empty(tokens, _ROWS, dtype=dtype))
        linear.of_integers(*tensors, x_fmt, fmt)(*tensors)
        assert_sums_close(y, x.dequantize(), weight.dequantize(), bias)
    for fmt in ("e2m1", "e4m3") if dtype == torch.bfloat16 else ():
        values, weight = inputs.normal(20, _WIDTH, dtype=dtype), _weight(fmt, dtype)
        operands = (
            values,
            weight.codes.view(torch.uint8),
            weight.scales,
            bias,
            y := torch.empty(20, _ROWS, dtype=dtype),
        )
        linear.of_floats(*operands, fmt, route="amx", pairs=False)(*operands)
        assert_sums_close(y, values, weight.dequantize(), bias)


def _attention(dtype: torch.dtype, length: int) -> None:
    from uncann.models.cpu.attention import Attention
    from uncann.runtime.cpu.chain import Chain, recording

    query = 3 * inputs.normal(2, 6, 72, dtype=dtype)
    keys, values = (inputs.normal(2, 2, length + 1, 72, dtype=dtype, seed=seed) for seed in (1, 2))
    with recording() as stages:
        latest = [tensor[:, :, -1].contiguous() for tensor in (keys, values)]
        attention = Attention(query, latest[0], latest[1], 0.125, y := torch.empty_like(query))
    grown = attention.grow(keys[:, :, :-1].contiguous(), values[:, :, :-1].contiguous())
    assert grown is not None
    Chain(stages, ())()
    assert_same_bits([new for _, new in grown], [keys, values])
    exact = (query[:, :, None].double(), keys.double(), values.double())
    assert_close(y, [F.scaled_dot_product_attention(*exact, scale=0.125, enable_gqa=True)[:, :, 0]])


def _decoding(dtype: torch.dtype, on: On) -> None:
    """Check the kernels of a decoding step against transformers' code, whose roundings rotary keeps to the bit."""
    from uncann.models.cpu import dense, pointwise

    x, (cos, sin) = inputs.normal(2, 3, 76, dtype=dtype), inputs.normal(2, 2, 76, dtype=dtype, seed=1)
    turned = torch.cat([-x[..., 38:], x[..., :38]], -1)
    assert_same_bits(pointwise.rotate(x, cos, sin), x * cos[:, None] + turned * sin[:, None])
    gate, up = 3 * inputs.normal(2, 3, _WIDTH, dtype=dtype)
    # silu is rounded before the product, and may land on the other side of a tie: one more rounding
    assert_close(pointwise.swiglu(gate, up), [F.silu(gate.double()) * up], torch.finfo(dtype).eps)
    weight, bias = inputs.normal(_ROWS, _WIDTH, dtype=dtype, seed=1), inputs.normal(_ROWS, dtype=dtype, seed=2)
    for tokens in (up[:1], up):
        assert_sums_close(dense.linear(tokens, weight, bias), tokens, weight, bias)
    for length in (1, 64, 85):
        _attention(dtype, length)


CHECKS = {"mx_linear's other routes": _routes, "decoding": _decoding}

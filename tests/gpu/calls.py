"""Calls that together launch every Triton kernel, on the least shapes that span several of a GPU's tiles.

Each ends in a ragged tile. Their results are lists of tensors, followed by the gradients if there are any.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import uncann
from tests.mhc import oracle
from tests.mhc.forms import FORMS, TRACE
from tests.support import OPS
from uncann.bench import inputs
from uncann.bench.compare import (
    SWIGLU_TOLERANCE,
    assert_close,
    assert_close_overall,
    assert_same_bits,
    assert_sums_close,
    leaves,
)
from uncann.mx import reference
from uncann.mx.formats import FORMATS

_NAMED = {str(function): function for function in (*OPS, *FORMS, TRACE)}


class Call(NamedTuple):
    name: str
    function: Callable
    operands: Callable
    compare: Callable = assert_same_bits
    """Takes the results, and those of the reference."""
    trains: bool = False

    def __call__(self, device):
        tensors = [t if t is None else t.to(device) for t in self.operands()]
        tensors = oracle.leaves_of(*tensors) if self.trains else tensors
        results = leaves(self.function(*tensors))
        if self.trains:
            trained = [t for t in results if t.requires_grad]
            results += oracle.gradients(trained, tensors, [t.to(device) for t in oracle.upstream_for(trained)])
        return [t.detach().cpu() for t in results]

    def __str__(self):
        return self.name


def _exact_then_close(count):
    def compare(actual, expected):
        assert_same_bits(actual[:count], expected[:count])
        assert_close(actual[count:], expected[count:])

    return compare


def _rows(name, rows, width, compare=assert_same_bits, trains=False, **options):
    op = _NAMED[name]
    label = "-".join([name, f"{rows}x{width}", *(key if value is True else value for key, value in options.items())])
    return Call(label, partial(op, **options), partial(op.arguments, (rows, width)), compare, trains)


def _round_trip(rows, width, fmt, axis):
    def function(x):
        return (q := uncann.mx_quantize(x, fmt, axis=axis)), q.dequantize(x.dtype)

    return Call(f"round_trip-{fmt}-{axis}", function, lambda: [inputs.hard_rows(rows, width, torch.bfloat16)])


def _linear(tokens, rows, width, fmt):
    def operands():
        x, weight = (inputs.normal(count, width, dtype=torch.bfloat16, seed=count) for count in (tokens, rows))
        codes, scales = reference.mx_quantize(weight, fmt, "floor", "rint", -1)
        return x, codes.view(torch.uint8), scales

    def function(x, codes, scales):
        return uncann.mx_linear(x, uncann.MXTensor(codes.view(FORMATS[fmt].dtype), scales, fmt))

    def compare(actual, _):
        x, codes, scales = operands()
        assert_sums_close(*actual, x, *reference.mx_dequantize(codes, scales, fmt, -1, torch.float32))

    return Call(f"mx_linear-{fmt}-{tokens}", function, operands, compare)


def _streams(name, tokens, width, compare, trains=False):
    form = _NAMED[name]
    operands = partial(form.operands, (tokens,), 4, width, torch.bfloat16)
    return Call(f"mhc_{name}-{tokens}x{width}", form, operands, compare, trains)


IN_CI = [
    _round_trip(9, 1100, "e4m3", -1),
    _round_trip(40, 134, "e2m1", 0),
    Call("mx_rotate", uncann.mx_rotate, lambda: [inputs.hard_rows(9, 1120, torch.bfloat16)]),
    _rows("swiglu_mx_quant", 5, 1100, partial(assert_same_bits, tolerance=SWIGLU_TOLERANCE)),
    _rows("add_rms_norm_mx_quant", 2, 7168),
    _rows("rms_norm_mx_quant", 5, 576, fmt="e2m1", rotate=True),
    _rows("add_rms_norm", 3, 7168, _exact_then_close(3), trains=True),
    _rows("rms_norm", 1, 16400, _exact_then_close(2), trains=True),
    _linear(1, 35, 2200, "e2m1"),
    _linear(5, 35, 1100, "e4m3"),
    _linear(130, 131, 200, "e2m1"),
    _streams("sinkhorn", 9, 1, assert_close, trains=True),
    _streams("post", 2, 2100, _exact_then_close(1), trains=True),
    _streams("pre", 3, 300, partial(assert_close, tolerance=1e-4), trains=True),
    _streams("step", 3, 300, assert_close_overall),
]
CALLS = [_streams("trace", 130, 130, assert_close), *IN_CI]  # with several bands of tokens, which takes long

"""Every public operator behind one interface, for the tests that treat them all alike."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import uncann
from tests.mhc.forms import FORMS
from tests.support import OPS, map_tensors
from uncann.bench import inputs
from uncann.bench.compare import SWIGLU_TOLERANCE, assert_same_bits, assert_sums_close, leaves


class Size(NamedTuple):
    leading: tuple[int, ...]
    width: int
    streams: int = 4
    dtype: torch.dtype = torch.bfloat16
    fmt: str = "e4m3"


class Subject(NamedTuple):
    name: str
    function: Callable
    operands: Callable
    """From a `Size`. The first has the leading shape, and so has every result."""
    judge: Callable
    """Takes the function, its result and the operands."""
    takes_fmt: bool = False
    takes_out: bool = True

    def at(self, size):
        """The function and its operands."""
        return partial(self.function, fmt=size.fmt) if self.takes_fmt else self.function, list(self.operands(size))

    def __repr__(self):
        return self.name


def reference(function, tensors):
    with mock.patch.dict(os.environ, UNCANN_BACKEND="reference"):
        return function(*tensors)


def same_bits(function, result, tensors):
    assert_same_bits(result, reference(function, tensors))


def _nearly_the_same_bytes(function, result, tensors):
    """SwiGLU's share of bytes, rounded up to a whole one."""
    for ours, theirs in zip(leaves(result), leaves(reference(function, tensors)), strict=True):
        assert_same_bits(ours, theirs, SWIGLU_TOLERANCE + 1 / max(ours.numel(), 1))


def _close(function, result, tensors):
    """Float32 summation error on terms of about 1, and the result's own rounding."""
    for ours, theirs in zip(leaves(result), leaves(reference(function, tensors)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=torch.finfo(ours.dtype).eps, atol=1e-5)


def _as_separate_calls(function, result, tensors):
    streams = uncann.mhc_post(*tensors[:4])
    h_in, *coefficients = uncann.mhc_pre_sinkhorn(streams, *tensors[4:7])
    norm = partial(uncann.rms_norm_mx_quant, fmt=result.y.fmt) if hasattr(result.y, "fmt") else uncann.rms_norm
    assert_same_bits(result, [streams, norm(h_in, tensors[7]).y, *coefficients])


def _sums_close(function, result, tensors):
    assert_sums_close(result, tensors[0], tensors[1].dequantize(), tensors[2])


def _linear_operands(size):
    rows, normal = 17 * size.streams, partial(inputs.normal, dtype=size.dtype)
    weight = uncann.mx_quantize(normal(rows, size.width, seed=1), size.fmt)
    return normal(*size.leading, size.width), weight, normal(rows, seed=2)


def _round_trip(x, fmt, out=None):
    return uncann.mx_quantize(x, fmt).dequantize(x.dtype, out=out)


def _mx(op):
    judge = _nearly_the_same_bytes if op.name == "swiglu_mx_quant" else same_bits
    function = getattr(uncann, op.name)
    return Subject(op.name, function, lambda s: op.arguments((*s.leading, s.width), s.dtype), judge, op.quantises)


def _mhc(form):
    judges = {"post": same_bits, "unmixed": same_bits, "step": _as_separate_calls, "quantised": _as_separate_calls}
    return Subject(
        f"mhc_{form.name}",
        form.function,
        lambda s: form.operands(s.leading, s.streams, s.width, s.dtype),
        judges.get(form.name, _close),
        takes_fmt=form.name == "quantised",
        takes_out=form.name != "sinkhorn",
    )


SUBJECTS = [
    *map(_mx, OPS),
    Subject("dequantize", _round_trip, _mx(OPS[0]).operands, same_bits, takes_fmt=True),
    Subject("mx_linear", uncann.mx_linear, _linear_operands, _sums_close, takes_out=False),
    *map(_mhc, FORMS),
]


def each_tensor(function, tensors):
    return map_tensors(lambda t: None if t is None else function(t), tensors)


def gradients(function, tensors, lay_out=lambda t: t):
    """Of the results that have any, for seeded upstream gradients."""
    tensors = [t.detach().requires_grad_() if isinstance(t, torch.Tensor) else t for t in tensors]
    results = [t for t in leaves(function(*tensors)) if t.requires_grad]
    upstream = [lay_out(inputs.normal(*t.shape, dtype=t.dtype, seed=20)) for t in results]
    if results:
        torch.autograd.backward(results, upstream)
    return [t.grad for t in tensors if isinstance(t, torch.Tensor) and t.grad is not None]

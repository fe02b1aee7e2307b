"""What several test files share."""

import os
import subprocess
import sys
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

import uncann
from uncann.bench import inputs
from uncann.bench.compare import SWIGLU_TOLERANCE, assert_same_bits, leaves
from uncann.mx import reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Op(NamedTuple):
    """A public function that takes floats."""

    name: str
    activations: int
    normalises: bool
    quantises: bool

    def arguments(self, shape, dtype=torch.bfloat16):
        tensors = [inputs.normal(*shape, dtype=dtype, seed=seed) for seed in range(self.activations)]
        return tensors + [inputs.norm_weight(shape[-1], dtype)] * self.normalises

    def __call__(self, *args, fmt="e4m3", **kwargs):
        return getattr(uncann, self.name)(*args, **kwargs, **({"fmt": fmt} if self.quantises else {}))

    def raw_arguments(self, tensors, fmt="e4m3"):
        """The arguments of the reference, which are those of the operator in `torch.ops.uncann`."""
        beta = [None] * (self.normalises and self.quantises)
        mode = [fmt, "floor", "rint"] * self.quantises
        return [*tensors, *beta, *[1e-6] * self.normalises, *mode, *[-1] * (self.name == "mx_quantize")]

    def assert_right(self, result, tensors, fmt="e4m3"):
        expected = getattr(reference, self.name)(*self.raw_arguments(tensors, fmt))
        assert_same_bits(result, expected, SWIGLU_TOLERANCE if self.name == "swiglu_mx_quant" else 0)

    def __str__(self):
        return self.name


OPS = [
    Op("mx_quantize", 1, False, True),
    Op("swiglu_mx_quant", 2, False, True),
    Op("rms_norm", 1, True, False),
    Op("add_rms_norm", 2, True, False),
    Op("rms_norm_mx_quant", 1, True, True),
    Op("add_rms_norm_mx_quant", 2, True, True),
]


def raw_outputs(result):
    """A result's tensors, as the operator in `torch.ops.uncann` has them."""
    tensors = [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in leaves(result)]
    return [tensors[index] for index in (2, 0, 1, 3)] if len(tensors) == 4 else tensors


def unpacked(q):
    """The codes of an MXTensor, one to a byte."""
    codes = q.codes.view(torch.uint8)
    return codes if q.shape == codes.shape else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def map_tensors(function, result) -> Any:
    return _pytree.tree_map(function, result)


class Guarded:
    """Outputs inside a larger buffer, with bands before, after and, given a gap, between their rows."""

    BAND = 128

    def __init__(self, fill, gap=0, step=1):
        self.fill, self.gap, self.step, self.buffers = fill, gap, step, []

    def like(self, tensor):
        *leading, width = tensor.shape
        padded = torch.Size([*leading, width * self.step + self.gap])
        buffer = torch.full(((padded.numel() + 2 * self.BAND) * tensor.itemsize,), self.fill, dtype=torch.uint8)
        inner = buffer.view(tensor.dtype)[self.BAND : -self.BAND].view(padded)[..., : width * self.step : self.step]
        self.buffers.append((buffer, inner))
        return inner

    def assert_untouched(self):
        for buffer, inner in self.buffers:
            inner.copy_(buffer[: inner.itemsize].clone().view(inner.dtype)[0])
            assert (buffer == self.fill).all()


def run_python(code, *args, **environment):
    """The standard output of a fresh interpreter, which must succeed."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

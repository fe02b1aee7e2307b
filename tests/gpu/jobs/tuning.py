"""The jobs of `make gpu-tune`. A call is timed with each candidate of each kernel that it launches.

With the defaults it must agree with the reference, and with any other candidate it must give the defaults' bits.
"""

import dataclasses
from functools import partial

import pytest
import torch

from tests.gpu.jobs.cases import REHEARSAL, checked, fitted, has_target, listed, sized
from uncann import ops
from uncann.bench import inputs, timing
from uncann.bench.cases import Case
from uncann.bench.compare import assert_close, assert_same_bits, assert_sums_close, leaves
from uncann.mx import reference
from uncann.runtime.gpu.settings import forced, gpu_of

ROUNDS = 1 if REHEARSAL else 7


def norm_backward(device):
    """Like `checked` and the two below: returns the call, once its results have agreed with the reference."""
    with device:
        x, residual, *grads = (inputs.normal(sized(16384), sized(7168), dtype=torch.bfloat16, seed=s) for s in range(4))
        gamma = inputs.norm_weight(x.shape[1], x.dtype)
    operands = (x, residual, gamma, ops.add_rms_norm(x, residual, gamma).rstd, *grads)
    # gamma's gradient is a float32 sum over 16384 rows, in another order than the reference's.
    assert_close(torch.ops.uncann.rms_norm_backward(*operands), reference.rms_norm_backward(*operands), 1e-4)
    return partial(torch.ops.uncann.rms_norm_backward, *operands)


def rotation(device):
    with device:
        x = inputs.normal(sized(16384), sized(7168), dtype=torch.bfloat16)
    assert_same_bits(ops.mx_rotate(x)[::61].cpu(), reference.mx_rotate(x[::61].cpu()))
    return partial(ops.mx_rotate, x)


def few_tokens(fmt, device):
    with device:
        x, weight = (inputs.normal(rows, sized(4096), dtype=torch.bfloat16, seed=rows) for rows in (8, sized(14336)))
    packed = ops.mx_quantize(weight, fmt)
    assert_sums_close(ops.mx_linear(x, packed)[:, ::61], x, packed[::61].dequantize())
    return partial(ops.mx_linear, x, packed)


def _calls():
    """The cases with a target, which are all that a quick run takes. Then those again on a middling batch, and more."""
    cases = [case for case in listed() if "GiB" not in case.name]
    first = {fitted(case).name: partial(checked, case) for case in cases if has_target(case)}
    cases += [dataclasses.replace(case, tokens=256) for case in cases if isinstance(case, Case) and case.copy_target]
    every = first | {fitted(case).name: partial(checked, case) for case in cases}
    every |= {f"mx_linear {fmt} 8x4096": partial(few_tokens, fmt) for fmt in ("e2m1", "e4m3")}
    every |= {"rms_norm_backward": norm_backward, "mx_rotate": rotation}
    return [
        pytest.param(prepare, id=name, marks=[] if name in first else [pytest.mark.thorough])
        for name, prepare in every.items()
    ]


pytestmark = pytest.mark.triton
each_call = pytest.mark.parametrize("prepare", _calls())


def only(tried=None, candidate=None):
    """Every kernel takes its default, except that the settings `tried` take this candidate."""
    return forced(lambda settings, _: candidate if settings is tried else settings.candidates[0])


def call_on_spoilt_memory(call):
    """Outputs reuse the memory of earlier ones. What a candidate fails to write must not be right by that accident."""
    for tensor in leaves(call()):
        tensor.untyped_storage().fill_(0x5A)
    del tensor
    return call()


def consulted(call):
    """The settings and shape classes that a call asks for."""
    asked = {}
    with forced(lambda settings, shape_class: asked.setdefault((settings, shape_class), settings.candidates[0])):
        call()
    return list(asked)


def trials(call, expected, settings, device, rounds):
    """A record for each candidate, with its failure or, if there are any `rounds`, its seconds."""
    found = {candidate: {"candidate": candidate._asdict()} for candidate in settings.candidates}
    for candidate, record in found.items():
        try:
            with only(settings, candidate):
                assert_same_bits(call_on_spoilt_memory(call), expected)
        except Exception as error:  # it changes a bit, or does not compile, or does not fit this GPU
            record["failure"] = f"{type(error).__name__}: {error}"

    def sample_with(candidate):
        with only(settings, candidate):
            call()  # which plans it
            return sample(call)

    if rounds:  # all on the same tensors, in turns
        sample = timing.cuda_sampler(device)
        right = {candidate: candidate for candidate, record in found.items() if "failure" not in record}
        for candidate, seconds in timing.race(right, rounds, sample_with).items():
            found[candidate]["seconds"] = seconds
    return found.values()


def run(prepare, device, rounds, record_property):
    with only():
        expected = (call := prepare(device))()
    found = [
        {"gpu": gpu_of(device).name, "kernel": settings.name, "shape_class": shape_class} | trial
        for settings, shape_class in consulted(call)
        for trial in trials(call, expected, settings, device, rounds)
    ]
    record_property("trials", found)
    assert not [trial for trial in found if "failure" in trial]


@each_call
def test_candidates_are_right(prepare, device, record_property):
    run(prepare, device, 0, record_property)


@each_call
def test_time_the_candidates(prepare, device, record_property):
    run(prepare, device, ROUNDS, record_property)

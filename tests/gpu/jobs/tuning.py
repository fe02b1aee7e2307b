"""The jobs of `make gpu-tune`. A call is checked and timed with each candidate of each kernel that it launches."""

import dataclasses
from functools import partial

import pytest
import torch

from tests.gpu.jobs.cases import REHEARSAL, fitted, listed, sized
from uncann import ops
from uncann.bench import inputs, timing
from uncann.bench.cases import Case
from uncann.bench.compare import assert_close, assert_same_bits
from uncann.bench.measure import checked_result
from uncann.mx import reference
from uncann.runtime.gpu.settings import forced, gpu_of

ROUNDS = 1 if REHEARSAL else 7


def benchmarked(case, device):
    """Like the two below: returns the call, once its results have agreed with the reference."""
    if not isinstance(case := fitted(case), Case):
        return next(case.pair())[0]
    workload = case.workload(torch.bfloat16, device)
    checked_result(workload)
    return workload.whole_call(workload.ours)


def norm_backward(device):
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


def _cases():
    """The benchmark's, and those with a target again on a batch of the middle class."""
    cases = [case for case in listed() if "GiB" not in case.name]
    cases += [dataclasses.replace(case, tokens=256) for case in cases if isinstance(case, Case) and case.copy_target]
    return {fitted(case).name: partial(benchmarked, case) for case in cases}


CALLS = _cases() | {"rms_norm_backward": norm_backward, "mx_rotate": rotation}
each_call = pytest.mark.parametrize("prepare", CALLS.values(), ids=CALLS)


def only(tried=None, candidate=None):
    """Every kernel takes its default, except that the settings `tried` take this candidate."""
    return forced(lambda settings, _: candidate if settings is tried else settings.candidates[0])


def consulted(prepare, device):
    """The settings and shape classes that a call asks for."""
    asked = {}
    with only():
        call = prepare(device)
    with forced(lambda settings, shape_class: asked.setdefault((settings, shape_class), settings.candidates[0])):
        call()
    return list(asked)


def trials(prepare, settings, device, rounds):
    """A record for each candidate, with its failure or, if there are any `rounds`, its seconds."""
    found = {candidate: {"candidate": candidate._asdict()} for candidate in settings.candidates}
    for candidate, record in found.items():
        try:
            with only(settings, candidate):
                call = prepare(device)
        except Exception as error:  # it is wrong, or does not compile, or does not fit this GPU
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
    found = [
        {"gpu": gpu_of(device).name, "kernel": settings.name, "shape_class": shape_class} | trial
        for settings, shape_class in consulted(prepare, device)
        for trial in trials(prepare, settings, device, rounds)
    ]
    record_property("trials", found)
    assert not [trial for trial in found if "failure" in trial]


@each_call
def test_candidates_are_right(prepare, device, record_property):
    run(prepare, device, 0, record_property)


@each_call
def test_time_the_candidates(prepare, device, record_property):
    run(prepare, device, ROUNDS, record_property)

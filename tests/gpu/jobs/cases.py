"""The GPU's benchmark cases, as the jobs take them: in a rehearsal, on small shapes."""

import dataclasses
import os
from functools import partial
from unittest import mock

import torch

from uncann.bench import machine, measure
from uncann.bench.cases import Case

REHEARSAL = bool(os.environ.get("UNCANN_TEST_REHEARSAL"))


def sized(size):
    """A number of tokens or columns. 32 is a whole block, and more than a few tokens."""
    return min(size, 32) if REHEARSAL else size


def fitted(case):
    if isinstance(case, Case):
        return dataclasses.replace(case, tokens=sized(case.tokens), hidden=sized(case.hidden))
    arguments = [sized(argument) if isinstance(argument, int) else argument for argument in case.pair.args]
    return case._replace(pair=partial(case.pair.func, *arguments))


def has_target(case):
    return bool(case.copy_target if isinstance(case, Case) else case.target)


def checked(case, device, dtype=torch.bfloat16):
    """The case's call, once its results have agreed with the reference."""
    if not isinstance(case := fitted(case), Case):
        return next(case.pair())[0]
    workload = case.workload(dtype, device)
    measure.checked_result(workload)
    return workload.whole_call(workload.ours)


def listed():
    with mock.patch.object(machine, "is_gpu", lambda device: True):
        return measure.listed(torch.device("cpu" if REHEARSAL else "cuda:0"))

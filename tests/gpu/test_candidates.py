"""Every kernel's values with a GPU's own tiles, and that no candidate for its launch settings changes a bit.

Elsewhere the interpreter takes larger tiles, on which it is quicker.
"""

import gc

import pytest
import torch

from tests.bench import shipped
from tests.gpu import interpreter
from tests.gpu.calls import CALLS, IN_CI
from uncann.bench.compare import assert_same_bits
from uncann.runtime.gpu import schedule
from uncann.runtime.gpu.launch import INTERPRETED
from uncann.runtime.gpu.settings import Settings, forced

pytestmark = pytest.mark.triton
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def run(monkeypatch):
    """Makes a call with each kernel's candidate of this index. Returns its results, and the settings that it read."""
    if INTERPRETED:
        interpreter.speed_up(monkeypatch)

    def run(call, index):
        read = set()
        monkeypatch.setenv("UNCANN_BACKEND", "triton")
        with forced(lambda settings, _: read.add(settings) or settings.candidates[index % len(settings.candidates)]):
            return call(DEVICE), read

    return run


@pytest.fixture
def plan_only(run, monkeypatch):
    """`run`, without launching. Returns each launch's kernel, grid and arguments in place of the results."""

    def plan_only(call, index):
        launches = []
        with monkeypatch.context() as patch:
            patch.setattr(schedule._Launch, "__call__", lambda self, *_: launches.append(self))
            _, read = run(call, index)
        return [(launch._kernel, launch._grid, repr(launch._arguments)) for launch in launches], read

    return plan_only


def marks_of(call):
    if not INTERPRETED:
        return []
    return [pytest.mark.slow, pytest.mark.ci] if call in IN_CI else [pytest.mark.slow]


def test_the_calls_in_ci_reach_every_kernel_and_all_settings(plan_only):
    planned = [plan_only(call, 0) for call in IN_CI]
    reached = {shipped.triton_name(kernel) for launches, _ in planned for kernel, *_ in launches}
    assert reached == {name for name in shipped.triton_kernels() if not name.startswith("runtime.")}
    every = [item for item in gc.get_objects() if type(item) is Settings and item.name != "example"]
    assert sorted(item.name for item in every) == sorted({item.name for _, read in planned for item in read})


@pytest.mark.parametrize("call", [pytest.param(call, marks=marks_of(call)) for call in CALLS], ids=str)
def test_every_candidate_gives_the_defaults_bits_and_those_are_right(call, run, plan_only, monkeypatch):
    monkeypatch.setenv("UNCANN_BACKEND", "reference")
    expected = call(torch.device("cpu"))
    default, read = run(call, 0)
    call.compare(default, expected)
    tried = [plan_only(call, 0)[0]]
    for index in range(1, max((len(settings.candidates) for settings in read), default=1)):
        # The interpreter knows of no warps or stages. `make gpu` and `make gpu-tune` try those.
        if (launches := plan_only(call, index)[0]) not in tried or not INTERPRETED:
            tried.append(launches)
            assert_same_bits(run(call, index)[0], default)

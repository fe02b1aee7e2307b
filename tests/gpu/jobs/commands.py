"""`uncann check` and `uncann bench` on a GPU, one case to a test, so that none can cost the results of another."""

import contextlib
import itertools
import json

import pytest
import torch

from tests.gpu.jobs.cases import REHEARSAL, checked, fitted, has_target, listed
from uncann.bench import check, measure, rivals
from uncann.bench.cases import Case
from uncann.cli import main
from uncann.runtime.gpu.settings import forced

CHECKS = [item for item in check.checks() if item.applies_to(torch.device("cuda"))]
# The interpreter takes minutes over all dtypes. Those that are left are the ones that `make test` runs.
CHECKS = [item for item in CHECKS if item.dtype == torch.bfloat16 or not REHEARSAL]
# These compile 20 to 40 kernels each. A worker is dealt two tests at first, so each goes with a short one.
_LONGEST = ("mx_linear", "mhc_pre_sinkhorn", "mhc_step", "add_rms_norm_mx_quant", "rms_norm_mx_quant")
_long = [item for operator in _LONGEST for item in CHECKS if item.operator == operator]
_short = [item for item in CHECKS if item not in _long]
CHECKS = [item for pair in itertools.zip_longest(_long, _short) for item in pair if item]

CASES = sorted(listed(), key=lambda case: not has_target(case))
TARGETS = [case for case in CASES if has_target(case) or case.is_small]


@pytest.fixture
def command(device, capsys):
    def run(*arguments):
        status = main([*arguments, "--device", str(device), "--json"])
        output, errors = capsys.readouterr()
        assert output, errors
        return status, json.loads(output)

    return run


@pytest.mark.parametrize("item", CHECKS, ids=lambda item: f"{item.operator}-{item.dtype}")
def test_check(item, command, monkeypatch, record_property):
    monkeypatch.setattr(check, "checks", lambda: [item])
    with forced(large_tiles=True) if REHEARSAL else contextlib.nullcontext():
        status, report = command("check")
    record_property("report", report)
    assert status == 0, report["checks"][0]["failure"]


@pytest.fixture
def bench(command, monkeypatch, record_property):
    def run(case, rounds, notes=()):
        monkeypatch.setattr(measure, "listed", lambda device: [fitted(case)])
        status, report = command("bench", "--rounds", str(1 if REHEARSAL else rounds))
        record_property("report", report | {"notes": [*report["notes"], *notes]})
        assert status == 0 and len(report["cases"] + report["overheads"]) == 1

    return run


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{case.name}-{dtype}")
        for dtype in (torch.bfloat16, torch.float16)
        for case in TARGETS
        if isinstance(case, Case) or dtype == torch.bfloat16
    ],
)
def test_a_target_is_right_at_full_size(case, dtype, device):
    """This also compiles what `test_target` needs."""
    checked(case, device, dtype)


@pytest.mark.parametrize("case", TARGETS, ids=lambda case: case.name)
def test_target(case, bench, monkeypatch):
    """Compiling the peers would take longer than all else."""
    monkeypatch.setattr(rivals, "_compiled", lambda *_: None)
    monkeypatch.setattr(rivals.liger, "rival", lambda *_: None)
    bench(case, 5, ["Eager is the only peer here. `make gpu-bench` has the others."])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, bench):
    bench(case, 31)

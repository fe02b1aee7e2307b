"""The operators on DTensors, in gloo processes. The cases are in sharded.py."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

CASES = ["norms_and_quantisers", "mhc", "modules", "other_placements", "blocks_and_bytes", "linear"]
CASES += ["unused_results", "terms_are_not_rounded", "rotation", "out", "errors", "the_docs_example"]

_CODE = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); from tests.runtime import sharded; "
_CODE += "sharded.main(*sys.argv[1:])"


def launch(folder, processes, cases, backend):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_python(_CODE, folder, processes, *cases, UNCANN_BACKEND=backend, GLOO_SOCKET_IFNAME=loopback)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(processes)]


def assert_passed(reports, case):
    failures = [report.get(case, "not reached, as an earlier case failed") for report in reports]
    assert not any(failures), "\n".join(failures)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The rules are the same on every backend, and this one compiles nothing."""
    return launch(tmp_path_factory.mktemp("gloo"), 2, CASES, "reference")


@pytest.mark.parametrize("case", CASES)
def test_two_processes_agree_with_one(reports, case):
    assert_passed(reports, case)


@pytest.mark.parametrize(
    ("processes", "cases"), [(2, [*CASES, "empty_shards", "linear_fp8"]), (2, ["compiled"]), (4, ["two_dimensions"])]
)
def test_on_the_kernels(tmp_path, processes, cases):
    reports = launch(tmp_path, processes, cases, "cpu")
    for case in cases:
        assert_passed(reports, case)

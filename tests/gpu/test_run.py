"""`make gpu` and `make gpu-tune`: their time, their status, and what survives a test that goes wrong."""

import json
import subprocess
import sys

import pytest

from tests.gpu import run, steps, summary
from tests.gpu.steps import Step

# A poisoned context stays so for the rest of its process.
MISHAPS = """
import os, sys, time, types, pytest

compilation = types.SimpleNamespace()
sys.modules["triton"] = types.SimpleNamespace(knobs=types.SimpleNamespace(compilation=compilation))

def poison():
    raise RuntimeError("an illegal memory access was encountered")

def test_reports(record_property):
    record_property("report", {"passed": True, "checks": [1]})

def test_fails(record_property):
    record_property("report", {"passed": False, "checks": [2]})
    assert 1 == 2

def test_poisons():
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=poison)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def test_gets_a_new_process():
    assert "torch" not in sys.modules

def test_hangs():
    time.sleep(600)

def test_compiles_for_long():
    for _ in range(10):
        time.sleep(0.25)
        compilation.listener(cache_hit=False)

def test_crashes():
    os.abort()

def test_comes_last():
    pass
"""


@pytest.mark.parametrize("name", steps.RUNS)
def test_no_quick_run_can_outlast_eight_minutes(name):
    assert steps.STARTUP_SECONDS + sum(step.seconds for step in steps.QUICK_RUNS[name]) <= 8 * 60 - 10


@pytest.mark.parametrize(
    ("fills", "outcome", "expected"), [(True, "passed", 0), (True, "started", 3), (False, "passed", 3)]
)
def test_only_a_step_that_fills_the_time_may_be_left_unfinished(fills, outcome, expected):
    stopped = summary.Outcome(steps.SUITE._replace(fills=fills), None, 1.0, [{"test": "a", "outcome": outcome}])
    assert summary.status([stopped]) == expected


@pytest.mark.slow
@pytest.mark.ci
def test_no_mishap_costs_another_result(tmp_path):
    (tmp_path / "test_mishaps.py").write_text(MISHAPS, encoding="utf-8")
    mishaps = Step("mishaps", (str(tmp_path / "test_mishaps.py"),), 300, 2, workers=1, report="check.json")
    (outcome,) = run.run_steps([mishaps], tmp_path / "gpu", False, "heading")
    found = {test["test"].partition("::test_")[2]: test["outcome"] for test in outcome.tests}
    passed = {"reports", "gets_a_new_process", "compiles_for_long", "comes_last"}
    assert {name for name in found if found[name] == "passed"} == passed
    assert {name for name in found if found[name] == "failed"} == {"fails", "poisons", "hangs", "crashes"}
    assert json.loads((tmp_path / "check.json").read_bytes()) == {"passed": False, "checks": [1, 2], "rehearsal": False}
    log, text = ((tmp_path / name).read_text(encoding="utf-8") for name in ("gpu.log", "gpu.txt"))
    assert "illegal memory access" in log and "in test_hangs" in log
    assert "4 passed, 4 failed" in text and "assert 1 == 2" in text and summary.status([outcome]) == 1


@pytest.mark.slow
def test_a_step_that_runs_out_of_time_keeps_its_results_and_the_next_one_runs(tmp_path):
    (tmp_path / "test_mishaps.py").write_text(MISHAPS, encoding="utf-8")
    planned = [
        Step(name, (str(tmp_path / "test_mishaps.py"), "-k", tests), seconds, 600, workers=1)
        for name, tests, seconds in (("first", "reports or hangs or last", 20), ("second", "last", 60))
    ]
    assert summary.status(run.run_steps(planned, tmp_path / "gpu", False, "heading")) == 3
    text = (tmp_path / "gpu.txt").read_text(encoding="utf-8")
    assert "first: 1 passed, OUT OF TIME with 2 of 3 left" in text and "second: 1 passed" in text
    assert "STOPPED IN" in text and "INCOMPLETE" in text


def test_a_step_that_finds_no_test_has_failed():
    assert summary.status([summary.Outcome(steps.CHECK, 5, 1.0, [])]) == 1


def test_the_fastest_right_candidate_wins_and_other_entries_stay():
    def trials(kernel, *results):
        named = {"gpu": "H100", "kernel": kernel, "shape_class": "few x 32"}
        found = [{"seconds": result} if result else {"failure": "wrong"} for result in results]
        return {"found": {"trials": [named | {"candidate": {"warps": n}} | trial for n, trial in enumerate(found)]}}

    records = [trials("close", 1.0, 0.995), trials("clear", 1.0, 0.9, 0.8), trials("clear", 1.0, 0.9, None)]
    records += [trials("summed", 1.0, 0.5), trials("summed", 1.0, 2.0), trials("hopeless", None)]
    before = {"A100": {"close": {"few x 32": {"warps": 7}}}}
    table = summary.with_winners(before, [summary.Outcome(steps.CHECK, 1, 1.0, records)])
    assert table.pop("A100") == before["A100"]
    assert {name: won["few x 32"]["warps"] for name, won in table["H100"].items()} == {
        "close": 0,
        "clear": 1,
        "summed": 0,
    }


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [([], "sees no GPU"), (["--rehearse"], "must be a table")])
def test_without_a_gpu_or_with_a_damaged_table_nothing_starts(options, expected, tmp_path, monkeypatch):
    (table := tmp_path / "winners.json").write_bytes(b'{"H100": ')
    monkeypatch.setenv("UNCANN_GPU_WINNERS", str(table))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "tests.gpu.run", "tune", tmp_path, *options]
    done = subprocess.run(command, cwd=run.ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and expected in done.stderr and done.stderr.count("\n") == 1
    assert table.read_bytes() == b'{"H100": '


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpu", "tune"])
def test_a_rehearsal_passes_and_says_what_it_is(name, tmp_path):
    assert run.main([name, str(tmp_path), "--quick", "--rehearse"]) == 0
    assert (tmp_path / "rehearsal" / f"{name}.txt").read_text(encoding="utf-8").startswith(summary.REHEARSAL)

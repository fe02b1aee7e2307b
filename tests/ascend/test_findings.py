"""Recording, showing and gathering findings, with a rule that is made up."""

import json
import os
import sys
import tracemalloc
import warnings

import pytest

from tests.ascend.test_opting_in import UNCANN, finish
from tests.support import run_python
from uncann.ascend import catalogue, findings
from uncann.ascend.findings import Kind, Rule, log, report
from uncann.ascend.settings import ONLY_910B
from uncann.ascend.status import INVALID, Refusal

RULE = Rule("made.up", Kind.REFUSED, "It says no.", "Ask nicely.", "nowhere: x", status=INVALID)


@pytest.fixture(autouse=True)
def _nothing_found_yet(monkeypatch):
    monkeypatch.setattr(log, "_entries", {})
    monkeypatch.setattr(log, "_warned", set())
    for name in ("UNCANN_STRICT", "UNCANN_ALLOW", "UNCANN_REPORT", "UNCANN_CHIP"):
        monkeypatch.delenv(name, raising=False)


def test_one_entry_stands_for_a_rule_at_a_line(capsys):
    with warnings.catch_warnings(action="error"):
        for number in range(3):
            assert not findings.found(RULE._replace(kind=Kind.DIFFERS), f"{number} came")
    line = sys._getframe().f_lineno - 1
    log.show(), log.show()
    assert capsys.readouterr().err.splitlines()[1:] == [
        "uncann: 1 finding. An NPU would not run this program the same way. To run it as an NPU would, add --strict.",
        "",
        f"{os.path.relpath(__file__)}:{line}: differs: made.up (3 times)",
        '    assert not findings.found(RULE._replace(kind=Kind.DIFFERS), f"{number} came")',
        "  0 came (status 161002).",
        "  On the Ascend950: It says no.",
        "  Cure: Ask nicely.",
    ]


def test_under_strict_the_program_meets_what_the_chip_does(monkeypatch):
    monkeypatch.setenv("UNCANN_STRICT", "1")
    with pytest.raises(Refusal, match=r"(?s)^7 came\.\n.*Ask nicely.*test_findings.py:\d+ .*made.up.*161002"):
        findings.found(RULE, "7 came")
    fallback = RULE._replace(kind=Kind.FALLBACK, status=None)
    with pytest.warns(UserWarning, match="the vendor's words") as caught:
        assert all(findings.found(fallback, "it fell back", warning="the vendor's words") for _ in range(3))
    assert [warning.filename for warning in caught] == [__file__]
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match="it fell back"):
        findings.found(fallback, "it fell back")


@pytest.mark.parametrize("allowed", ["made.up", "other, made.*"])
def test_a_rule_that_is_allowed_or_of_another_chip_is_silent(allowed, monkeypatch):
    monkeypatch.setenv("UNCANN_STRICT", "1")
    assert not findings.found(RULE._replace(chips=ONLY_910B), "it came")
    monkeypatch.setenv("UNCANN_ALLOW", allowed)
    assert not findings.found(RULE, "it came") and not log.take()


def test_memory_is_constant_however_often_and_wherever_it_fires(monkeypatch):
    monkeypatch.setattr(log, "MAX_PLACES", 20)
    for number in range(50):
        exec(compile("findings.found(RULE, 'it came')", f"<program {number}>", "exec"))
    tracemalloc.start()
    for number in range(5000):
        findings.found(RULE, f"{number} came")
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    entries = log.take()
    assert grown < 5000 and len(entries) == 21 and sum(entry["count"] for entry in entries) == 5050


def test_users_text_stays_text(tmp_path, monkeypatch, capsys):
    program = tmp_path / 'a "[red]\x1b[2J\n%s{0}.py'
    program.write_text("findings.found(RULE, '\\x07 came')  # \x1b]0;title\x07 é\n", encoding="utf-8")
    monkeypatch.setenv("UNCANN_REPORT", report.start("--report", tmp_path / "report.json", afresh=True))
    exec(compile(program.read_text(encoding="utf-8"), str(program), "exec"))
    log.show()
    shown = capsys.readouterr().err
    assert r'a "[red]\x1b[2J\n%s{0}.py:1: refused' in shown and "é" in shown and not {"\x1b", "\x07"} & set(shown)
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["file"] == str(program)


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/r.json", "No such file"), ("", "not a plain file"), ("train.py", "something other")]
)
def test_a_report_that_cannot_be_written_is_refused_at_the_start(name, cause, tmp_path):
    (tmp_path / "train.py").write_text("precious")
    done = finish(*UNCANN, "run", "--report", tmp_path / name, "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and cause in done.stderr
    assert (tmp_path / "train.py").read_text() == "precious"


def test_an_unknown_name_suggests_the_nearest():
    catalogue.check_allowed("--allow", ["fork.after_use", "npu_rotary_mul.*"])
    with pytest.raises(
        ValueError, match=r"--allow must name a rule, got 'fork.afteruse'. Did you mean 'fork.after_use'"
    ):
        catalogue.check_allowed("--allow", ["fork.afteruse"])


def test_every_rule_has_a_name_of_its_own_and_its_sentences():
    rules = [rule for group in catalogue.groups().values() for rule in group]
    assert len({rule.name for rule in rules}) == len(rules)
    assert [
        rule.name for rule in rules if not (rule.says.endswith(".") and rule.cure.endswith(".") and ": " in rule.source)
    ] == []


PROGRAM = """
import multiprocessing
from uncann.ascend.findings import Kind, Rule, found

def meet():
    found(Rule("made.up", Kind.REFUSED, "No.", "Ask.", "x: y"), "it came")

def test_it():
    meet()

test_again = test_it

if __name__ == "__main__":
    meet(), meet()
    for method in ("fork", "spawn"):
        (child := multiprocessing.get_context(method).Process(target=meet)).start()
        child.join()
"""


def test_each_process_shows_its_own_and_the_report_gathers_them(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    (path := tmp_path / "report.json").write_text(json.dumps({"version": 1, "findings": []}))
    done = finish(*UNCANN, "run", "--report", path, "python", program)
    assert done.returncode == 0 and done.stderr.count("refused: made.up") == 3 and done.stderr.count("(2 times)") == 1
    assert [(entry["line"], entry["count"]) for entry in json.loads(path.read_text())["findings"]] == [(6, 4)]
    assert not finish(*UNCANN, "run", "--report", path, "true").stderr and not json.loads(path.read_text())["findings"]


def under_pytest(folder, *options, **variables):
    (folder / "test_program.py").write_text(PROGRAM)
    plugins = ["-p", "uncann.ascend.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider", "-c", os.devnull]
    command = sys.executable, "-m", "pytest", *plugins, *options, folder
    return finish(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)


@pytest.mark.parametrize("options", [[], ["--full-trace"]], ids=["plain", "full"])
def test_pytests_traceback_ends_at_the_users_line(options, tmp_path):
    done = under_pytest(tmp_path, "-x", "--tb=auto", *options, UNCANN_STRICT="1")
    assert done.returncode == 1 and "RuntimeError: it came" in done.stdout
    assert ("test_program.py:6: RuntimeError" in done.stdout, "log.py" in done.stdout) == (not options, bool(options))


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_pytests_summary_shows_them(options, tmp_path):
    done = under_pytest(tmp_path, *options)
    assert done.returncode == 0 and "uncann's findings" in done.stdout and not done.stderr
    assert "test_program.py:6: refused: made.up (2 times)" in done.stdout


@pytest.mark.slow
@pytest.mark.ci
def test_a_query_that_starts_the_runtime_counts_as_use_before_a_fork():
    run_python("""
import os, uncann
uncann.ascend.install()
import torch
from uncann.ascend.findings import log

def findings_in_a_child():
    if not (child := os.fork()):
        torch.ones(1, device="npu")
        os._exit(len(log.take()))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

torch.npu.is_available(), torch.npu.device_count(), torch.npu.get_device_name(0), torch.manual_seed(0)
assert findings_in_a_child() == 0
torch.npu.get_device_name()
assert findings_in_a_child() == 1
""")

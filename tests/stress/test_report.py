"""The report of findings under kills, full disks, forks, threads and processes that race. None of them loads torch."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import run_python
from tests.users import mode, shared_folder, unprivileged
from uncann.ascend.findings import log, report

START = """
import os, resource, sys, threading, time
from uncann.ascend import findings
from uncann.ascend.findings import log, report
RULE = findings.Rule("made.up", findings.Kind.REFUSED, "It says no.", "Ask nicely.", "nowhere: x")
def fire(place):
    exec(compile("findings.found(RULE, 'it came')", f"/{place}.py", "exec"))
"""
ENTRY = {"file": "a.py", "line": 1, "rule": "made.up", "chip": "Ascend950", "count": 1}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("UNCANN_REPORT", report.start("--report", tmp_path / "report.json", afresh=True))
    return tmp_path / "report.json"


def counts(path):
    return {entry["file"]: entry["count"] for entry in json.loads(path.read_bytes())["findings"]}


def start(code):
    return subprocess.Popen([sys.executable, "-c", START + code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_a_kill_at_any_moment_loses_no_entry(number, path):
    for attempt in range(12):
        with start(f"for i in range(999): fire(f'{attempt}-{{i}}'); print(i, flush=True)") as child:
            child.stdout.readline()
            time.sleep(0.003 * attempt)
            child.send_signal(number)
            recorded = {f"/{attempt}-{int(line)}.py" for line in child.stdout}
        assert recorded | {"/0-0.py"} <= counts(path).keys()
    report.add([ENTRY])
    assert os.listdir(path.parent) == [path.name]


def test_a_full_disk_keeps_what_was_there_and_the_program_goes_on(path):
    full = "resource.setrlimit(resource.RLIMIT_FSIZE, (400, -1))"
    code = f"fire(1); {full}; sys.stderr = sys.stdout; fire(2)"
    assert "cannot add to the report" in run_python(START + code)
    assert counts(path) == {"/1.py": 1} and os.listdir(path.parent) == [path.name]


@pytest.mark.slow
def test_processes_and_threads_that_race_lose_no_count(path):
    code = """
threads = [threading.Thread(target=lambda: [(fire(i), fire(i), log.take()) for i in range(15)]) for _ in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    assert [child.wait(120) for child in [start(code) for _ in range(4)]] == [0] * 4
    assert counts(path) == {f"/{place}.py": 4 * 3 * 2 for place in range(15)}


FORK_WHILE_WRITING = """
import signal
dump, (wait, release) = report._dump, os.pipe()
def fork_and_dump(entries):
    report._dump = dump
    if not os.fork():
        os.close(release), os.read(wait, 1), os._exit(0)  # it lives as long as its parent, like a data loader's worker
    return dump(entries)
report._dump = fork_and_dump
signal.alarm(20)
fire(1), fire(2)
"""


def test_a_child_that_is_forked_during_a_write_does_not_keep_the_lock(path):
    run_python(START + FORK_WHILE_WRITING)
    assert counts(path) == {"/1.py": 1, "/2.py": 1}


def test_a_link_and_the_mode_are_kept(path, monkeypatch):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path.name)
    monkeypatch.setenv("UNCANN_REPORT", str(link))
    report.add([ENTRY])
    assert link.is_symlink() and mode(path) == 0o640 and counts(path) == {"a.py": 1}


def test_a_report_may_be_all_that_can_be_written_in_its_folder(monkeypatch):
    with shared_folder() as folder, unprivileged():
        monkeypatch.setenv("UNCANN_REPORT", report.start("--report", folder / "report.json", afresh=True))
        folder.chmod(0o500)
        report.add([ENTRY]), report.add([ENTRY])
        assert counts(folder / "report.json") == {"a.py": 2}
        with pytest.raises(ValueError, match=r"--report must be a report that can be written.*Permission denied"):
            report.start("--report", folder / "another.json", afresh=True)
        folder.chmod(0o700)


@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, json.dumps({"version": 1, "findings": [ENTRY | {"line": "1"}]}), '{"version": 2, "findings": []}'],
    ids=["nested", "retyped", "newer"],
)
def test_another_file_is_left_alone_and_does_not_stop_the_program(text, path, capsys):
    path.write_text(text)
    report.add([ENTRY])
    assert "something other than a report" in capsys.readouterr().err and path.read_text() == text


def test_findings_are_shown_from_a_folder_that_was_deleted(tmp_path):
    code = f"os.chdir({str(tmp_path)!r}); os.rmdir(os.getcwd()); fire(1); sys.stderr = sys.stdout"
    assert "/1.py:1: refused: made.up" in run_python(START + code)


@pytest.mark.slow
def test_ten_times_the_places_that_are_told_apart(path):
    """The report stops growing with the entries in memory."""
    run_python(START + f"for i in range({10 * log.MAX_PLACES}): fire(i)")
    assert len(found := counts(path)) == log.MAX_PLACES + 1 and sum(found.values()) == 10 * log.MAX_PLACES

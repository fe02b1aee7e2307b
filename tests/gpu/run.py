"""Run the steps of `make gpu` and its kin, each within its time, and sum them up.

    python -m tests.gpu.run gpu|warm|check|test|bench|native|tune FOLDER [--quick] [--rehearse]

In FOLDER, NAME.jsonl gets each test's result as it comes, NAME.log pytest's output, and NAME.txt the summary.
The status is 0 if every test ran and none failed, 1 if one failed, 2 if nothing could start, and 3 if time ran out.
A missed target is reported, and is no failure. This process never loads torch, so no kernel can end it.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.gpu import steps, summary

ROOT = Path(__file__).parents[2]
_REHEARSAL_SLOWDOWN = 20

_STARTUP = """
import json, sys
try:
    import hypothesis, numba, pytest, rich, torch, triton, typer, xdist
    from uncann.bench import machine
    from uncann.runtime.gpu import settings

    rehearsal, tunes = (word == "True" for word in sys.argv[1:])
    if not (rehearsal or torch.cuda.is_available()):
        raise ValueError("PyTorch sees no GPU. REHEARSE=1 runs without one")
    path, device = settings.winners_path(), torch.device("cpu" if rehearsal else "cuda:0")
    winners = {} if tunes and not path.exists() else settings.read_winners(path)
    print(json.dumps({"machine": machine.summary(machine.describe(device)), "path": str(path), "winners": winners}))
except (ImportError, ValueError) as error:
    sys.exit(str(error))
"""


def _environment(rehearsal):
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    found = {"TRITON_CACHE_DIR": str(ROOT / ".pytest_cache" / "triton")} | dict(os.environ)
    found.pop("PYTEST_XDIST_WORKER", None)  # or a step that is started from a test would record nothing
    # The workers share the cores, so none gets a pool of threads or of compilers to itself.
    found |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    found |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": str(int(rehearsal))}
    return found | ({"UNCANN_TEST_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})


def _within(seconds, command, environment, output):
    """The command's status, or None if time ran out. Nothing that it started outlives it."""
    options = {"cwd": ROOT, "env": environment, "stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    process = subprocess.Popen(command, **options, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            process.wait(2)


def _replace(path, text):
    """The file is whole at every moment."""
    (partial := path.with_name(path.name + ".new")).write_text(text, encoding="utf-8")
    partial.replace(path)


def run_step(step, seconds, stem, rehearsal):
    """`stem` is the path of the run's files, without a suffix."""
    log, records = stem.with_suffix(".log"), stem.with_suffix(".jsonl")
    slowdown, started = _REHEARSAL_SLOWDOWN if rehearsal else 1, time.monotonic()
    told = {"name": step.name, "log": str(log), "records": str(records), "patience": slowdown * step.patience}
    told |= {"rehearsal": rehearsal, "sample": step.sample if rehearsal else 0}
    workers = 1 if rehearsal else min(step.workers, len(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "xdist.plugin"]
    command += ["-p", "tests.gpu.recording", "-n", str(workers), "--max-worker-restart", "1000"]
    command += ["--dist", "load", "--maxschedchunk", "1"]  # so the tests start in their order
    command += ["--continue-on-collection-errors", *step.arguments]
    environment = _environment(rehearsal) | dict(step.environment) | {"UNCANN_TEST_STEP": json.dumps(told)}
    with log.open("a", encoding="utf-8") as output:
        print(f"\n=== {step.name}", file=output, flush=True)
        status = _within(seconds, command, environment, output)
    # A line that was cut off has no end.
    lines = records.read_text(encoding="utf-8").split("\n")[:-1]
    own = [record for record in map(json.loads, lines) if record["step"] == step.name]
    _replace(records, "".join(line + "\n" for line in lines))
    return summary.Outcome(step, status, time.monotonic() - started, own)


def run_steps(planned, stem, rehearsal, heading, spare=0.0):
    """The outcomes. `spare` is further time for the first step. The summary on disk is current after each."""
    outcomes, deadline = [], time.monotonic() + spare
    stem.with_suffix(".jsonl").write_bytes(b"")
    for step in planned:  # or an earlier run's would pass for this one's
        if step.report:
            stem.with_name(step.report).unlink(missing_ok=True)
    for step in planned:
        deadline += step.seconds * (_REHEARSAL_SLOWDOWN if rehearsal else 1)
        print(f"{step.name}, for at most {deadline - time.monotonic():.0f} s", flush=True)
        outcomes.append(outcome := run_step(step, deadline - time.monotonic(), stem, rehearsal))
        print(*outcome.lines(), sep="\n", flush=True)
        if step.report:
            _replace(stem.with_name(step.report), json.dumps(outcome.report() | {"rehearsal": rehearsal}, indent=2))
        _replace(stem.with_suffix(".txt"), summary.text(heading, outcomes, planned))
    return outcomes


def _start(stem, rehearsal, seconds):
    """What `_STARTUP` prints. If it fails, the run ends with its last line."""
    with stem.with_suffix(".log").open("w+", encoding="utf-8") as output:
        command = [sys.executable, "-c", _STARTUP, str(rehearsal), str(stem.name == "tune")]
        status = _within(seconds, command, _environment(rehearsal), output)
        output.seek(0)
        lines = output.read().splitlines()
    if status != 0:
        why = lines[-1] if status and lines else f"Python did not reach the GPU within {seconds:.0f} s"
        print(f"make gpu: {why}", file=sys.stderr)
        sys.exit(2)
    return json.loads(next(line for line in lines if line.startswith('{"machine"')))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=steps.RUNS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="fit within eight minutes")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: interpreted, and on small shapes")
    given = parser.parse_args(argv)
    folder = (given.folder / "rehearsal" if given.rehearse else given.folder).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"make gpu: RESULTS must be a folder that can be made, got {error}\n")
    stem, planned = folder / given.name, (steps.QUICK_RUNS if given.quick else steps.RUNS)[given.name]

    # A slow start is taken from the first step's time, and a quick one is added to it.
    started = time.monotonic()
    found = _start(stem, given.rehearse, steps.STARTUP_SECONDS + planned[0].seconds)
    heading = f"{summary.REHEARSAL}\n{found['machine']}" if given.rehearse else found["machine"]
    print(heading, flush=True)
    outcomes = run_steps(planned, stem, given.rehearse, heading, started + steps.STARTUP_SECONDS - time.monotonic())
    text = summary.text(heading, outcomes, planned)
    if given.name == "tune":
        table = json.dumps(summary.with_winners(found["winners"], outcomes), indent=2, sort_keys=True) + "\n"
        for path in [folder / "winners.json"] if given.rehearse else [folder / "winners.json", Path(found["path"])]:
            _replace(path, table)
            text += f"The winners are in {path}\n"
    print(f"\n{text}The results are in {folder}")
    return summary.status(outcomes)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # which stops the step's processes too
    sys.exit(main())

"""What `make gpu` and its kin run. Each step is one run of pytest, and the most valuable come first.

From a cold cache the time goes into compiling, at a few seconds a kernel. So whatever a step measures with one worker
has been compiled by many in an earlier step.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Step(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    seconds: float
    """Its time limit, which grows by what earlier steps left over."""
    patience: float = 300
    """The seconds after which a test counts as hung, if it has compiled no kernel in them."""
    workers: int = 16
    """The most. A step that measures has one, and so has the GPU to itself."""
    report: str | None = None
    """The file that gathers the JSON of its commands."""
    environment: Mapping[str, str] = {}
    sample: int = 0
    """If not 0, a rehearsal takes only so many of its tests."""
    fills: bool = False
    """Whether it is only meant to use up the time that is left, and so need not finish."""


STARTUP_SECONDS = 30
"""For loading torch and finding the GPU. It is the first step's to use, if that is quicker."""

_COMMANDS, _TUNING = "tests/gpu/jobs/commands.py", "tests/gpu/jobs/tuning.py"
_FULL_SIZE = f"{_COMMANDS}::test_a_target_is_right_at_full_size"
_CUDA = ("tests/gpu/test_programs.py", "tests/gpu/test_hccl.py", "tests/gpu/test_cuda.py")
# Without the file that only compares the reference with other libraries, which the machine need not have.
_SUITE = ("tests/gpu/test_candidates.py", "tests/mx", "tests/mhc", "--ignore", "tests/mx/test_reference.py")
_NOT_THOROUGH = ("-m", "triton and not slow and not thorough")

CHECK = Step("check", (f"{_COMMANDS}::test_check",), 600, report="check.json")
CUDA = Step("cuda", (_FULL_SIZE, *_CUDA), 600)
TARGETS = Step("targets", (f"{_COMMANDS}::test_target",), 600, workers=1, report="bench.json")
SUITE = Step("suite", (*_SUITE, "-m", "triton and not slow"), 1800, sample=16)
BENCH = Step("bench", (f"{_COMMANDS}::test_case",), 3600, 600, workers=1, report="bench.json", sample=3)
# Few workers, since each holds the benchmark's tensors and the reference's.
CANDIDATES = Step("candidates", (f"{_TUNING}::test_candidates_are_right",), 900, workers=8, sample=2)
TUNE = Step("tune", (f"{_TUNING}::test_time_the_candidates",), 1200, workers=1)


def _with_conversions(name, value):
    """The check and the targets, with the choice of conversions made for them."""
    return [
        step._replace(
            name=f"{step.name}-{name}",
            report=step.report.replace(".", f"-{name}."),
            environment={"UNCANN_NATIVE_CONVERSIONS": value},
            sample=2,
        )
        for step in (CHECK, TARGETS)
    ]


_NATIVE, _INTEGER = _with_conversions("native", "1"), _with_conversions("integer", "0")

RUNS = {
    "gpu": [CHECK, CUDA, SUITE, BENCH, *_NATIVE, *_INTEGER],
    "warm": [CHECK._replace(report=None)],
    "check": [CHECK],
    "test": [CUDA, SUITE],
    "bench": [BENCH],
    "native": [*_NATIVE, *_INTEGER],
    "tune": [CANDIDATES, TUNE],
}


def _quick(step, seconds, *arguments, **changes):
    return step._replace(seconds=seconds, patience=60, arguments=(*step.arguments, *arguments), **changes)


# With the startup each is at most 470 seconds, which leaves 10 of the eight minutes to stop a step and sum up.
QUICK_RUNS = {
    "gpu": [_quick(CHECK, 160), _quick(CUDA, 130), _quick(TARGETS, 70), _quick(SUITE, 80, *_NOT_THOROUGH, fills=True)],
    "warm": [_quick(CHECK, 440, report=None)],
    "check": [_quick(CHECK, 440)],
    "test": [_quick(CUDA, 180), _quick(SUITE, 260, *_NOT_THOROUGH)],
    "bench": [_quick(TARGETS, 440)],
    "native": [_quick(step, 220) for step in _NATIVE],
    "tune": [_quick(CANDIDATES, 260, *_NOT_THOROUGH), _quick(TUNE, 180, *_NOT_THOROUGH)],
}

"""What `make gpu` and its kin run. Each step is one run of pytest, and the most valuable come first."""

from collections.abc import Mapping
from typing import NamedTuple


class Step(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    seconds: float
    """Its time limit, which grows by what earlier steps left over."""
    patience: float
    """The seconds after which one test counts as hung."""
    workers: int = 16
    """The most. A step that measures has one, and so has the GPU to itself."""
    report: str | None = None
    """The file that gathers the JSON of its commands."""
    environment: Mapping[str, str] = {}
    sample: int = 0
    """If not 0, a rehearsal takes only so many of its tests."""


STARTUP_SECONDS = 40
"""The limit on loading torch and finding the GPU. It is the first step's to use, if that is quicker."""

_COMMANDS, _TUNING = "tests/gpu/jobs/commands.py", "tests/gpu/jobs/tuning.py"
# Without the files that only compare the reference with other libraries, which the machine need not have.
_SUITE = ("tests/mx", "tests/mhc", "tests/gpu/test_candidates.py", "--ignore", "tests/mx/test_reference.py")

CHECK = Step("check", (f"{_COMMANDS}::test_check",), 600, 300, report="check.json")
TARGETS = Step("targets", (f"{_COMMANDS}::test_target",), 300, 120, workers=1, report="bench.json")
CUDA = Step("cuda", tuple(f"tests/gpu/test_{name}.py" for name in ("programs", "cuda", "hccl")), 600, 300)
SUITE = Step("suite", (*_SUITE, "-m", "triton and not slow"), 1800, 600, sample=16)
BENCH = Step("bench", (f"{_COMMANDS}::test_case",), 3600, 600, workers=1, report="bench.json", sample=3)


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


_NATIVE = [*_with_conversions("native", "1"), *_with_conversions("integer", "0")]

RUNS = {
    "gpu": [CHECK, CUDA, SUITE, BENCH, *_NATIVE],
    "warm": [CHECK._replace(report=None)],
    "check": [CHECK],
    "test": [CUDA, SUITE],
    "bench": [BENCH],
    "native": _NATIVE,
    # The first step compiles every candidate in parallel. Few workers, since each holds the benchmark's tensors.
    "tune": [
        Step("candidates", (f"{_TUNING}::test_candidates_are_right",), 900, 400, workers=6, sample=2),
        Step("tune", (f"{_TUNING}::test_time_the_candidates",), 1200, 300, workers=1),
    ],
}

# With the startup these are 470 seconds, which leaves 10 of the eight minutes to stop a step and sum up.
_QUICK = [
    CHECK._replace(seconds=130, patience=120),
    TARGETS._replace(seconds=80, patience=40),
    CUDA._replace(seconds=110, patience=90),
    SUITE._replace(seconds=110, patience=80, arguments=(*_SUITE, "-m", "triton and not slow and not thorough")),
]

QUICK_RUNS = RUNS | {"gpu": _QUICK, "test": _QUICK[2:], "bench": _QUICK[1:2]}

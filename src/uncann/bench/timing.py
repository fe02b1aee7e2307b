"""Timing several candidates fairly on a machine that is never quite quiet."""

import statistics
import time
from collections.abc import Callable, Mapping

_SAMPLE_SECONDS = 0.02
_SECONDS_PER_CANDIDATE = 2.0
_LEAST_SAMPLES = 3


def _sample(function: Callable[[], object]) -> float:
    """Seconds per call, over as many calls as fill a sample."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
        function()
        calls += 1
    return elapsed / calls


def race(candidates: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds per call of each candidate, which must have been called before.

    They take turns, so that a slow spell of the machine falls on all alike. A very slow one sits out some rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for done in range(rounds):
        for name, function in candidates.items():
            taken = samples[name]
            share = (done + 1) / rounds
            if len(taken) < _LEAST_SAMPLES * share or sum(taken) < _SECONDS_PER_CANDIDATE * share:
                taken.append(_sample(function))
    return {name: statistics.median(taken) for name, taken in samples.items()}

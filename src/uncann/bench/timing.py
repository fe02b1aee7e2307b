"""Timing several candidates fairly on a machine that is never quite quiet."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

Sampler: TypeAlias = Callable[[Callable[[], object]], float]

_SAMPLE_SECONDS = 0.02
_SECONDS_PER_CANDIDATE = 2.0
_LEAST_SAMPLES = 3
_CALLS_ON_A_GPU = 10
_CALLS_IN_A_LOOP = 100
_FLUSH_BYTES = 512 << 20  # several times any L2 cache, and 170 us of work on an H100


def wall_sample(function: Callable[[], object]) -> float:
    """Seconds per call, over as many calls as fill a sample."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not calls:
        function()
        calls += 1
    return elapsed / calls


def cuda_sampler(device: torch.device) -> Sampler:
    """Seconds between events around a call, each time after other data has been read through the L2 cache.

    The host runs ahead while that is done, so launches count only as far as they take longer. Writing would leave the
    cache dirty, and the call would pay to write it back.
    """
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)

    def sample(function: Callable[[], object]) -> float:
        with torch.cuda.device_of(flush):
            pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS_ON_A_GPU)]
            for start, stop in pairs:
                flush.sum()
                start.record()
                function()
                stop.record()
            stop.synchronize()
        return statistics.median(start.elapsed_time(stop) for start, stop in pairs) / 1e3

    return sample


def cuda_wall_sampler(device: torch.device) -> Sampler:
    """Seconds per call of a loop on the host, from an idle GPU until it is idle again."""

    def sample(function: Callable[[], object]) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_CALLS_IN_A_LOOP):
            function()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / _CALLS_IN_A_LOOP

    return sample


def race(
    candidates: Mapping[str, Callable[[], object]], rounds: int, sample: Sampler = wall_sample
) -> dict[str, float]:
    """The median seconds per call of each candidate, which must have been called before.

    They take turns, so that a slow period of the machine falls on all alike. A very slow one sits out some rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for done in range(rounds):
        for name, function in candidates.items():
            taken = samples[name]
            share = (done + 1) / rounds
            if len(taken) < _LEAST_SAMPLES * share or sum(taken) < _SECONDS_PER_CANDIDATE * share:
                taken.append(sample(function))
    return {name: statistics.median(taken) for name, taken in samples.items()}


def fastest(candidates: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """The fastest candidate, by one sample of each, after a call to warm it."""
    for candidate in candidates:
        candidate()
    return min(candidates, key=wall_sample)

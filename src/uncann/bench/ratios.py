"""`Ratio`: a benchmark of one call beside one baseline."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from uncann.bench.timing import Sampler, race

Pair: TypeAlias = Iterator[tuple[Callable[[], Any], Callable[[], Any]]]


class Ratio(NamedTuple):
    name: str
    baseline: str
    target: float | None
    """The most that it may take, as a multiple of the baseline's time."""
    pair: Callable[[], Pair]
    """Yields the call and the baseline, once their results have agreed."""
    needs: str = "torch"
    """Modules, with spaces between them."""

    @property
    def available(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs.split()))

    def measure(self, rounds: int, sample: Sampler) -> dict[str, Any]:
        with contextlib.contextmanager(self.pair)() as (call, baseline):
            seconds = race({"call": call, "baseline": baseline}, rounds, sample)
        ratio = seconds["call"] / seconds["baseline"]
        return {"name": self.name, "baseline": self.baseline, "seconds": seconds, "ratio": ratio, "target": self.target}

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
    is_small: bool = False
    """Whether the host may take longer over it than a GPU does."""

    @property
    def available(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs.split()))

    def measure(self, rounds: int, sample: Sampler, wall: Sampler | None = None) -> dict[str, Any]:
        """`wall` is a GPU's second clock, for small calls."""
        with contextlib.contextmanager(self.pair)() as (call, baseline):
            both = {"call": call, "baseline": baseline}
            seconds = race(both, rounds, sample)
            further = {"wall_seconds": race(both, rounds, wall)} if wall and self.is_small else {}
        figures = {"seconds": seconds, "ratio": seconds["call"] / seconds["baseline"], "target": self.target}
        return {"name": self.name, "baseline": self.baseline, **figures, **further}

"""`Targets`: a list of modules as compressed-tensors spells it, by name, by "re:" and a pattern, or by class."""

import re
from collections.abc import Iterable


class Targets:
    def __init__(self, targets: str | Iterable[str]) -> None:
        self._names = {targets} if isinstance(targets, str) else set(targets)
        self._patterns = [re.compile(name.removeprefix("re:")) for name in self._names if name.startswith("re:")]

    def closeness(self, layer: str) -> int:
        """A linear layer's own name counts for more than a pattern, and that for more than its class. 0 is no match."""
        if layer in self._names:
            return 3
        if any(pattern.match(layer) for pattern in self._patterns):
            return 2
        return int("Linear" in self._names)

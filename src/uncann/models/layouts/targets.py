"""`Targets`: a list of modules as compressed-tensors spells it, by name, by "re:" and a pattern, or by class."""

import re
from collections.abc import Iterable


class Targets:
    def __init__(self, targets: str | Iterable[str]) -> None:
        self._names = {targets} if isinstance(targets, str) else set(targets)
        self._patterns = [re.compile(name.removeprefix("re:")) for name in self._names if name.startswith("re:")]

    def closeness(self, layer: str) -> int:
        """How closely a linear layer is matched: by its name (3), a pattern (2), its class (1), or not at all (0)."""
        if layer in self._names:
            return 3
        if any(pattern.match(layer) for pattern in self._patterns):
            return 2
        return int("Linear" in self._names)

"""The pass that applies the rules, to each graph that Inductor is about to lower."""

import functools
import hashlib
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from uncann.compiler import concat, hooks, mhc_step, norm_quant, plain_norm, plain_swiglu, spellings
from uncann.compiler.graph import Decline, FusionRule
from uncann.compiler.report import Match

EXACT = (norm_quant.RULE, mhc_step.RULE)
ALL = (plain_norm.RULE, plain_swiglu.RULE, *EXACT, concat.RULE)
"""Every rule, in the order in which they run: each may feed those after it."""


@functools.cache
def _sources() -> str:
    """A digest of the whole package, since a compiled graph also holds what the operators' fake kernels said."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class FusionPass(CustomGraphPass):
    """Applies the rules, after the user's own `earlier` passes. `matches`, if given, collects what happened."""

    def __init__(
        self, rules: Sequence[FusionRule], earlier: Sequence[Callable[[Graph], Any]], matches: list[Match] | None = None
    ) -> None:
        for module in ("uncann.ops", *hooks.spelling_modules):
            importlib.import_module(module)
        self.rules, self.earlier, self._matches = rules, earlier, matches

    def __call__(self, graph: Graph) -> None:
        for other in self.earlier:
            other(graph)
        for rule in self.rules:
            for node in list(graph.nodes):
                if node._erased:
                    continue
                try:
                    match = Match(rule.name, node.name, None) if rule.apply(node) else None
                except Decline as reason:
                    match = Match(rule.name, node.name, str(reason))
                if match and self._matches is not None:
                    self._matches.append(match)
        graph.lint()

    def uuid(self) -> str | None:
        """The key that Inductor's caches trust. With None they are not used."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self.earlier]
        if None in others or self._matches is not None:
            return None
        known = [sorted(table) for table in (spellings.QUANTIZERS, spellings.NORMS, spellings.PRES, spellings.POSTS)]
        settings = [setting() for setting in spellings.SETTINGS]
        return repr((_sources(), [rule.name for rule in self.rules], others, known, settings))


def users_passes(setting: Any) -> list[Callable[[Graph], Any]]:
    """The passes in a value of `post_grad_custom_pre_pass`, without our own."""
    if setting is None:
        return []
    passes = setting if isinstance(setting, list | tuple) else [setting]
    return [found for one in passes for found in (one.earlier if isinstance(one, FusionPass) else [one])]

"""The backend that `torch.compile` finds by the name "uncann". Its settings hold for one compilation alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from uncann.compiler import fusion
from uncann.compiler.graph import FusionRule
from uncann.compiler.inductor import Prepare, compile_graph
from uncann.compiler.report import Match
from uncann.runtime.checks import check_choice

_HOOK = "post_grad_custom_pre_pass"


def _inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name.replace("-", "_"): setting for name, setting in options.items() if name != "exact"}
    if unknown := settings.keys() - set(torch._inductor.list_options()):
        raise ValueError(f"options must be 'exact' or Inductor's own, got {', '.join(map(repr, sorted(unknown)))}")
    return (dict(torch._inductor.list_mode_options(mode)) if mode else {}) | settings


class Backend:
    """The "uncann" backend. `rules` stand in for those that `options` choose, and `prepare` runs before them."""

    def __init__(
        self,
        *,
        rules: Sequence[FusionRule] | None = None,
        prepare: Prepare | None = None,
        decompositions: Mapping[Any, Any] | None = None,
        matches: list[Match] | None = None,
    ) -> None:
        self.__name__ = "uncann"
        self._rules, self._prepare, self._decompositions, self._matches = rules, prepare, decompositions, matches

    def __call__(
        self, module: GraphModule, inputs: Any, *, mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Any:
        check_choice("options['exact']", exact := (options or {}).get("exact", True), (True, False))
        settings = {"emulate_precision_casts": exact} | _inductor_settings(mode, options or {})
        earlier = fusion.users_passes(settings.get(_HOOK, getattr(torch._inductor.config, _HOOK)))
        rules = (fusion.EXACT if exact else fusion.ALL) if self._rules is None else self._rules
        settings[_HOOK] = fusion.FusionPass(rules, earlier, self._matches)
        return compile_graph(module, inputs, settings, self._decompositions, self._prepare)


backend = Backend()
